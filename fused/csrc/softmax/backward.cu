// The gradient of softmax from its result p: p * (grad - sum(grad * p)).
#include "../cuda/columns.cuh"
#include "../cuda/rows.cuh"
#include "args.h"

namespace fused {

template <class T>
struct Operands {
  typename T::Values p, grad;
};

// For n softmaxes at once. add_up(values) sums them over the threads.
template <int n, class T, class AddUp>
FUSED_INLINE void softmax_gradient(Walk<T> walk, const Element* p, const Element* grad,
                                   Element* out, int64_t stride, AddUp add_up) {
  auto held = hold(
      walk, [&](T tile) { return Operands<T>{tile.load(p, stride), tile.load(grad, stride)}; });
  Floats<n> expected = {};
  held.each([&](T, const Operands<T>& in) {
    repeat<T::kSize>([&](int i) { expected[i % n] += in.p[i] * in.grad[i]; });
  });
  expected = add_up(expected);
  held.each([&](T tile, const Operands<T>& in) {
    auto gradient = [&](int i) { return in.p[i] * (in.grad[i] - expected[i % n]); };
    tile.store(out, T::map(gradient), stride);
  });
}

template <class T>
__global__ void __launch_bounds__(kMaxTeam) softmax_backward_rows(Args args, RowGrid grid) {
  for_each_row<T>(grid, [&](int64_t row, Walk<T> walk) {
    softmax_gradient<1>(walk, args.x + row * args.x_stride, args.grad + row * args.grad_stride,
                        args.out + row * args.length, 1,
                        [](auto values) { return across_team(values, Plus{}); });
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock) softmax_backward_columns(Args args, ColumnGrid grid) {
  for_each_column<T>(grid, [&](Column column, Walk<T> walk) {
    const int64_t top = column.outer * args.length * args.inner + column.inner;
    softmax_gradient<T::kLanes>(walk, args.x + top, args.grad + top, args.out + top, args.inner,
                                [](auto values) { return down_column(values, Plus{}); });
  });
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const bool aligned = all_suit_packs(args->x, args->grad, args->out);
  if (args->inner > 1) {
    return Tiles<16>::choose(aligned && suits_packs(args->inner), [&](auto tile) {
      using T = decltype(tile);
      const auto grid = ColumnGrid::whole<T>(args->outer, args->length, args->inner, 8);
      return launch(softmax_backward_columns<T>, grid.geometry(), *context, *args, grid);
    });
  }
  const bool packed = aligned && all_suit_packs(args->length, args->x_stride, args->grad_stride);
  return Tiles<16>::choose(packed, [&](auto tile) {
    using T = decltype(tile);
    const RowGrid grid = RowGrid::whole<T>(args->outer, args->length);
    return launch(softmax_backward_rows<T>, grid.geometry(), *context, *args, grid);
  });
}

}  // namespace fused
