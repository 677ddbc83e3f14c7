// Bias, residual and norm with one read of each input and one write of the result. The row waits
// in registers while it is measured.
#include "moments.cuh"

namespace fused {

template <class T>
struct Summed {
  typename T::Values x;
};

template <bool adds, class T>
FUSED_INLINE Summed<T> read_sum(const Args& args, int64_t row, T tile) {
  auto x = tile.load(args.x + row * args.x_stride);
  if constexpr (adds) {
    const auto residual = tile.load(args.residual + row * args.residual_stride);
    if (args.input_bias) {
      const auto bias = tile.load(args.input_bias);
      x = T::map([&](int i) { return x[i] + bias[i]; });
    }
    if (args.relu) x = T::map([&](int i) { return x[i] < 0.f ? 0.f : x[i]; });
    x = T::template rounded_to<Element>(T::map([&](int i) { return x[i] + residual[i]; }));
  }
  return {x};
}

// Asking for one block stops ptxas from spilling to fit a second.
template <class T, bool adds>
__global__ void __launch_bounds__(kMaxTeam, 1)
    norm_forward(Args args, RowGrid grid, float per_element) {
  for_each_row<T>(grid, [&](int64_t row, Walk<T> walk) {
    auto held = hold(walk, [&](T tile) { return read_sum<adds>(args, row, tile); });
    const Moments moments = moments_of(args, per_element, held);
    held.each([&](T tile, const Summed<T>& sum) {
      if (adds) tile.store(shifted(args.sum, row * args.width), sum.x);
      tile.each_pack([&](auto pack, int first) {
        const auto weight = pack.load(args.weight, 1, 1.f), bias = pack.load(args.bias);
        auto y = [&](int i) {
          return fmaf(moments.normalise(sum.x[first + i]), weight[i], bias[i]);
        };
        pack.store(args.out + row * args.width, pack.map(y));
      });
    });
  });
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const bool packed =
      all_suit_packs(args->x, args->residual, args->input_bias, args->weight, args->bias, args->out,
                     args->sum, args->width, args->x_stride, args->residual_stride);
  return Tiles<16>::choose(packed, [&](auto tile) {
    using T = decltype(tile);
    const RowGrid grid = RowGrid::whole<T>(args->rows, args->width);
    return launch(args->residual ? norm_forward<T, true> : norm_forward<T, false>, grid.geometry(),
                  *context, *args, grid, float(1.0 / args->width));
  });
}

}  // namespace fused
