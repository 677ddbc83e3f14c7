// All of a norm's gradients with one read of each input. A team takes many rows and keeps the
// parameters' running gradients in registers, so they need no second pass over the matrices.
#include "../cuda/partials.cuh"
#include "moments.cuh"

namespace fused {

using GradientTiles = Tiles<16, 4>;

// The column sums in the order in which they lie in a row of parts.
enum Sum { kOfWeight, kOfBias, kOfInputBias };

inline int sums_needed(const Args& args) {
  return args.grad_input_bias ? 3 : args.grad_bias ? 2 : args.grad_weight ? 1 : 0;
}

template <class T>
struct Operands {
  typename T::Values x, grad;
};

// Leaves `sums` rows of parts for each team.
template <class T>
__global__ void __launch_bounds__(kMaxTeam)
    norm_backward(Args args, RowGrid grid, float per_element, int sums, float* parts) {
  typename T::Values running[kOfInputBias] = {};
  float* const own_parts = shifted(parts, team_index() * sums * args.width);
  for_each_row<T>(grid, [&](int64_t row, Walk<T> walk) {
    auto held = hold(walk, [&](T tile) {
      return Operands<T>{tile.load(args.x + row * args.x_stride),
                         tile.load(args.grad + row * args.grad_stride)};
    });
    const Moments moments = moments_of(args, per_element, held);

    // The parts of the gradient that the norm removes: its mean, and what lies along the row.
    Floats<2> totals = {};
    held.each([&](T tile, const Operands<T>& in) {
      tile.each_pack([&](auto pack, int first) {
        const auto weight = pack.load(args.weight, 1, 1.f);
        pack.each([&](int i) {
          const float grad = in.grad[first + i] * weight[i];
          totals[0] += grad;
          totals[1] += grad * moments.normalise(in.x[first + i]);
        });
      });
    });
    totals = across_team(totals, Plus{});
    const float mean = args.centered ? totals[0] * per_element : 0.f;
    const float along = totals[1] * per_element;

    // A thread with several tiles keeps its running sums in the workspace between rows.
    const bool kept = walk.is_one_tile();
    const bool first_row = row == team_index(), last_row = row + team_count() >= args.rows;
    held.each([&](T tile, const Operands<T>& in) {
      auto add = [&](int sum, auto term) {
        if (sum >= sums) return;
        float* own = own_parts + sum * args.width;
        if (!kept) running[sum] = tile.load(first_row ? nullptr : own);
        repeat<T::kSize>([&](int i) { running[sum][i] += term(i); });
        if (!kept || last_row) tile.store(own, running[sum]);
      };
      add(kOfWeight, [&](int i) { return in.grad[i] * moments.normalise(in.x[i]); });
      add(kOfBias, [&](int i) { return in.grad[i]; });
      auto grad_x = tile.load(shifted(args.grad_sum, row * args.grad_sum_stride));
      tile.each_pack([&](auto pack, int first) {
        const auto weight = pack.load(args.weight, 1, 1.f);
        pack.each([&](int i) {
          const float unit = moments.normalise(in.x[first + i]);
          const float left = in.grad[first + i] * weight[i] - mean - unit * along;
          grad_x[first + i] += left * moments.rstd();
        });
      });
      tile.store(shifted(args.grad_x, row * args.width), grad_x);
      // A third sum would spill registers, so it always lives in the workspace.
      if (sums <= kOfInputBias) return;
      float* own = own_parts + kOfInputBias * args.width;
      tile.each_pack([&](auto pack, int first) {
        const auto before = pack.load(first_row ? nullptr : own);
        pack.store(own, pack.map([&](int i) { return before[i] + grad_x[first + i]; }));
      });
    });
  });
}

struct StoreGradients {
  Parameter *weight, *bias;
  Element* input_bias;
  int64_t width;

  FUSED_INLINE void operator()(Column column, Floats<1> total) const {
    const int64_t sum = column.inner / width, i = column.inner - sum * width;
    if (sum == kOfWeight && weight) store_pack(weight + i, total);
    if (sum == kOfBias && bias) store_pack(bias + i, total);
    if (sum == kOfInputBias) store_pack(input_bias + i, total);
  }
};

// Each team adds a row of parts, so there are only as many as can run at once.
inline int64_t summing_teams(const RowGrid& grid) {
  const int64_t resident = kMultiprocessors * (kMaxTeam / grid.team);
  return at_most(grid.rows, round_up(resident, grid.teams_per_block()));
}

template <class T>
Partials<> partials_of(const Args& args) {
  const RowGrid grid = RowGrid::whole<T>(args.rows, args.width);
  return {1, summing_teams(grid), sums_needed(args) * args.width};
}

template <class T>
const char* run(const Args& args, const Context& context) {
  const RowGrid grid = RowGrid::whole<T>(args.rows, args.width);
  const int sums = sums_needed(args);
  const char* error =
      launch(norm_backward<T>, grid.geometry(sums ? summing_teams(grid) : args.rows), context, args,
             grid, float(1.0 / args.width), sums, static_cast<float*>(context.workspace));
  if (error || !sums) return error;
  return partials_of<T>(args).finish(
      context, StoreGradients{args.grad_weight, args.grad_bias, args.grad_input_bias, args.width});
}

FUSED_EXPORT int64_t fused_workspace(const Args* args) {
  if (!sums_needed(*args)) return 0;
  return GradientTiles::largest(
      [&](auto tile) { return partials_of<decltype(tile)>(*args).bytes(); });
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const bool packed =
      all_suit_packs(args->x, args->weight, args->grad, args->grad_sum, args->grad_x, args->width,
                     args->x_stride, args->grad_stride, args->grad_sum_stride);
  return GradientTiles::choose(packed,
                               [&](auto tile) { return run<decltype(tile)>(*args, *context); });
}

}  // namespace fused
