// The loss's gradient, scale * (softmax(x) * sum(share) - share), straight from the logits.
#include "targets.h"

namespace fused {
namespace {

struct RowGradient {
  Shares shares;
  bool ignored;
  float scale, total_share;

  FUSED_INLINE RowGradient(const Args& args, int64_t row, double per_loss)
      : shares(args, row),
        ignored(is_ignored(args, row)),
        scale(load_one(args.grad + (args.reduction == kEachRow ? row : 0)) * per_loss),
        total_share(shares.label_share) {
    if (!shares.has_dense_part()) return;
    total_share +=
        sum_of(args.classes, [&](int64_t i, auto lanes) { return shares.dense(i, lanes); });
  }

  template <class Lanes>
  FUSED_INLINE Vec operator()(Vec probability, int64_t i, Lanes lanes) const {
    if (ignored) return Vec{};
    Vec share = shares.has_dense_part() ? shares.dense(i, lanes) : Vec{};
    if (uint64_t(shares.label - i) < uint64_t(kLanes)) {
      share = lane_indices() == float(shares.label - i) ? share + shares.label_share : share;
    }
    return multiply_add(probability, splat(total_share), -share) * scale;
  }
};

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  double divisor;
  if (!find_divisor(*args, divisor)) return kBadLabel;
  const double per_loss = 1 / divisor;
  const SoftmaxRows rows{args->x, args->grad_x, args->x_stride, args->classes,
                         context->bypass_cache != 0};
  softmax_rows(Workers(*context, kParallelThreshold), rows, args->rows,
               [=](int64_t row) { return RowGradient(*args, row, per_loss); });
  return nullptr;
}

}  // namespace fused
