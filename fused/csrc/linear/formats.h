// How a packed weight is stored. Mirrored in runtime/kernels/weight_formats.py.
//
// A weight is panels of kPanel columns, with zeros past the last column. A panel is blocks of
// kFormatBlock rows, of which the last may be short.
#pragma once

#include "tile.h"

namespace fused::linear {

constexpr int64_t kFormatBlock = 64;

// The values themselves.
template <class T>
struct Plain {
  static constexpr bool kIsScaled = false;
  static constexpr int64_t kRowBytes = kPanel * sizeof(T);

  static int64_t offset_of(int64_t k) { return k * kRowBytes; }
  static const T* row(const char* block, int64_t k, int i) {
    return reinterpret_cast<const T*>(block) + (k + i) * kPanel;
  }
  static Vec scales(const char*, int) { return splat(1); }
};

// weight[column][k] = centre[k] + spread[k] * scale * byte, where four rows share each column's
// word: see simd/bytes.h. A block starts with its columns' scales, and a column whose scales are
// negative leaves out the centres. After the last panel come the centres, and a panel further on
// the spreads.
struct Int8 {
  static constexpr bool kIsScaled = true;
  static constexpr int64_t kRowBytes = kPanel, kScaleBytes = kPanel * sizeof(BFloat16);

  // Of the block that starts at row k, or of a panel's end.
  static int64_t offset_of(int64_t k) {
    return divide_up(k, kFormatBlock) * kScaleBytes + round_up(k, 4) * kRowBytes;
  }
  // A block's row k + i, where k is a multiple of 4 and i is less.
  static Bytes row(const char* block, int64_t k, int i) {
    return {reinterpret_cast<const uint32_t*>(block + kScaleBytes + k * kRowBytes), i};
  }
  static Vec scales(const char* block, int vector) {
    return load_all(reinterpret_cast<const BFloat16*>(block) + vector * kLanes) * kByteUnit;
  }
};

FUSED_INLINE Vec one_if_centred(Vec scales) { return word_of(scales) < 0 ? Vec{} : splat(1); }

// Calls body(k, count) on a block's rows four at a time, and then on the rest.
template <class Body>
FUSED_INLINE void for_fours(int64_t rows, Body body) {
  int64_t k = 0;
#pragma GCC unroll 1
  for (; k + 4 <= rows; k += 4) body(k, std::integral_constant<int, 4>{});
  if (k < rows) body(k, int(rows - k));
}

template <class Format>
class Weight {
 public:
  Weight(const void* packed, int64_t depth, int64_t columns)
      : panels(divide_up(columns, kPanel)),
        panel_bytes(Format::offset_of(depth)),
        start_(static_cast<const char*>(packed)) {}

  const char* block(int64_t panel, int64_t k) const {
    return start_ + panel * panel_bytes + Format::offset_of(k);
  }
  const float* centres() const { return reinterpret_cast<const float*>(block(panels, 0)); }
  const float* spreads() const { return reinterpret_cast<const float*>(block(panels + 1, 0)); }

  // Some rows of a panel as floats, which are put in `room` unless they are stored so.
  const float* widened(int64_t panel, int64_t first, int64_t rows, float* room) const {
    if constexpr (std::is_same_v<Format, Plain<float>>) {
      return Format::row(block(panel, first), 0, 0);
    } else {
      for (int64_t k = 0; k < rows; k += kFormatBlock) {
        widen_block(panel, first + k, min(kFormatBlock, rows - k), room + k * kPanel);
      }
      return room;
    }
  }

  const int64_t panels, panel_bytes;

 private:
  FUSED_HOT void widen_block(int64_t panel, int64_t first, int64_t rows, float* to) const {
    const char* const from = block(panel, first);
    const float* const centre = Format::kIsScaled ? centres() : nullptr;
    const float* const spread = Format::kIsScaled ? spreads() : nullptr;
    Vec scale[kTileVectors], centred[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) {
      scale[v] = Format::scales(from, v), centred[v] = one_if_centred(scale[v]);
    }
    for_fours(rows, [&](int64_t k, auto count) {
      for (int i = 0; i < count; ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < kTileVectors; ++v) {
          Vec wide = load_all(Format::row(from, k, i) + v * kLanes);
          if constexpr (Format::kIsScaled) {
            const int64_t row = first + k + i;
            wide = multiply_add(wide * scale[v], splat(spread[row]), centred[v] * centre[row]);
          }
          store_all(to + (k + i) * kPanel + v * kLanes, wide);
        }
      }
    });
  }

  const char* const start_;
};

}  // namespace fused::linear
