// Both gradients in one pass. The activation is recomputed, and a broadcast operand's gradient is
// summed on the way instead of being written out at full size.
#include "../cpu/columns.h"
#include "../cpu/second_output.h"
#include "tiles.h"

namespace fused {
namespace {

constexpr int64_t kParallelThreshold = 16384;
// A channel's gradient is summed in pieces of this length, each in one vector.
constexpr int64_t kPiece = 24 * kLanes;

// Adds the reduced gradient, if there is one, to sums[i & sums_mask].
template <class F>
FUSED_HOT void backward_tile(const Args& args, Tile tile, float* sums, int64_t sums_mask,
                             bool uncached) {
  const float scale = args.scale;
  const Element* const grad = args.grad;
  Element *const grad_x = args.grad_x, *const grad_y = args.grad_y;
  const bool reduce_x = args.reduce_x;
  for_each_row<F>(args, tile, [&](int64_t offset, OperandRow x, OperandRow y) {
    const Element* const written = (grad_x ? grad_x : grad_y) + offset;
    for_each_output(written, tile.width, uncached, [&](int64_t i, auto lanes) {
      const Evaluated f =
          F::evaluate(x.at(i, lanes), y.at(i, lanes), load(grad + offset + i, lanes), scale);
      if (grad_x) emit(grad_x + offset + i, f.grad_x, lanes);
      if (grad_y && grad_x) emit_second(grad_y + offset + i, f.grad_y, lanes);
      if (grad_y && !grad_x) emit(grad_y + offset + i, f.grad_y, lanes);
      if (sums) accumulate(sums + (i & sums_mask), reduce_x ? f.grad_x : f.grad_y, lanes);
    });
  });
  if (uncached) finish_uncached_stores();
}

using BackwardTile = void (*)(const Args&, Tile, float*, int64_t, bool);

ColumnSums row_sums(const Args& args) { return {args.outer * args.middle, args.inner, 1}; }

void reduce_over_rows(const Args& args, BackwardTile run, const Workers& workers, void* workspace,
                      bool uncached) {
  const ColumnSums columns = row_sums(args);
  auto add_rows = [&](int64_t first, int64_t last, float* sums) {
    for_each_tile(args, first * args.inner, last * args.inner,
                  [&](Tile tile) { run(args, tile, sums, -1, uncached); });
  };
  columns.write(args.grad_reduced, columns.run(workers, workspace, add_rows));
}

void reduce_into_channels(const Args& args, BackwardTile run, const Workers& workers,
                          float* piece_sums) {
  const int64_t pieces = divide_up(args.inner, kPiece);
  auto sum_pieces = [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t row_start = piece / pieces * args.inner, column = piece % pieces * kPiece;
      float sums[kLanes] = {};
      for_each_tile(args, row_start + column, row_start + min(args.inner, column + kPiece),
                    [&](Tile tile) { run(args, tile, sums, 0, false); });
      piece_sums[piece] = sum_lanes(load_all(sums));
    }
  };
  workers.for_ranges(args.outer * args.middle * pieces, min(args.inner, kPiece), sum_pieces);
  for (int64_t channel = 0; channel < args.middle; ++channel) {
    double total = 0;
    for (int64_t outer = 0; outer < args.outer; ++outer) {
      const float* row = piece_sums + (outer * args.middle + channel) * pieces;
      for (int64_t piece = 0; piece < pieces; ++piece) total += row[piece];
    }
    store_one(args.grad_reduced + channel, float(total));
  }
}

}  // namespace

FUSED_EXPORT int64_t fused_workspace(const Args* args) {
  if (args->reduction == kNoReduction) return 0;
  if (args->reduction == kOverRows) return row_sums(*args).workspace_bytes();
  return args->outer * args->middle * divide_up(args->inner, kPiece) * sizeof(float);
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const BackwardTile run = visit_formula(
      *args, [](auto formula) -> BackwardTile { return backward_tile<decltype(formula)>; });
  const Workers workers(*context, kParallelThreshold);
  // Both gradients are new tensors, so they are aligned alike.
  const bool uncached = context->bypass_cache;
  if (args->reduction == kOverRows) {
    reduce_over_rows(*args, run, workers, context->workspace, uncached);
  } else if (args->reduction == kIntoChannels) {
    reduce_into_channels(*args, run, workers, static_cast<float*>(context->workspace));
  } else {
    for_result_ranges(workers, *args, [&](int64_t begin, int64_t end) {
      for_each_tile(*args, begin, end, [&](Tile tile) { run(*args, tile, nullptr, 0, uncached); });
    });
  }
  return nullptr;
}

}  // namespace fused
