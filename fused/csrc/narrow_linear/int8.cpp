// Products of bytes, summed exactly. A panel starts with three floats for each column: its scale, a
// one if it had the centres taken from it, and the slot of the rows that it reads, which is the
// same for all. Its bytes are raised by kWeightOffset.
#include "../simd/lanes.h"
#include "product.h"

namespace fused::narrow_linear {

struct Bytes {
  using Sums = Word;
  static constexpr int64_t kPerWord = 4;
  static constexpr int64_t kRowHead = rounding::kHeadBytes, kPanelHead = 3 * kStepBytes;
#ifdef FUSED_LARGEST_PAIR
  static constexpr int kRows = kLanes == 8 ? 5 : kTileRows;  // A product takes two more registers.
#else
  static constexpr int kRows = kTileRows;
#endif

  static int64_t place_in_row(const char* head, int64_t depth) {
    return int64_t(reinterpret_cast<const float*>(head)[2 * kPanel]) * rounding::slot_size(depth);
  }

  static FUSED_INLINE Word add_products(Word sums, Word weights, Word x) {
    return add_byte_products(sums, weights, x);
  }

  static FUSED_INLINE void finish(const Panel<Bytes>& panel, const char* row,
                                  Word (&sums)[kTileVectors], float* out) {
    const auto& head = *reinterpret_cast<const rounding::ByteRow*>(row);
    const auto* spill = reinterpret_cast<const rounding::Spill*>(row + kRowHead + 4 * panel.words);
#pragma GCC unroll 1
    for (const auto* const end = spill + head.spills; spill < end; ++spill) {
      const char* const weights = panel.weights() + spill->place * kStepBytes;
      const Word x = load_multiplier(&spill->word);
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) {
        sums[v] = add_byte_products(sums[v], load_words(weights + v * sizeof(Word)), x);
      }
    }
    const float* const scales = reinterpret_cast<const float*>(panel.head);
    const Vec scale = splat(head.scale), shift = splat(head.shift);
    const Word raised = Word{} + kWeightOffset * head.total;
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) {
      const int64_t i = v * kLanes;
      const Vec rest = multiply_add(shift, load_all(scales + kPanel + i), load_all(panel.bias + i));
      store_all(out + i,
                multiply_add(to_floats(sums[v] - raised), scale * load_all(scales + i), rest));
    }
  }
};

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  product<Bytes>(*args, *context);
  return nullptr;
}

}  // namespace fused::narrow_linear
