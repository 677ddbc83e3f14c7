// Softmax with one read from memory, one exponential an element and one write.
#include "../cpu/columns.h"
#include "args.h"
#include "rows.h"

namespace fused {
namespace {

constexpr int64_t kParallelThreshold = 16384;

// Over a leading axis each lane has a softmax of its own.
FUSED_HOT void softmax_strip(const Element* x, Element* out, int64_t length, int64_t inner,
                             int64_t columns) {
  float max[kStrip], sums[kStrip];
  for (int64_t i = 0; i < columns; ++i) max[i] = -kInfinity;
  for (int64_t row = 0; row < length; ++row) {
    for_each_vector(columns, [&](int64_t i, auto lanes) {
      store(max + i, larger(load(x + row * inner + i, lanes), load(max + i, lanes)), lanes);
    });
  }
  auto exponential = [&](int64_t row, int64_t i, auto lanes) {
    return exp_nonpositive(load(x + row * inner + i, lanes) - load(max + i, lanes));
  };
  sum_strip(length, columns, sums, exponential);
  for (int64_t i = 0; i < columns; ++i) sums[i] = 1.f / sums[i];
  for (int64_t row = 0; row < length; ++row) {
    for_each_vector(columns, [&](int64_t i, auto lanes) {
      store(out + row * inner + i, exponential(row, i, lanes) * load(sums + i, lanes), lanes);
    });
  }
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const Workers workers(*context, kParallelThreshold);
  if (args->inner > 1) {
    for_each_strip(workers, args->outer, args->length, args->inner,
                   [&](int64_t offset, int64_t, int64_t columns) {
                     softmax_strip(args->x + offset, args->out + offset, args->length, args->inner,
                                   columns);
                   });
    return nullptr;
  }
  const SoftmaxRows rows{args->x, args->out, args->x_stride, args->length,
                         context->bypass_cache != 0};
  softmax_rows(workers, rows, args->outer,
               [](int64_t) { return [](Vec probability, int64_t, auto) { return probability; }; });
  return nullptr;
}

}  // namespace fused
