// The innermost step of a matrix product: a few rows times one panel, summed in registers.
#pragma once

#include "../cpu/loops.h"
#include "../simd/bytes.h"

namespace fused {

// The sums take 24 of 32 registers, or 12 of AVX2's 16. Mirrored in runtime/kernels/linear.py.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 8 ? 2 : 4;
constexpr int64_t kPanel = kTileVectors * kLanes;

// Some hundred vector multiplications for each turn of the loop. Half as many are 5% slower on AVX2.
constexpr int64_t kUnroll = kLanes == 8 ? 8 : 4;
// A sum's rounding error grows with the root of its length. AVX2's tiles are so deep that one sum
// would have three times the error of MKL's, so they are summed in runs.
constexpr int64_t kSumLength = kLanes == 8 ? 192 : 0;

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
  // Memory to fetch meanwhile: this many adjacent streams, a line of each for each kUnroll of
  // depth. One core reads several streams at once a fifth faster than one.
  uintptr_t ahead;
  int64_t streams;

  int64_t stream_bytes() const { return uint64_t(depth) / kUnroll * kCacheLine; }
};

// `panel` is row k of the weight: anything that `load_all` widens, and that adding moves along.
template <int rows, int vectors, class Row>
FUSED_INLINE void add_step(Vec (&sums)[rows][vectors], const float* const (&row)[rows], int64_t k,
                           Row panel) {
  Vec weights[vectors];
#pragma GCC unroll 4
  for (int v = 0; v < vectors; ++v) weights[v] = load_all(panel + v * kLanes);
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) {
    const Vec x = splat(row[r][k]);
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add(x, weights[v], sums[r][v]);
  }
}

template <int rows, int vectors, class Lanes>
FUSED_INLINE void finish_tile(const TileProduct& tile, Vec (&sums)[rows][vectors], float ceiling,
                              Lanes last) {
  constexpr int kLast = vectors - 1;
  const int64_t start_stride = tile.start_stride, out_stride = tile.out_stride;
  if (const float* start = tile.start) {
#pragma GCC unroll 8
    for (int r = 0; r < rows; ++r, start += start_stride) {
#pragma GCC unroll 4
      for (int v = 0; v < kLast; ++v) sums[r][v] += load_all(start + v * kLanes);
      sums[r][kLast] += load(start + kLast * kLanes, last);
    }
  }
  if (ceiling > 0) {
#pragma GCC unroll 8
    for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) sums[r][v] = between_zero_and(ceiling, sums[r][v]);
    }
  }
  float* out = tile.out;
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r, out += out_stride) {
#pragma GCC unroll 4
    for (int v = 0; v < kLast; ++v) store_all(out + v * kLanes, sums[r][v]);
    store(out + kLast * kLanes, sums[r][kLast], last);
  }
}

// A positive `ceiling` holds the result between zero and it. Deep tiles pass none: on AVX2, the
// mere presence of that branch makes them a tenth slower.
template <int rows, int vectors>
FUSED_INLINE void finish_tile(const TileProduct& tile, Vec (&sums)[rows][vectors],
                              float ceiling = 0) {
  const int last_lanes = tile.width - (vectors - 1) * kLanes;
  if (last_lanes == kLanes) return finish_tile(tile, sums, ceiling, AllLanes{});
  finish_tile(tile, sums, ceiling, FirstLanes{last_lanes});
}

template <int rows, int vectors>
FUSED_INLINE void add_sums(Vec (&sums)[rows][vectors], const float* others) {
#pragma GCC unroll 32
  for (int i = 0; i < rows * vectors; ++i) {
    sums[i / vectors][i % vectors] += load_all(others + i * kLanes);
  }
}

// The sums start again from zero.
template <int rows, int vectors>
FUSED_INLINE void set_aside(Vec (&sums)[rows][vectors], float* place) {
#pragma GCC unroll 32
  for (int i = 0; i < rows * vectors; ++i) {
    store_all(place + i * kLanes, sums[i / vectors][i % vectors]);
    sums[i / vectors][i % vectors] = Vec{};
  }
  asm("" : : "r"(place) : "memory");  // Or they would compete with the sums for registers.
}

template <int rows, int vectors>
FUSED_HOT void multiply_tile(const TileProduct& tile) {
  Vec sums[rows][vectors];
  const float* row[rows];
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) {
    row[r] = tile.rows[r];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) sums[r][v] = Vec{};
  }
  const float* panel = tile.panel;
  const int64_t depth = tile.depth, stream = tile.stream_bytes();
  const uintptr_t fetch_end = tile.ahead + tile.streams * stream;
  int64_t k = 0;
  alignas(kCacheLine) float earlier[rows * vectors * kLanes];  // the sums of the finished runs
  for (uintptr_t ahead = tile.ahead;;) {
    const int64_t end = kSumLength ? min(k + kSumLength, depth) : depth;
    for (; k + kUnroll <= end; k += kUnroll, ahead += kCacheLine) {
      for (uintptr_t line = ahead; line < fetch_end; line += stream) {
        __builtin_prefetch((const void*)line, 0, 2);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kUnroll; ++i, panel += kPanel) add_step(sums, row, k + i, panel);
    }
    if (kSumLength && end > kSumLength) add_sums(sums, earlier);
    if (end == depth) break;
    set_aside(sums, earlier);
  }
#pragma GCC unroll 1
  for (; k < depth; ++k, panel += kPanel) add_step(sums, row, k, panel);
  finish_tile(tile, sums);
}

// Calls body(rows, vectors) with the size of a tile as constants.
template <int rows = kTileRows, int vectors = kTileVectors, class Body>
FUSED_INLINE void with_tile_size(int64_t count, int64_t width, Body body) {
  if constexpr (rows > 1) {
    if (count < rows) return with_tile_size<rows - 1, vectors>(count, width, body);
  }
  if constexpr (vectors > 1) {
    if (width <= (vectors - 1) * kLanes)
      return with_tile_size<rows, vectors - 1>(count, width, body);
  }
  body(std::integral_constant<int, rows>{}, std::integral_constant<int, vectors>{});
}

FUSED_INLINE void multiply(const TileProduct& tile, int64_t count) {
  with_tile_size(count, tile.width,
                 [&](auto rows, auto vectors) { multiply_tile<rows(), vectors()>(tile); });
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

// With fewer tiles in a group, reading the weight again for each costs more than an idle thread.
constexpr int64_t kFewestTiles = 8, kItemsPerThread = 8;

// As many as are `fitting` in cache, unless that leaves the threads too few items to share evenly.
inline int64_t tiles_in_a_group(int64_t tiles, int64_t panels, int64_t threads, int64_t fitting) {
  const bool is_even = panels % threads == 0 || panels >= kItemsPerThread * threads;
  const int64_t groups = is_even ? 1 : round_up(divide_up(kItemsPerThread * threads, panels), 2);
  return max(min(fitting, divide_up(tiles, groups)), min(tiles, kFewestTiles));
}

}  // namespace fused
