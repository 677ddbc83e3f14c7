// The gradient of a sum of squares, 2 * factor * grad * x, in one pass.
#include "../cpu/columns.h"
#include "args.h"

namespace fused {
namespace {

constexpr int64_t kParallelThreshold = 65536;

FUSED_HOT void scale_run(const Element* x, Element* out, int64_t n, float scale, bool uncached) {
  write_row<kCanAlternate<Element>>(
      out, n, uncached, [&](int64_t i, auto lanes) { return load(x + i, lanes) * scale; });
}

FUSED_HOT void scale_strip(const Args& shared, int64_t offset, int64_t grad_offset,
                           int64_t columns) {
  const Args args = shared;
  const float scale = 2 * args.factor;
  for (int64_t row = 0; row < args.length; ++row, offset += args.inner) {
    for_each_vector(columns, [&](int64_t i, auto lanes) {
      const Vec grad = load(args.grad + grad_offset + i, lanes) * scale;
      store(args.grad_x + offset + i, load(args.x + offset + i, lanes) * grad, lanes);
    });
  }
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const Workers workers(*context, kParallelThreshold);
  if (args->inner > 1) {
    for_each_strip(workers, args->outer, args->length, args->inner,
                   [&](int64_t offset, int64_t grad_offset, int64_t columns) {
                     scale_strip(*args, offset, grad_offset, columns);
                   });
    return nullptr;
  }
  const bool uncached = context->bypass_cache;
  auto scale_rows = [&](int64_t begin, int64_t end, const Workers& within) {
    for (int64_t row = begin; row < end; ++row) {
      const float scale = 2 * args->factor * load_one(args->grad + row);
      within.for_ranges(args->length, 1, [&](int64_t from, int64_t to) {
        scale_run(args->x + row * args->x_stride + from, args->grad_x + row * args->length + from,
                  to - from, scale, uncached);
        if (uncached && (to - from < args->length || row + 1 == end)) finish_uncached_stores();
      });
    }
  };
  workers.for_rows(args->outer, args->length, true, scale_rows);
  return nullptr;
}

}  // namespace fused
