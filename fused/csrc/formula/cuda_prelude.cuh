// All that a generated CUDA kernel includes before its own constants. A thread's vector is one
// float, and CUDA's own functions, which err by at most 4 ulp, stand for those of simd/functions.h.
#pragma once

#include "../cuda/items.cuh"
#include "../cuda/math.cuh"
#include "types.h"

#define FUSED_LIBM(name, ...) name(__VA_ARGS__)

namespace fused {

using Mask = bool;
constexpr float kInfinity = INFINITY;

FUSED_INLINE Vec magnitude(Vec x) { return fabsf(x); }
FUSED_INLINE Vec square_root(Vec x) { return sqrtf(x); }
FUSED_INLINE Vec round_down(Vec x) { return floorf(x); }
FUSED_INLINE Vec round_to_even(Vec x) { return rintf(x); }
FUSED_INLINE Vec exponential(Vec x) { return expf(x); }
FUSED_INLINE Vec exponential_less_one(Vec x) { return expm1f(x); }
FUSED_INLINE Vec logarithm(Vec x) { return logf(x); }
FUSED_INLINE Vec logarithm_of_one_plus(Vec x) { return log1pf(x); }
FUSED_INLINE Vec power(Vec x, Vec y) { return powf(x, y); }
FUSED_INLINE Vec sine(Vec x) { return sinf(x); }
FUSED_INLINE Vec cosine(Vec x) { return cosf(x); }
FUSED_INLINE Vec error_function(Vec x) { return erff(x); }

template <class T>
FUSED_INLINE Vec rounded_to(Vec x) {
  return widen_half<T>(narrow_halves<T>(x, 0.f) & 0xffff);
}

}  // namespace fused

#include "primitives.h"

namespace fused {

template <class T>
FUSED_INLINE void write_element(T* to, Vec value) {
  if constexpr (std::is_arithmetic_v<T>) {
    *to = T(value);
  } else {
    store_one(to, value);
  }
}

// A value that the whole team has.
template <class T>
FUSED_INLINE void write_one(T* to, Vec value) {
  if (leads_team()) write_element(to, value);
}

FUSED_INLINE float sum_lanes(Vec x) { return x; }
FUSED_INLINE float sum_across_row(float sum) { return across_team(sum, Plus{}); }
FUSED_INLINE float largest_across_row(Vec x) {
  return across_team(x, [](float a, float b) { return maximum(a, b); });
}

// A thread's position in a sweep.
struct At {
  int64_t index;
  int chain;

  template <int step = 1, class T>
  FUSED_INLINE Vec read(const T* row) const {
    return read_one(row + index * step);
  }
  template <int step, class T>
  FUSED_INLINE void write(T* row, Vec value, bool) const {
    write_element(row + index * step, value);
  }
  template <class T>
  FUSED_INLINE void write_pairs(T* row, Vec even, Vec odd) const {
    write<2>(row, even, false);
    write<2>(row + 1, odd, false);
  }
  FUSED_INLINE Vec padded(Vec x, float) const { return x; }
  FUSED_INLINE Vec position() const { return float(index); }
};

// One of the n adjacent positions of a thread. Their floats move as one access: the compiler merges
// the reads, and the last position writes what all have staged.
template <int n>
struct InPack : At {
  Floats<n>& staged;

  template <int step = 1, class T>
  FUSED_INLINE Vec read(const T* row) const {
    if constexpr (step != 1 || std::is_integral_v<T>) {
      return At::read<step>(row);
    } else {
      const auto pack = Pack<T, n>::read(row + (index - chain));
      Vec value = pack[chain];
#ifdef __CUDA_ARCH__
      // Reads merge only where no branch parts them, and a sine has one. So each needs every word.
      for (const uint32_t word : pack.words) asm("" : "+f"(value) : "r"(word));
#endif
      return value;
    }
  }
  template <int step, class T>
  FUSED_INLINE void write(T* row, Vec value, bool) const {
    if constexpr (step != 1 || std::is_integral_v<T>) {
      At::write<step>(row, value, false);
    } else {
      staged[chain] = value;
      if (chain == n - 1) store_pack(row + (index - chain), staged);
    }
  }
};

// A GPU manages its caches, and other warps hide the latency of a load.
struct Traffic {
  bool in_packs;

  FUSED_INLINE bool bypasses_cache(const void*) const { return false; }
  template <class T>
  FUSED_INLINE void fetcher(const T*, int64_t) const {}
};

}  // namespace fused
