// The loops around a generated formula, on a GPU. A team of threads takes one item at a time.
#pragma once

namespace fused {
constexpr bool sweeps_halves() {
  for (const int bytes : kSweptBytes) {
    if (bytes == 2) return true;
  }
  return false;
}
// A thread issues this many positions' loads before it waits for any.
constexpr int kInterleaved = kCost >= 200 ? 1 : kCost < 100 && sweeps_halves() ? 8 : 4;
static_assert(kKept == 0, "a GPU has no row to keep values in");
}  // namespace fused

#include "row.h"

namespace fused {

// The positions at(0) to at(kInterleaved - 1) are all computed before any goes to a sink.
template <class Position, class Body, class... Sinks>
FUSED_INLINE void compute_together(int run, Position at, Body body, Sinks&... sinks) {
  decltype(body(At{})) results[kInterleaved];
  repeat<kInterleaved>([&](int chain) { results[chain] = body(at(chain)); });
  int first = 0;
  const auto hand_to = [&](auto& sink) {
    repeat<kInterleaved>([&](int chain) { sink.take(results[chain].at + first, at(chain)); });
    first += sink.kValues;
  };
  (hand_to(sinks), ...);
  if (run % kLongestRun == 0) (sinks.settle(), ...);
}

template <class Body, class... Sinks>
FUSED_INLINE void sweep(const Row& row, int64_t length, Body body, Sinks&&... sinks) {
  const int team = blockDim.x, step = kInterleaved * team;
  int64_t i = threadIdx.x;
  if (kInterleaved > 1 && row.traffic().in_packs && length > 1) {
    Floats<kInterleaved> staged = {};
    const auto at = [&](int chain) { return InPack<kInterleaved>{{i + chain, chain}, staged}; };
    i *= kInterleaved;
#pragma unroll 1
    for (int run = 1; i < length; i += step, ++run) compute_together(run, at, body, sinks...);
    return;
  }
  const auto at = [&](int chain) { return At{i + chain * team, chain}; };
#pragma unroll 1
  for (int run = 1; i + step - team < length; i += step, ++run) {
    compute_together(run, at, body, sinks...);
  }
#pragma unroll 1
  for (; i < length; i += team) {
    const auto results = body(At{i, 0});
    const Vec* next = results.at;
    ((sinks.take(next, At{i, 0}), next += sinks.kValues), ...);
  }
}

__global__ void __launch_bounds__(kMaxTeam)
    compute_formula(Args args, Division division, Scratch scratch, Traffic traffic) {
  for (int64_t number = team_index(); number < division.items(); number += team_count()) {
    const Item item = division.item(args, number);
#pragma unroll 1
    for (int64_t row = 0; row < item.rows; ++row) {
      compute(Row(args, item, row, division.pieces, scratch, nullptr, traffic));
    }
  }
}

// A warp adds the parts of each element, in a fixed order.
template <class T, bool sums_inner>
__global__ void __launch_bounds__(kWarp* kWarpsPerBlock)
    finish_total(Parts parts, const float* floats, T* out) {
  const int64_t columns = sums_inner ? 1 : parts.inner, pieces = sums_inner ? parts.inner : 1;
  for_each_warp_item(parts.results * columns, [&](int64_t element) {
    const int64_t result = element / columns, column = element % columns;
    const auto own =
        sum_in_turn<1>(threadIdx.x, parts.terms * pieces, kWarp, [&](int64_t i, Floats<1>& sum) {
          sum[0] += floats[parts.offset_of_term(result, i / pieces) + i % pieces + column];
        });
    write_one(out + parts.offset_of_result(result) + column, across_team(own[0], Plus{}));
  });
}

inline RowGrid grid_of(const Division& division) {
  return RowGrid::whole<Tile<1, 2 * kInterleaved>>(division.items(), division.piece);
}

inline Division divide(const Args& args) {
  constexpr int64_t kLongestPiece = 8 * kBlock, kMostRows = 64;
  constexpr int64_t kBlocksToFill = 8 * kMultiprocessors;
  const int64_t piece = kCutsRows ? at_most(kLongestPiece, args.spans[0]) : args.spans[0];
  // Narrow rows share a block, so it takes more of them to fill the GPU.
  const int64_t apart = grid_of(Division::of(args, 1, piece)).geometry().blocks;
  const int64_t block = Totals::kHasColumns ? at_most(kMostRows, apart / kBlocksToFill) : 1;
  return Division::of(args, at_least(1, block), piece);
}

// It holds for all rows or for none, so a column of a total stays with one thread.
inline bool has_whole_packs(const Args& args) {
  int64_t elements = 0;
  for (const int64_t span : args.spans) elements |= span;
  for (int k = 0; k < kTensors; ++k) {
    if (kSweptBytes[k] == 0) continue;
    if (!suits_packs(args.tensors[k])) return false;
    for (const int64_t stride : args.strides[k]) elements |= stride;
  }
  return elements % kInterleaved == 0;
}

FUSED_EXPORT int64_t fused_workspace(const Args* args) {
  Scratch unused;
  return place_parts(*args, divide(*args), nullptr, unused) * sizeof(float);
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const Division division = divide(*args);
  Scratch scratch = {};
  place_parts(*args, division, static_cast<float*>(context->workspace), scratch);
  const RowGrid grid = grid_of(division);
  const char* error = launch(compute_formula, grid.geometry(), *context, *args, division, scratch,
                             Traffic{has_whole_packs(*args)});
  Totals::each([&](auto total) {
    using Total = decltype(total);
    using T = typename Total::Element;
    const Parts parts(*args, division, Total::kTensor, Total::kSpan);
    const int64_t elements = parts.results * (Total::kSpan < 0 ? 1 : parts.inner);
    const float* const floats = scratch.parts[Total::kTensor];
    if (error) return;
    error = launch(finish_total<T, (Total::kSpan < 0)>, warp_for_each(elements), *context, parts,
                   floats, static_cast<T*>(args->tensors[Total::kTensor]));
  });
  return error;
}

}  // namespace fused
