// The innermost step of a matrix product: a few rows times one panel, summed in registers.
#pragma once

#include "../cpu/loops.h"

namespace fused {

// The sums take 24 of 32 registers, or 12 of AVX2's 16. Mirrored in runtime/kernels/linear.py.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 8 ? 2 : 4;
constexpr int64_t kPanel = kTileVectors * kLanes;

constexpr int64_t kCacheLine = 64;
constexpr int64_t kUnroll = 4;

// out = start + rows * panel
struct TileProduct {
  const float* rows[kTileRows];  // each `depth` long
  const float* panel;            // (depth, kPanel)
  int64_t depth;
  int64_t width;       // the panel's columns that are in use
  const float* start;  // null for zeros
  int64_t start_stride;
  float* out;
  int64_t out_stride;
  // Memory to fetch meanwhile: this many lines for each kUnroll of depth.
  uintptr_t ahead;
  int64_t lines_ahead;
};

template <int rows, int vectors>
FUSED_HOT void multiply_tile(const TileProduct& tile) {
  const int last_lanes = tile.width - (vectors - 1) * kLanes;
  const auto is_whole = [&](int vector) { return vector < vectors - 1 || last_lanes == kLanes; };
  Vec sums[rows][vectors];
  const float* row[rows];
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) {
    row[r] = tile.rows[r];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) {
      sums[r][v] = Vec{};
      __builtin_prefetch(tile.out + r * tile.out_stride + v * kLanes, 1, 3);
    }
  }

  const float* panel = tile.panel;
  const auto step = [&](int64_t k) {
    Vec weights[vectors];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) weights[v] = load_all(panel + v * kLanes);
    panel += kPanel;
#pragma GCC unroll 8
    for (int r = 0; r < rows; ++r) {
      const Vec x = splat(row[r][k]);
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add(x, weights[v], sums[r][v]);
    }
  };
  const int64_t depth = tile.depth, bytes_ahead = tile.lines_ahead * kCacheLine;
  uintptr_t ahead = tile.ahead;
  int64_t k = 0;
  for (; k + kUnroll <= depth; k += kUnroll) {
    for (const uintptr_t end = ahead + bytes_ahead; ahead < end; ahead += kCacheLine) {
      __builtin_prefetch((const void*)ahead, 0, 2);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kUnroll; ++i) step(k + i);
  }
#pragma GCC unroll 1
  for (; k < depth; ++k) step(k);

  const float* const start = tile.start;
  float* const out = tile.out;
  const int64_t start_stride = tile.start_stride, out_stride = tile.out_stride;
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) {
      const auto finish = [&](auto lanes) {
        if (start) sums[r][v] += load(start + r * start_stride + v * kLanes, lanes);
        store(out + r * out_stride + v * kLanes, sums[r][v], lanes);
      };
      is_whole(v) ? finish(AllLanes{}) : finish(FirstLanes{last_lanes});
    }
  }
}

template <int rows = kTileRows, int vectors = kTileVectors>
FUSED_INLINE void multiply(const TileProduct& tile, int64_t count) {
  if constexpr (rows > 1) {
    if (count < rows) return multiply<rows - 1, vectors>(tile, count);
  }
  if constexpr (vectors > 1) {
    if (tile.width <= (vectors - 1) * kLanes) return multiply<rows, vectors - 1>(tile, count);
  }
  multiply_tile<rows, vectors>(tile);
}

// `count` items in the fewest parts of at most `limit`, which differ by at most one item.
class EvenParts {
 public:
  EvenParts(int64_t count, int64_t limit)
      : parts(divide_up(count, limit)), size_(count / parts), longer_(count % parts) {}
  int64_t begin(int64_t part) const { return part * size_ + min(part, longer_); }
  int64_t size(int64_t part) const { return size_ + (part < longer_); }

  const int64_t parts;

 private:
  const int64_t size_, longer_;
};

}  // namespace fused
