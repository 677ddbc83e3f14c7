// Both gradients give a thread one entry of the weight. Its neighbours have the same output and
// nearby columns, so a warp reads one value of grad and a short stretch of a row of x.
#include "../csr/cuda.cuh"
#include "../cuda/scatter.cuh"
#include "args.h"

namespace fused {

__global__ void __launch_bounds__(kBlock)
    sparse_grad_values(sparse::Args args, CompressedRows weight) {
  for_each_item(args.entries, [&](int64_t entry) {
    const Element* x = args.x + checked_column(weight, entry, args.inputs);
    const Element* grad = args.grad + row_of(weight, entry);
    const auto add = [&](int64_t row, Floats<1>& sum) {
      const float input = load_one(x + row * args.x_stride);
      sum[0] = fmaf(load_one(grad + row * args.grad_stride), input, sum[0]);
    };
    store_one(args.grad_values + entry, sum_in_turn<1>(0, args.rows, 1, add)[0]);
  });
}

struct SharesOfX {
  static constexpr int64_t kRows = 32;  // for each search for an entry's output
  sparse::Args args;
  CompressedRows weight;
  int64_t items;

  template <class Add>
  FUSED_INLINE void each(Add add) const {
    for_each_item(items, [&](int64_t item) {
      const int64_t entry = item % args.entries, first = item / args.entries * kRows;
      const int64_t column = checked_column(weight, entry, args.inputs);
      const Element* grad = args.grad + row_of(weight, entry);
      const float value = load_one(args.values + entry);
      for (int64_t row = first; row < first + kRows && row < args.rows; ++row) {
        add(row * args.inputs + column, value * load_one(grad + row * args.grad_stride));
      }
    });
  }
};

FUSED_EXPORT int64_t fused_workspace(const sparse::Args* args) {
  return args->grad_x ? scatter_workspace_bytes(args->rows * args->inputs) : 0;
}

FUSED_EXPORT const char* fused_run(const sparse::Args* args, const Context* context) {
  const CompressedRows weight = weight_of(*args);
  const char* error = launch(check_offsets<>, thread_for_each(weight.rows), *context, weight);
  if (!error && args->grad_values) {
    error = launch(sparse_grad_values, thread_for_each(args->entries), *context, *args, weight);
  }
  if (error || !args->grad_x) return error;
  const SharesOfX shares{*args, weight, args->entries * divide_up(args->rows, SharesOfX::kRows)};
  return scatter_sums(shares, thread_for_each(shares.items), args->entries, args->grad_x,
                      args->rows * args->inputs, *context);
}

}  // namespace fused
