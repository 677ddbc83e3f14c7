// All of a norm's gradients with one read of each input from memory. Measuring a cached row again
// costs little, so the forward pass stores no mean or rstd.
#include "../cpu/columns.h"
#include "args.h"
#include "moments.h"

namespace fused {
namespace {

constexpr int64_t kParallelThreshold = 16384;

// `sums` holds the running gradients of weight, bias and input_bias, `stride` apart, or is null.
template <bool centered>
FUSED_HOT void backward_rows(const Args& shared, int64_t begin, int64_t end, float* sums,
                             int64_t stride, bool uncached) {
  const Args args = shared;
  const int64_t width = args.width, group = row_group(width);
  const double per_element = 1.0 / width;
  auto weighted = [&](Vec grad, int64_t i, auto lanes) {
    return args.weight ? grad * load(args.weight + i, lanes) : grad;
  };
  for (int64_t first = begin; first < end; first += group) {
    const int64_t count = min(group, end - first);
    Moments moments[kMaxRowGroup];
    for (int64_t k = 0; k < count; ++k) {
      const Element* x = args.x + (first + k) * args.x_stride;
      moments[k] = moments_of<centered>(width, per_element, args.eps,
                                        [x](int64_t i, auto lanes) { return load(x + i, lanes); });
    }
    // The parts of the gradient that the norm removes: its mean, and what lies along the row.
    float mean[kMaxRowGroup], along[kMaxRowGroup];
    for (int64_t k = 0; k < count; ++k) {
      const Element* x = args.x + (first + k) * args.x_stride;
      const Element* grad = args.grad + (first + k) * args.grad_stride;
      const Moments moment = moments[k];
      const auto totals = sum_several<2>(width, [&](int64_t i, auto lanes) {
        prefetch(x, group * args.x_stride + i);
        const Vec g = weighted(load(grad + i, lanes), i, lanes);
        return Several<Vec, 2>{{g, g * moment.normalise<centered>(load(x + i, lanes))}};
      });
      mean[k] = centered ? totals.at[0] * per_element : 0;
      along[k] = totals.at[1] * per_element;
    }
    for (int64_t k = 0; k < count; ++k) {
      const int64_t row = first + k;
      const Element *x = args.x + row * args.x_stride, *grad = args.grad + row * args.grad_stride;
      const Moments moment = moments[k];
      const float row_mean = mean[k], row_along = along[k];
      const auto gradient = [&](int64_t i, auto lanes) {
        if (lanes.fetches) prefetch(grad, group * args.grad_stride + i);
        const Vec unit = moment.normalise<centered>(load(x + i, lanes)), g = load(grad + i, lanes);
        // Spelled out, so that a partial vector is rounded as a whole one is.
        const Vec weight = args.weight ? load(args.weight + i, lanes) : splat(1.f);
        const Vec centred = multiply_add(g, weight, splat(-row_mean));
        const Vec across = multiply_add(unit, splat(-row_along), centred);
        const Vec from_sum = args.grad_sum
                                 ? load(args.grad_sum + row * args.grad_sum_stride + i, lanes)
                                 : splat(-0.f);
        const Vec grad_x = multiply_add(across, splat(moment.rstd), from_sum);
        if (args.grad_weight) store(sums + i, multiply_add(g, unit, load(sums + i, lanes)), lanes);
        if (centered && args.grad_bias) accumulate(sums + stride + i, g, lanes);
        if (centered && args.grad_input_bias) accumulate(sums + 2 * stride + i, grad_x, lanes);
        return grad_x;
      };
      if (args.grad_x) {
        write_row(args.grad_x + row * width, width, uncached, gradient);
      } else {
        for_each_vector(width, gradient);
      }
    }
  }
  if (uncached) finish_uncached_stores();
}

int64_t sums_needed(const Args& args) {
  return args.grad_input_bias ? 3 : args.grad_bias ? 2 : args.grad_weight ? 1 : 0;
}

}  // namespace

FUSED_EXPORT int64_t fused_workspace(const Args* args) {
  return ColumnSums(args->rows, args->width, sums_needed(*args)).workspace_bytes();
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const auto run = args->centered ? backward_rows<true> : backward_rows<false>;
  const Workers workers(*context, kParallelThreshold);
  const bool uncached = context->bypass_cache;
  if (sums_needed(*args) == 0) {
    workers.for_ranges(args->rows, args->width, [&](int64_t begin, int64_t end) {
      run(*args, begin, end, nullptr, 0, uncached);
    });
    return nullptr;
  }
  const ColumnSums columns(args->rows, args->width, sums_needed(*args));
  const int64_t stride = columns.stride();
  const float* sums =
      columns.run(workers, context->workspace, [&](int64_t first, int64_t last, float* running) {
        run(*args, first, last, running, stride, uncached);
      });
  if (args->grad_weight) columns.write(args->grad_weight, sums);
  if (args->grad_bias) columns.write(args->grad_bias, sums + stride);
  if (args->grad_input_bias) columns.write(args->grad_input_bias, sums + 2 * stride);
  return nullptr;
}

}  // namespace fused
