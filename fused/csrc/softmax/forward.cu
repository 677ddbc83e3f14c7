// Softmax with one read and one write where the logits fit in registers, and two reads elsewhere.
#include "../cuda/columns.cuh"
#include "args.h"
#include "normaliser.cuh"

namespace fused {

template <int n, class T, class Reduce>
FUSED_INLINE void softmax(Walk<T> walk, const Element* x, Element* out, int64_t stride,
                          Reduce reduce) {
  auto held = hold_logits(walk, x, stride);
  const Normaliser<n> normaliser(held, reduce);
  Floats<n> share;
  repeat<n>([&](int i) { share[i] = 1.f / normaliser.sum[i]; });
  held.each([&](T tile, const typename T::Values& logits) {
    auto probability = [&](int i) { return normaliser.exponential(logits[i], i) * share[i % n]; };
    tile.store(out, T::map(probability), stride);
  });
}

template <class T>
__global__ void __launch_bounds__(kMaxTeam, 2) softmax_rows(Args args, RowGrid grid) {
  for_each_row<T>(grid, [&](int64_t row, Walk<T> walk) {
    softmax<1>(walk, args.x + row * args.x_stride, args.out + row * args.length, 1, AcrossTeam{});
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock) softmax_columns(Args args, ColumnGrid grid) {
  for_each_column<T>(grid, [&](Column column, Walk<T> walk) {
    const int64_t top = column.outer * args.length * args.inner + column.inner;
    softmax<T::kLanes>(walk, args.x + top, args.out + top, args.inner,
                       [](auto values, auto combine) { return down_column(values, combine); });
  });
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  if (args->inner > 1) {
    return Tiles<16>::choose(all_suit_packs(args->x, args->out, args->inner), [&](auto tile) {
      using T = decltype(tile);
      const auto grid = ColumnGrid::whole<T>(args->outer, args->length, args->inner, 8);
      return launch(softmax_columns<T>, grid.geometry(), *context, *args, grid);
    });
  }
  const bool packed = all_suit_packs(args->x, args->out, args->length, args->x_stride);
  return SoftmaxTiles::choose(packed, [&](auto tile) {
    using T = decltype(tile);
    const RowGrid grid = RowGrid::whole<T>(args->outer, args->length);
    return launch(softmax_rows<T>, grid.geometry(), *context, *args, grid);
  });
}

}  // namespace fused
