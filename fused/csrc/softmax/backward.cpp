// The gradient of softmax from its result p: p * (grad - sum(grad * p)).
#include "../cpu/columns.h"
#include "args.h"

namespace fused {
namespace {

constexpr int64_t kParallelThreshold = 32768;

FUSED_HOT double dot(const Element* p, const Element* grad, int64_t n) {
  return sum_of(n,
                [&](int64_t i, auto lanes) { return load(p + i, lanes) * load(grad + i, lanes); });
}

FUSED_HOT void write_run(const Element* p, const Element* grad, Element* out, int64_t n,
                         float expected, bool uncached) {
  write_row<kCanAlternate<Element>>(out, n, uncached, [&](int64_t i, auto lanes) {
    if (lanes.fetches) prefetch(p, n + i), prefetch(grad, n + i);
    return load(p + i, lanes) * (load(grad + i, lanes) - expected);
  });
}

FUSED_HOT void backward_strip(const Args& args, int64_t offset, int64_t columns) {
  const Element *p = args.x + offset, *grad = args.grad + offset;
  Element* out = args.out + offset;
  const int64_t length = args.length, inner = args.inner;
  float expected[kStrip];
  sum_strip(length, columns, expected, [&](int64_t row, int64_t i, auto lanes) {
    return load(p + row * inner + i, lanes) * load(grad + row * inner + i, lanes);
  });
  for (int64_t start = 0; start < length * inner; start += inner) {
    for_each_vector(columns, [&](int64_t i, auto lanes) {
      const Vec centered = load(grad + start + i, lanes) - load(expected + i, lanes);
      store(out + start + i, load(p + start + i, lanes) * centered, lanes);
    });
  }
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const Workers workers(*context, kParallelThreshold);
  if (args->inner > 1) {
    for_each_strip(
        workers, args->outer, args->length, args->inner,
        [&](int64_t offset, int64_t, int64_t columns) { backward_strip(*args, offset, columns); });
    return nullptr;
  }
  const bool uncached = context->bypass_cache;
  auto backward_rows = [&](int64_t begin, int64_t end, const Workers& within) {
    for (int64_t row = begin; row < end; ++row) {
      const Element* p = args->x + row * args->x_stride;
      const Element* grad = args->grad + row * args->grad_stride;
      const float expected = within.sum(args->length, [&](int64_t from, int64_t to) {
        return dot(p + from, grad + from, to - from);
      });
      within.for_ranges(args->length, 1, [&](int64_t from, int64_t to) {
        write_run(p + from, grad + from, args->out + row * args->length + from, to - from, expected,
                  uncached);
        if (uncached && (to - from < args->length || row + 1 == end)) finish_uncached_stores();
      });
    }
  };
  workers.for_rows(args->outer, args->length, true, backward_rows);
  return nullptr;
}

}  // namespace fused
