// Both gradients in one pass. The activation is recomputed, and a broadcast operand's gradient is
// summed on the way instead of being written out at full size.
#include "../cuda/partials.cuh"
#include "evaluate.cuh"

namespace fused {

// Three operands are in flight at once, so fewer values of each will do.
using GradientTiles = Tiles<8, 4>;

// This caps registers, to keep more loads in flight. On sm_121, a cap of 80 spills.
#if __CUDA_ARCH__ < 1000
constexpr int kResidentBlocks = 3;
#else
constexpr int kResidentBlocks = 2;
#endif

// Writes the full-size gradients of a tile, and returns the terms of the reduced one.
template <class T, class Values = typename T::Values>
FUSED_INLINE Values gradients(const Args& args, T tile, const Values& x, const Values& y,
                              int64_t offset, int64_t stride) {
  const auto f = evaluate<T>(args, x, y, tile.load(args.grad + offset, stride));
  tile.store(shifted(args.grad_x, offset), f.grad_x, stride);
  tile.store(shifted(args.grad_y, offset), f.grad_y, stride);
  return T::map([&](int i) { return args.reduce_x ? f.grad_x[i] : f.grad_y[i]; });
}

// With no reduction, or with one into channels, for which it leaves (middle, outer * pieces) parts.
template <class T>
__global__ void __launch_bounds__(kBlock, kResidentBlocks)
    elementwise_backward_rows(Args args, RowGrid grid, float* parts) {
  for_each_piece<T>(grid, [&](int64_t row, int64_t piece, Walk<T> walk) {
    const OperandRows at(args, row);
    float sum = 0;
    walk.each([&](T tile) {
      const auto terms =
          gradients(args, tile, at.x.load(tile), at.y.load(tile), row * args.inner, 1);
      if (parts) tile.each([&](int i) { sum += terms[i]; });
    });
    if (!parts) return;
    sum = across_team(sum, Plus{});
    if (leads_team()) parts[(at.middle * args.outer + at.outer) * grid.pieces + piece] = sum;
  });
}

// With a reduction over rows, for which it leaves (outer * splits, inner) parts unless that is one.
template <class T>
__global__ void __launch_bounds__(kBlock, kResidentBlocks)
    elementwise_backward_columns(Args args, ColumnGrid grid, float* parts) {
  for_each_column<T>(grid, [&](Column at, Walk<T> walk) {
    const Element* x = args.x + at.outer * args.x_outer + at.inner * args.x_inner;
    const Element* y = args.y + at.outer * args.y_outer + at.inner * args.y_inner;
    const int64_t offset = at.outer * args.middle * args.inner + at.inner;
    const auto sums = sum_column(walk, [&](T tile) {
      return gradients(args, tile, tile.load(x, args.x_middle), tile.load(y, args.y_middle), offset,
                       args.inner);
    });
    if (!at.leads) return;
    if (!parts) return store_pack(args.grad_reduced + at.inner, sums);
    store_pack(parts + (at.outer * grid.splits + at.split) * args.inner + at.inner, sums);
  });
}

template <class T>
ColumnGrid result_columns(const Args& args) {
  return ColumnGrid::split<T>(args.outer, args.middle, args.inner);
}

template <class T>
Partials<> partials_of(const Args& args) {
  if (args.reduction == kOverRows) {
    return {1, args.outer * result_columns<T>(args).splits, args.inner};
  }
  return {args.middle, args.outer * result_rows<T>(args).pieces, 1};
}

template <class T>
const char* run(const Args& args, const Context& context) {
  const Partials<> partials = partials_of<T>(args);
  const bool over_rows = args.reduction == kOverRows;
  const bool in_parts = over_rows ? partials.parts > 1 : args.reduction == kIntoChannels;
  float* parts = in_parts ? static_cast<float*>(context.workspace) : nullptr;
  const char* error;
  if (over_rows) {
    const ColumnGrid grid = result_columns<T>(args);
    error = launch(elementwise_backward_columns<T>, grid.geometry(), context, args, grid, parts);
  } else {
    const RowGrid grid = result_rows<T>(args);
    error = launch(elementwise_backward_rows<T>, grid.geometry(), context, args, grid, parts);
  }
  if (error || !in_parts) return error;
  return partials.finish(context, StoreSums{args.grad_reduced, partials.inner, 1.f});
}

FUSED_EXPORT int64_t fused_workspace(const Args* args) {
  if (args->reduction == kNoReduction) return 0;
  return GradientTiles::largest(
      [&](auto tile) { return partials_of<decltype(tile)>(*args).bytes(); });
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  // Down a column, an operand that is broadcast along the rows has no pack to read.
  const bool has_packs = args->reduction != kOverRows || (args->x_inner && args->y_inner);
  const bool packed = has_packs && operands_suit_packs(*args) &&
                      all_suit_packs(args->grad, args->grad_x, args->grad_y, args->grad_reduced);
  return GradientTiles::choose(packed,
                               [&](auto tile) { return run<decltype(tile)>(*args, *context); });
}

}  // namespace fused
