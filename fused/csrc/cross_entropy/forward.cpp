// Softmax and its loss in one read of the logits, with no tensor of log-probabilities.
#include "targets.h"

namespace fused {
namespace {

FUSED_INLINE double row_loss(const Args& args, int64_t row, Normaliser normaliser) {
  const Element* x = args.x + row * args.x_stride;
  const Shares shares(args, row);
  const float max = normaliser.max, log_sum = __builtin_logf(float(normaliser.sum));
  double loss = 0;
  if (shares.label >= 0) loss = shares.label_share * ((max - load_one(x + shares.label)) + log_sum);
  if (shares.has_dense_part()) {
    loss += sum_of(args.classes, [&](int64_t i, auto lanes) {
      return shares.dense(i, lanes) * ((max - load(x + i, lanes)) + log_sum);
    });
  }
  return loss;
}

FUSED_HOT double sum_losses(const Args& shared, int64_t begin, int64_t end, const Workers& within) {
  const Args args = shared;
  const int64_t group = row_group(args.classes);
  const bool wide = args.classes > kStagedWidth;
  double total = 0;
  for (int64_t first = begin; first < end; first += group) {
    const int64_t count = min(group, end - first);
    Normaliser normalisers[kMaxRowGroup];
    for (int64_t k = 0; k < count && !wide; ++k) {
      normalisers[k].max = max_of(args.x + (first + k) * args.x_stride, args.classes);
    }
    for (int64_t k = 0; k < count; ++k) {
      if (is_ignored(args, first + k)) continue;
      const Element* x = args.x + (first + k) * args.x_stride;
      if (wide) {
        normalisers[k] = normaliser_of_wide_row(within, x, args.classes);
      } else {
        normalisers[k].sum =
            sum_exponentials(x, args.classes, normalisers[k].max, group * args.x_stride);
      }
    }
    for (int64_t k = 0; k < count; ++k) {
      const double loss =
          is_ignored(args, first + k) ? 0 : row_loss(args, first + k, normalisers[k]);
      if (args.reduction == kEachRow) store_one(args.out + first + k, float(loss));
      total += loss;
    }
  }
  return total;
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  double divisor;
  if (!find_divisor(*args, divisor)) return kBadLabel;
  const Workers workers(*context, kParallelThreshold);
  // A lone row is split among the threads; otherwise each thread takes whole rows.
  const Workers within = args->rows == 1 ? workers : workers.alone();
  const double total = workers.reduce(
      args->rows, args->classes, divide_up(Workers::kRowChunk, args->classes),
      [&](int64_t begin, int64_t end) { return sum_losses(*args, begin, end, within); },
      [](double a, double b) { return a + b; });
  if (args->reduction != kEachRow) store_one(args->out, float(total / divisor));
  return nullptr;
}

}  // namespace fused
