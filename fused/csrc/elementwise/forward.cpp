// A binary op and an activation in one pass, with no tensor between them.

// On x86, GCC interleaves the chains of write_row only when asked.
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include "tiles.h"

namespace fused {
namespace {

// Below this, operands are likely in the second-level cache, and fetching ahead only costs.
constexpr uint64_t kCachedBytes = 2 << 20;

template <class F>
FUSED_HOT void forward_tile(const Args& args, Tile tile, bool uncached) {
  const float scale = args.scale;
  const bool is_large = args.outer * args.middle * args.inner * sizeof(Element) >= kCachedBytes;
  const bool x_streams = is_large && (args.x_middle != 0 || args.middle == 1);
  const bool y_streams = is_large && F::kReadsY && (args.y_middle != 0 || args.middle == 1);
  Element* const result = args.out;
  for_each_row<F>(args, tile, [&](int64_t offset, OperandRow x, OperandRow y) {
    Element* const out = result + offset;
    auto fetch = [&](int64_t i) {
      if (x_streams) x.fetch_ahead_of(i);
      if (y_streams) y.fetch_ahead_of(i);
    };
    write_row(out, tile.width, uncached, fetch, [&](int64_t i, auto lanes) {
      return F::evaluate(x.at(i, lanes), y.at(i, lanes), Vec{}, scale).value;
    });
  });
}

struct Variant {
  void (*run)(const Args&, Tile, bool);
  int64_t parallel_threshold;
};

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const Variant variant = visit_formula(*args, [](auto formula) {
    return Variant{forward_tile<decltype(formula)>, formula.kCheap ? 65536 : 16384};
  });
  const bool uncached = context->bypass_cache;
  const Workers workers(*context, variant.parallel_threshold);
  for_result_ranges(workers, *args, [&](int64_t begin, int64_t end) {
    for_each_tile(*args, begin, end, [&](Tile tile) { variant.run(*args, tile, uncached); });
    if (uncached) finish_uncached_stores();
  });
  return nullptr;
}

}  // namespace fused
