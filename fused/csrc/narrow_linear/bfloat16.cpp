// Products of bfloat16s, summed in float32.
#include "product.h"

namespace fused::narrow_linear {

struct Halves {
  using Sums = Vec;
  static constexpr int64_t kPerWord = 2, kRowHead = 0, kPanelHead = 0;
  static constexpr int kRows = kTileRows;

  static int64_t place_in_row(const char*, int64_t) { return 0; }

  static FUSED_INLINE Vec add_products(Vec sums, Word weights, Word x) {
    return add_half_products(sums, weights, x);
  }

  static FUSED_INLINE void finish(const Panel<Halves>& panel, const char*,
                                  Vec (&sums)[kTileVectors], float* out) {
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) {
      store_all(out + v * kLanes, sums[v] + load_all(panel.bias + v * kLanes));
    }
  }
};

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  product<Halves>(*args, *context);
  return nullptr;
}

}  // namespace fused::narrow_linear
