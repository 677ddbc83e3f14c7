// Work down the `length` axis of an (outer, length, inner) tensor. Threads along x take adjacent
// packs, so reads coalesce, and threads along y share the rows.
#pragma once

#include "launch.cuh"

namespace fused {

struct ColumnGrid {
  int64_t length;
  int64_t packs;    // along inner
  int64_t columns;  // packs along outer and inner together
  int64_t strips;   // of `across` columns, a block's width
  int64_t splits, split_length;
  int across;

  // For kernels that need all of a column before they can write any of it.
  template <class T>
  static ColumnGrid whole(int64_t outer, int64_t length, int64_t inner, int widest = 16) {
    const int64_t packs = divide_up(inner, T::kLanes), columns = outer * packs;
    const int64_t useful_down = power_of_two_from(at_most(kBlock, divide_up(length, T::kPacks)));
    const int across = at_least(kBlock / useful_down, power_of_two_from(at_most(widest, packs)));
    return {length, packs, columns, divide_up(columns, across), 1, length, across};
  }

  // Rows are split among blocks as well. A tall, narrow matrix would otherwise fill only a few
  // multiprocessors, and one thread's running sum would grow long enough to lose precision.
  // Each thread keeps at least `fewest_rows`, to be worth its part of the sum.
  template <class T>
  static ColumnGrid split(int64_t outer, int64_t length, int64_t inner, int fewest_rows = 4) {
    constexpr int64_t kBlocksToFill = 8 * kMultiprocessors, kMostTiles = 256;
    ColumnGrid grid = whole<T>(outer, length, inner);
    const int64_t tile_rows = kBlock / grid.across * T::kPacks;
    const int64_t to_fill = divide_up(length, tile_rows * divide_up(kBlocksToFill, grid.strips));
    grid.split_length =
        tile_rows * at_least(divide_up(fewest_rows, T::kPacks), at_most(kMostTiles, to_fill));
    grid.splits = divide_up(length, grid.split_length);
    return grid;
  }

  Geometry geometry() const { return {strips * splits, across, kBlock / across}; }
};

struct Column {
  int64_t outer, inner, split;
  bool leads;  // the one thread that writes the column's result
};

// Calls body(column, walk) with the whole block. A thread beyond the last column has no tiles.
template <class T, class Body>
FUSED_INLINE void for_each_column(const ColumnGrid& grid, Body body) {
  for (int64_t item = blockIdx.x; item < grid.strips * grid.splits; item += gridDim.x) {
    const int64_t split = item / grid.strips;
    const int64_t wanted = (item - split * grid.strips) * blockDim.x + threadIdx.x;
    const bool exists = wanted < grid.columns;
    const int64_t column = exists ? wanted : 0, outer = column / grid.packs;
    const int64_t begin = split * grid.split_length, stop = begin + grid.split_length;
    const int64_t end = !exists ? 0 : stop < grid.length ? stop : grid.length;
    body(Column{outer, (column - outer * grid.packs) * T::kLanes, split, exists && !threadIdx.y},
         Walk<T>{begin + threadIdx.y, end, int(blockDim.y), int(blockDim.y) * T::kPacks});
  }
}

// Combines each value over the threads of a column in a fixed order. All of them get the result.
template <int n, class Combine>
FUSED_INLINE Floats<n> down_column(Floats<n> values, Combine combine) {
  const int across = blockDim.x, thread = threadIdx.y * across + threadIdx.x;
  for (int distance = across; distance < kWarp; distance *= 2) {
    repeat<n>([&](int i) {
      values[i] = combine(values[i], __shfl_xor_sync(kWholeWarp, values[i], distance));
    });
  }
  if (across == kBlock) return values;

  __shared__ float of_thread[n][kBlock];
  repeat<n>([&](int i) { of_thread[i][thread] = values[i]; });
  __syncthreads();  // every thread has written
  const int apart = across > kWarp ? across : kWarp;
  repeat<n>([&](int i) { values[i] = of_thread[i][threadIdx.x]; });
#pragma unroll 1
  for (int other = threadIdx.x + apart; other < kBlock; other += apart) {
    repeat<n>([&](int i) { values[i] = combine(values[i], of_thread[i][other]); });
  }
  __syncthreads();  // every thread has read, so the next call may write
  return values;
}

// The sum down the column of term(tile), for each lane.
template <class T, class Term>
FUSED_INLINE Floats<T::kLanes> sum_column(Walk<T> walk, Term term) {
  Floats<T::kLanes> sums = {};
  walk.each([&](T tile) {
    const typename T::Values terms = term(tile);
    tile.each([&](int i) { sums[i % T::kLanes] += terms[i]; });
  });
  return down_column(sums, Plus{});
}

}  // namespace fused
