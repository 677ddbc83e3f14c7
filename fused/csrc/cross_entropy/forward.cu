// Softmax and its loss in one read of the logits, with no tensor of log-probabilities.
#include "../cuda/partials.cuh"
#include "targets.cuh"

namespace fused {

template <class T>
FUSED_INLINE float row_loss(const Element* x, const Shares& shares, Walk<T> walk) {
  auto held = hold_logits(walk, x);
  const Normaliser<1> normaliser(held, AcrossTeam{});
  const float max = normaliser.max[0], log_sum = logf(normaliser.sum[0]);
  float loss = 0;
  if (shares.has_dense_part()) {
    held.each([&](T tile, const typename T::Values& logits) {
      tile.each_pack([&](auto pack, int first) {
        const auto dense = shares.dense(pack);
        pack.each([&](int i) { loss += dense[i] * ((max - logits[first + i]) + log_sum); });
      });
    });
    loss = across_team(loss, Plus{});
  }
  if (shares.label.index < 0) return loss;
  return loss + shares.label_share * ((max - load_one(x + shares.label.index)) + log_sum);
}

// For a sum or a mean it leaves each row's loss and weight as parts. Long rows wait on memory, so
// registers are capped to fit two blocks on a multiprocessor.
template <class T>
__global__ void __launch_bounds__(kMaxTeam, 2)
    cross_entropy_forward(Args args, RowGrid grid, float spread, float* parts) {
  for_each_row<T>(grid, [&](int64_t row, Walk<T> walk) {
    const Shares shares(args, row, spread);
    const Element* x = args.x + row * args.x_stride;
    const float loss = shares.label.ignored ? 0.f : row_loss(x, shares, walk);
    if (!leads_team()) return;
    if (args.reduction == kEachRow) return store_one(args.out + row, loss);
    store_pack(parts + 2 * row, Floats<2>{loss, shares.label.weight});
  });
}

struct StoreLoss {
  Element* out;
  bool mean;

  FUSED_INLINE void operator()(Column, Floats<2> totals) const {
    store_one(out, mean ? totals[0] / totals[1] : totals[0]);
  }
};

inline Partials<2> partials_of(const Args& args) { return {1, args.rows, 2}; }

FUSED_EXPORT int64_t fused_workspace(const Args* args) {
  return args->reduction == kEachRow ? 0 : partials_of(*args).bytes();
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const char* error = SoftmaxTiles::choose(logits_suit_packs(*args), [&](auto tile) {
    using T = decltype(tile);
    const RowGrid grid = RowGrid::whole<T>(args->rows, args->classes);
    return launch(cross_entropy_forward<T>, grid.geometry(), *context, *args, grid,
                  spread_of(*args), static_cast<float*>(context->workspace));
  });
  if (error || args->reduction == kEachRow) return error;
  return partials_of(*args).finish(*context, StoreLoss{args->out, args->reduction == kMean});
}

}  // namespace fused
