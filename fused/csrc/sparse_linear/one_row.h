// One row of x against a row of the weight: a vector of entries fetches its inputs at a time.
#pragma once

#include "../simd/transpose.h"
#include "../simd/window.h"
#include "entries.h"

namespace fused::sparse {

// A row of x as float32, followed by this many zeros so that any window on it can be read.
constexpr int64_t kWidestWindow = 256;
inline int64_t padded_inputs(const Args& args) { return round_up(args.inputs, 16) + kWidestWindow; }

// The inputs of a vector of entries, whose columns usually lie within `window` of the first.
template <int window, class Index, class Lanes>
FUSED_INLINE Vec inputs_of(Entries<Index>& entries, int64_t entry, Lanes lanes, const float* x) {
#ifdef FUSED_HAS_SLOW_GATHER
  if constexpr (std::is_same_v<Lanes, AllLanes>) {
    if (const Index* sound = entries.sound_columns(entry)) return load_each(x, sound);
  }
#endif
  const Words columns = entries.raw_columns(entry, lanes);
#ifdef FUSED_HAS_WINDOWS
  if constexpr (window > 0) {
    const uint32_t start = entries.column(entry) & -kLanes;
    if (__builtin_expect(all_below(columns - start, window, lanes), true)) {
      return read_window<window>(x + start, columns - start);
    }
  }
#endif
  return gather(x, 0, entries.within(columns));
}

template <int window, class Index>
FUSED_INLINE Vec products_of(Entries<Index>& entries, int64_t output, const float* x) {
  const int64_t begin = entries.first_of(output);
  Vec sum = {};
  for_each_vector(entries.first_of(output + 1) - begin, [&](int64_t i, auto lanes) {
    entries.fetch_ahead_of(begin + i);
    const Vec inputs = padded(inputs_of<window>(entries, begin + i, lanes, x), lanes, 0.f);
    sum = multiply_add(inputs, entries.values(begin + i, lanes), sum);
  });
  return sum;
}

// Calls body with the narrowest window that nearly every vector of entries will fit, or with 0.
template <class Body>
FUSED_INLINE void with_window(const Args& args, Body body) {
#ifdef FUSED_HAS_WINDOWS
  // A vector spans 15 gaps, give or take 4, and its window starts up to 15 columns before it.
  const double gap = double(args.inputs) * args.outputs / args.entries;
  const double span = 15 + 15 * gap + 4 * (gap - 1);
  if (span <= 64) return body(std::integral_constant<int, 64>{});
  if (span <= 128) return body(std::integral_constant<int, 128>{});
  if (span <= kWidestWindow) return body(std::integral_constant<int, kWidestWindow>{});
#endif
  body(std::integral_constant<int, 0>{});
}

}  // namespace fused::sparse
