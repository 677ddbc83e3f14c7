// The gradient of a sum of squares, 2 * factor * grad * x, in one pass.
#include "../cuda/columns.cuh"
#include "../cuda/rows.cuh"
#include "args.h"

namespace fused {

template <class T>
__global__ void __launch_bounds__(kBlock) squares_backward_rows(Args args, RowGrid grid) {
  for_each_piece<T>(grid, [&](int64_t row, int64_t, Walk<T> walk) {
    const float scale = float(2 * args.factor) * load_one(args.grad + row);
    walk.each([&](T tile) {
      const auto x = tile.load(args.x + row * args.x_stride);
      tile.store(args.grad_x + row * args.length, T::map([&](int i) { return x[i] * scale; }));
    });
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock) squares_backward_columns(Args args, ColumnGrid grid) {
  const float scale = 2 * args.factor;
  for_each_column<T>(grid, [&](Column at, Walk<T> walk) {
    const auto grad = Pack<Element, T::kLanes>::read(args.grad + at.outer * args.inner + at.inner);
    const int64_t top = at.outer * args.length * args.inner + at.inner;
    walk.each([&](T tile) {
      const auto x = tile.load(args.x + top, args.inner);
      auto gradient = [&](int i) { return x[i] * (grad[i % T::kLanes] * scale); };
      tile.store(args.grad_x + top, T::map(gradient), args.inner);
    });
  });
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const bool packed = all_suit_packs(args->x, args->grad_x) &&
                      (args->inner > 1 ? all_suit_packs(args->grad, args->inner)
                                       : all_suit_packs(args->length, args->x_stride));
  return Tiles<4 * kPackLanes>::choose(packed, [&](auto tile) {
    using T = decltype(tile);
    if (args->inner > 1) {
      const auto grid = ColumnGrid::split<T>(args->outer, args->length, args->inner);
      return launch(squares_backward_columns<T>, grid.geometry(), *context, *args, grid);
    }
    const RowGrid grid = RowGrid::in_pieces<T>(args->outer, args->length);
    return launch(squares_backward_rows<T>, grid.geometry(), *context, *args, grid);
  });
}

}  // namespace fused
