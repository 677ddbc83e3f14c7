// The loops around a generated formula, on a GPU. A team of threads takes one item at a time.
#pragma once

namespace fused {
// A thread issues this many positions' loads before it waits for any.
constexpr int kInterleaved = kCost < 200 ? 4 : 1;
static_assert(kKept == 0, "a GPU has no row to keep values in");
}  // namespace fused

#include "row.h"

namespace fused {

template <class Body, class... Sinks>
FUSED_INLINE void sweep(int64_t length, Body body, Sinks&&... sinks) {
  const int team = blockDim.x;
  int64_t i = threadIdx.x;
#pragma unroll 1
  for (int run = 1; i + (kInterleaved - 1) * team < length; i += kInterleaved * team, ++run) {
    decltype(body(At{})) results[kInterleaved];
    repeat<kInterleaved>([&](int chain) { results[chain] = body(At{i + chain * team, chain}); });
    repeat<kInterleaved>([&](int chain) {
      const Vec* next = results[chain].at;
      ((sinks.take(next, At{i + chain * team, chain}), next += sinks.kValues), ...);
    });
    if (run % kLongestRun == 0) (sinks.settle(), ...);
  }
#pragma unroll 1
  for (; i < length; i += team) {
    const auto results = body(At{i, 0});
    const Vec* next = results.at;
    ((sinks.take(next, At{i, 0}), next += sinks.kValues), ...);
  }
}

__global__ void __launch_bounds__(kMaxTeam)
    compute_formula(Args args, Division division, Scratch scratch) {
  for (int64_t number = team_index(); number < division.items(); number += team_count()) {
    const Item item = division.item(args, number);
#pragma unroll 1
    for (int64_t row = 0; row < item.rows; ++row) {
      compute(Row(args, item, row, division.pieces, scratch, nullptr, Traffic{}));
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

inline Division divide(const Args& args) {
  constexpr int64_t kLongestPiece = 8 * kBlock, kTeamsToFill = 8 * kMultiprocessors, kMostRows = 64;
  const int64_t piece = kCutsRows ? at_most(kLongestPiece, args.spans[0]) : args.spans[0];
  const int64_t apart = Division::of(args, 1, piece).items();
  const int64_t block = Totals::kHasColumns ? at_most(kMostRows, apart / kTeamsToFill) : 1;
  return Division::of(args, at_least(1, block), piece);
}

FUSED_EXPORT int64_t fused_workspace(const Args* args) {
  Scratch unused;
  return place_parts(*args, divide(*args), nullptr, unused) * sizeof(float);
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const Division division = divide(*args);
  Scratch scratch = {};
  place_parts(*args, division, static_cast<float*>(context->workspace), scratch);
  const RowGrid grid = RowGrid::whole<Tile<1, 2 * kInterleaved>>(division.items(), division.piece);
  const char* error = launch(compute_formula, grid.geometry(), *context, *args, division, scratch);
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
