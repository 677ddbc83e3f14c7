// Sums and sums of squares in one read, with no tensor of squares.
#include "../cpu/columns.h"
#include "args.h"

namespace fused {
namespace {

constexpr int64_t kParallelThreshold = 131072;

template <bool squares, class Lanes>
FUSED_INLINE Vec term(const Element* x, Lanes lanes) {
  const Vec value = load(x, lanes);
  return squares ? value * value : value;
}

template <bool squares>
FUSED_INLINE double sum_run(const Element* x, int64_t n) {
  const auto in_order = [&](int64_t from) {
    return sum_of(n - from,
                  [&](int64_t i, auto lanes) { return term<squares>(x + from + i, lanes); });
  };
  if (n < Workers::kRowChunk) return in_order(0);
  // A long run is read as four streams, which come from memory faster than one.
  const int64_t quarter = n / (4 * kLanes) * kLanes;
  const double most = sum_of(quarter, [&](int64_t i, auto lanes) {
    const auto at = [&](int part) { return term<squares>(x + part * quarter + i, lanes); };
    return (at(0) + at(1)) + (at(2) + at(3));
  });
  return most + in_order(4 * quarter);
}

template <bool squares>
FUSED_HOT void sum_down(const Args& args, const Element* x, Element* out, int64_t columns) {
  const int64_t inner = args.inner;
  const float factor = args.factor;
  float sums[kStrip];
  sum_strip(args.length, columns, sums, [&](int64_t row, int64_t i, auto lanes) {
    return term<squares>(x + row * inner + i, lanes);
  });
  for_each_vector(columns, [&](int64_t i, auto lanes) {
    store(out + i, load(sums + i, lanes) * factor, lanes);
  });
}

template <bool squares>
void run(const Args& args, const Workers& workers) {
  if (args.inner > 1) {
    return for_each_strip(workers, args.outer, args.length, args.inner,
                          [&](int64_t offset, int64_t out_offset, int64_t columns) {
                            sum_down<squares>(args, args.x + offset, args.out + out_offset,
                                              columns);
                          });
  }
  auto sum_rows = [&](int64_t begin, int64_t end, const Workers& within) {
    for (int64_t row = begin; row < end; ++row) {
      const Element* x = args.x + row * args.x_stride;
      const double total = within.sum(args.length, [&](int64_t from, int64_t to) {
        return sum_run<squares>(x + from, to - from);
      });
      store_one(args.out + row, float(total * args.factor));
    }
  };
  workers.for_rows(args.outer, args.length, true, sum_rows);
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  (args->squares ? run<true> : run<false>)(*args, Workers(*context, kParallelThreshold));
  return nullptr;
}

}  // namespace fused
