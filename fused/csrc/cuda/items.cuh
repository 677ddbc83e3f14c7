// Work that is a list of independent items, each for one thread or for one warp.
#pragma once

#include "rows.cuh"

namespace fused {

// Both kinds of grid are made of whole warps, so across_team combines over a warp.
constexpr int kWarpsPerBlock = 4;
inline Geometry warp_for_each(int64_t items) {
  return {divide_up(items, kWarpsPerBlock), kWarp, kWarpsPerBlock};
}
inline Geometry thread_for_each(int64_t items) { return warp_for_each(divide_up(items, kWarp)); }

template <class Body>
FUSED_INLINE void for_each_item(int64_t items, Body body) {
  const int64_t threads = team_count() * kWarp;
  for (int64_t item = team_index() * kWarp + threadIdx.x; item < items; item += threads) body(item);
}

template <class Body>
FUSED_INLINE void for_each_warp_item(int64_t items, Body body) {
  for (int64_t item = team_index(); item < items; item += team_count()) body(item);
}

// One thread's n sums over [begin, end), where add(i, sums) adds the terms of i. They are made in
// two levels, which keeps a long one accurate.
template <int n, class Add>
FUSED_INLINE Floats<n> sum_in_turn(int64_t begin, int64_t end, int step, Add add) {
  Floats<n> totals = {};
  for (int64_t i = begin; i < end;) {
    Floats<n> sums = {};
    for (const int64_t stop = end - i < 64 * step ? end : i + 64 * step; i < stop; i += step) {
      add(i, sums);
    }
    repeat<n>([&](int k) { totals[k] += sums[k]; });
  }
  return totals;
}

}  // namespace fused
