// Work along rows. A team of blockDim.x threads takes one row, or one piece of a row, at a time.
// A team is a fraction of a warp, a warp or a whole block, so short rows need no barrier.
#pragma once

#include "launch.cuh"

namespace fused {

constexpr int kMaxTeam = 512;

// Threads that read adjacent packs, enough of them for a whole cache line. A tile's packs are then
// a constant distance apart, so one address register serves them all.
template <class T>
constexpr int kAbreast = T::kLanes > 1 ? 8 : kWarp;

struct RowGrid {
  int64_t rows, width;
  int64_t pieces, piece_width;
  int team;

  // For kernels that need all of a row before they can write any of it.
  template <class T>
  static RowGrid whole(int64_t rows, int64_t width) {
    return {rows, width, 1, width, team_for(at_most(kMaxTeam, threads_for<T>(width)))};
  }

  // Rows cut into equal pieces of at most about `longest` elements.
  template <class T>
  static RowGrid in_pieces(int64_t rows, int64_t width, int64_t longest = kBlock * T::kSize) {
    const int64_t share = divide_up(threads_for<T>(width), divide_up(width, longest));
    const int team = team_for(at_most(kBlock, share));
    const int64_t piece_width = round_up(share, team) * T::kSize;
    return {rows, width, divide_up(width, piece_width), piece_width, team};
  }

  int teams_per_block() const { return team > kWarp ? 1 : 4 * kWarp / team; }
  Geometry geometry() const { return geometry(rows * pieces); }
  Geometry geometry(int64_t teams) const {
    return {divide_up(teams, teams_per_block()), team, teams_per_block()};
  }

 private:
  // For one tile each.
  template <class T>
  static int64_t threads_for(int64_t width) {
    return at_most(divide_up(width, T::kLanes), round_up(divide_up(width, T::kSize), kAbreast<T>));
  }
  static int team_for(int64_t threads) {
    return int(threads <= kWarp ? power_of_two_from(threads) : round_up(threads, kWarp));
  }
};

FUSED_INLINE int64_t team_index() { return int64_t(blockIdx.x) * blockDim.y + threadIdx.y; }
FUSED_INLINE int64_t team_count() { return int64_t(gridDim.x) * blockDim.y; }
FUSED_INLINE bool leads_team() { return threadIdx.x == 0; }

template <class T>
FUSED_INLINE Walk<T> walk_along(int64_t begin, int64_t end) {
  const unsigned beside = threadIdx.x % kAbreast<T>;
  return {begin + ((threadIdx.x - beside) * T::kSize + beside * T::kLanes), end,
          kAbreast<T> * T::kLanes, int(blockDim.x) * T::kSize};
}

// Calls body(row, walk) on this team's rows of a whole grid.
template <class T, class Body>
FUSED_INLINE void for_each_row(const RowGrid& grid, Body body) {
  for (int64_t row = team_index(); row < grid.rows; row += team_count()) {
    body(row, walk_along<T>(0, grid.width));
  }
}

// Calls body(row, piece, walk) on this team's pieces.
template <class T, class Body>
FUSED_INLINE void for_each_piece(const RowGrid& grid, Body body) {
  for (int64_t item = team_index(); item < grid.rows * grid.pieces; item += team_count()) {
    const int64_t row = grid.pieces == 1 ? item : item / grid.pieces;
    const int64_t piece = item - row * grid.pieces, begin = piece * grid.piece_width;
    const int64_t end = begin + grid.piece_width;
    body(row, piece, walk_along<T>(begin, end < grid.width ? end : grid.width));
  }
}

// Combines each value over the team in a fixed order. Every member gets the very same result.
template <int n, class Combine>
FUSED_INLINE Floats<n> across_team(Floats<n> values, Combine combine) {
  const int team = blockDim.x;
  auto exchange = [&](unsigned members, int distance) {
    repeat<n>([&](int i) {
      values[i] = combine(values[i], __shfl_xor_sync(members, values[i], distance));
    });
  };
  if (team < kWarp) {
    const unsigned members = ((1u << team) - 1) << (threadIdx.y * team % kWarp);
    for (int distance = 1; distance < team; distance *= 2) exchange(members, distance);
    return values;
  }
  repeat<5>([&](int level) { exchange(kWholeWarp, 1 << level); });
  if (team == kWarp) return values;

  __shared__ Floats<n> of_warp[kMaxTeam / kWarp];
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = values;
  __syncthreads();  // every warp has written
  values = of_warp[0];
#pragma unroll 1
  for (int warp = 1; warp < team / kWarp; ++warp) {
    repeat<n>([&](int i) { values[i] = combine(values[i], of_warp[warp][i]); });
  }
  __syncthreads();  // every warp has read, so the next call may write
  return values;
}

template <class Combine>
FUSED_INLINE float across_team(float value, Combine combine) {
  return across_team(Floats<1>{value}, combine)[0];
}

}  // namespace fused
