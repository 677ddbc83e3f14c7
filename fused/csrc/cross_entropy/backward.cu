// The loss's gradient, scale * (softmax(x) * sum(share) - share), straight from the logits.
#include "targets.cuh"

namespace fused {

// The mean over labels divides by their total weight. It is left in a few parts, and a thread that
// needs it adds them itself.
constexpr int kMostWeightParts = 32;

__global__ void __launch_bounds__(kMaxTeam) weigh_labels(Args args, float* parts) {
  double total = 0;
  const int64_t threads = int64_t(gridDim.x) * blockDim.x;
  for (int64_t row = blockIdx.x * blockDim.x + threadIdx.x; row < args.rows; row += threads) {
    total += Label(args, row).weight;
  }
  const float part = across_team(float(total), Plus{});
  if (leads_team()) parts[blockIdx.x] = part;
}

struct Divisor {
  float known;
  const float* parts;
  int count;

  FUSED_INLINE float total() const {
    float sum = known;
    for (int part = 0; part < count; ++part) sum += parts[part];
    return sum;
  }
};

template <class T>
FUSED_INLINE void row_gradient(const Element* x, Element* grad_x, const Shares& shares, float scale,
                               Walk<T> walk) {
  auto held = hold_logits(walk, x);
  const Normaliser<1> normaliser(held, AcrossTeam{});
  float total_share = 0;
  if (shares.has_dense_part()) {
    walk.each([&](T tile) {
      tile.each_pack([&](auto pack, int) {
        const auto dense = shares.dense(pack);
        pack.each([&](int i) { total_share += dense[i]; });
      });
    });
    total_share = across_team(total_share, Plus{});
  }
  const float per_exponential = (total_share + shares.label_share) / normaliser.sum[0];
  held.each([&](T tile, const typename T::Values& logits) {
    tile.each_pack([&](auto pack, int first) {
      const auto dense = shares.has_dense_part() ? shares.dense(pack) : Floats<T::kLanes>{};
      const uint64_t to_label = shares.label.index - pack.start;
      const int label_lane = to_label < T::kLanes ? int(to_label) : -1;
      auto gradient = [&](int i) {
        const float share = dense[i] + (i == label_lane ? shares.label_share : 0.f);
        return fmaf(normaliser.exponential(logits[first + i]), per_exponential, -share) * scale;
      };
      pack.store(grad_x, pack.map(gradient));
    });
  });
}

template <class T>
__global__ void __launch_bounds__(kMaxTeam)
    cross_entropy_backward(Args args, RowGrid grid, float spread, Divisor divisor) {
  const float per_loss = 1.f / divisor.total();
  for_each_row<T>(grid, [&](int64_t row, Walk<T> walk) {
    const Shares shares(args, row, spread);
    Element* grad_x = args.grad_x + row * args.classes;
    if (shares.label.ignored) return walk.each([&](T tile) { tile.store(grad_x, {}); });
    const float scale = load_one(args.grad + (args.reduction == kEachRow ? row : 0)) * per_loss;
    row_gradient(args.x + row * args.x_stride, grad_x, shares, scale, walk);
  });
}

inline int weight_parts(const Args& args) {
  if (!args.labels || args.reduction != kMean) return 0;
  return at_most(kMostWeightParts, divide_up(args.rows, 8 * kMaxTeam));
}

FUSED_EXPORT int64_t fused_workspace(const Args* args) {
  return weight_parts(*args) * sizeof(float);
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  float* parts = static_cast<float*>(context->workspace);
  Divisor divisor{args->reduction == kMean ? float(args->rows) : 1.f, parts, weight_parts(*args)};
  if (divisor.count) {
    divisor.known = 0;
    const Geometry geometry{divisor.count, kMaxTeam, 1};
    if (auto error = launch(weigh_labels, geometry, *context, *args, parts)) return error;
  }
  return SoftmaxTiles::choose(logits_suit_packs(*args), [&](auto tile) {
    using T = decltype(tile);
    const RowGrid grid = RowGrid::whole<T>(args->rows, args->classes);
    return launch(cross_entropy_backward<T>, grid.geometry(), *context, *args, grid,
                  spread_of(*args), divisor);
  });
}

}  // namespace fused
