// Multiplications on registers alone, in enough chains to keep every unit busy.
#include "simd/dots.h"

namespace fused {

constexpr int kSums = 10;

template <class Vector>
FUSED_INLINE void hide(Vector& x) {
#ifdef __aarch64__
  asm volatile("" : "+w"(x));
#else
  asm volatile("" : "+v"(x));
#endif
}

// Returns how many it made.
template <class Sums, class Step>
int64_t repeat(int64_t steps, int64_t per_lane, Step step) {
  Sums sums[kSums] = {}, a{}, b{};
  for (int64_t i = 0; i < steps; ++i) {
#pragma GCC unroll 16
    for (Sums& sum : sums) {
      hide(a), hide(b);
      hide(sum = step(sum, a, b));
    }
  }
  return steps * kSums * kLanes * per_lane;
}

FUSED_EXPORT int64_t float32(int64_t steps) {
  return repeat<Vec>(steps, 1, [](Vec sum, Vec a, Vec b) { return multiply_add(a, b, sum); });
}

FUSED_EXPORT int64_t int8(int64_t steps) {
  return repeat<Word>(steps, 4,
                      [](Word sum, Word a, Word b) { return add_byte_products(sum, a, b); });
}

}  // namespace fused
