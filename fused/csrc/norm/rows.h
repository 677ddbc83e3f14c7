// Bias, residual and norm with one read of each input from memory and one write of the result.
// The second pass finds its row in the cache, and fetches the next one while it writes.
#pragma once

#include "../cpu/second_output.h"
#include "args.h"
#include "moments.h"

namespace fused {

enum Prologue { kPlain, kResidual, kBiasAndResidual };

// In narrow vectors, widening and rounding a half type's sum again costs more than keeping it.
constexpr bool kKeepsSums = sizeof(Element) < sizeof(float) && kLanes <= 8;
constexpr int64_t kKeptWidth = 8192;

// The values that are normalised.
template <Prologue prologue>
struct SumRow {
  const Element *x, *residual, *input_bias;
  bool relu;

  FUSED_INLINE SumRow(const Args& args, int64_t row)
      : x(args.x + row * args.x_stride),
        residual(args.residual + row * args.residual_stride),
        input_bias(args.input_bias),
        relu(args.relu) {}

  template <class Lanes>
  FUSED_INLINE Vec unrounded(int64_t i, Lanes lanes) const {
    Vec value = load(x + i, lanes);
    if constexpr (prologue == kPlain) return value;
    if constexpr (prologue == kBiasAndResidual) {
      if (input_bias) value += load(input_bias + i, lanes);
      if (relu) value = larger(Vec{}, value);
    }
    return value + load(residual + i, lanes);
  }
  template <class Lanes>
  FUSED_INLINE Vec operator()(int64_t i, Lanes lanes) const {
    return prologue == kPlain ? unrounded(i, lanes) : rounded_to<Element>(unrounded(i, lanes));
  }
};

// With `keeps`, a row's sum is written first: to args.sum, or else to the stack.
template <bool centered, Prologue prologue, bool keeps>
FUSED_HOT void normalise_rows(const Args& shared, int64_t begin, int64_t end, bool uncached) {
  constexpr bool adds = prologue != kPlain && !keeps;
  constexpr bool alternates = !adds && kCanAlternate<Element> && kCanAlternate<Parameter>;
  const Args args = shared;
  const int64_t width = args.width, group = row_group(width);
  const double per_element = 1.0 / width;
  alignas(kCacheLine) Element on_stack[keeps ? kKeptWidth : 1];
  for (int64_t first = begin; first < end; first += group) {
    const int64_t count = min(group, end - first);
    Element* const kept = args.sum ? args.sum + first * width : on_stack;
    const auto sums_of = [&](int64_t k) {
      return [row = SumRow<prologue>(args, first + k), room = kept + (keeps ? k * width : 0)](
                 int64_t i, auto lanes) { return keeps ? load(room + i, lanes) : row(i, lanes); };
    };
    for (int64_t k = 0; keeps && k < count; ++k) {
      const SumRow<prologue> row(args, first + k);
      write_row<kCanAlternate<Element>>(kept + k * width, width, false, [&](int64_t i, auto lanes) {
        if (lanes.fetches) prefetch_far(row.residual, group * args.residual_stride + i);
        return row.unrounded(i, lanes);
      });
    }
    Moments moments[kMaxRowGroup];
    for (int64_t k = 0; k < count; ++k) {
      moments[k] = moments_of<centered>(width, per_element, args.eps, sums_of(k));
    }
    for (int64_t k = 0; k < count; ++k) {
      const SumRow<prologue> row(args, first + k);
      const auto sums = sums_of(k);
      const Moments moment = moments[k];
      const int64_t offset = (first + k) * width;
      write_row<alternates>(args.out + offset, width, uncached, [&](int64_t i, auto lanes) {
        if (lanes.fetches) prefetch(row.x, group * args.x_stride + i);
        if (lanes.fetches && adds) prefetch(row.residual, group * args.residual_stride + i);
        const Vec sum = sums(i, lanes), y = moment.normalise<centered>(sum);
        // Spelled out, so that a partial vector is rounded as a whole one is.
        const Vec weight = args.weight ? load(args.weight + i, lanes) : splat(1.f);
        if constexpr (adds) {
          if (args.sum) emit_second(args.sum + offset + i, sum, lanes);
        }
        return centered && args.bias ? multiply_add(y, weight, load(args.bias + i, lanes))
                                     : y * weight;
      });
    }
  }
  if (uncached) finish_uncached_stores();
}

template <bool centered, Prologue prologue>
void forward_rows(const Args& args, int64_t begin, int64_t end, bool uncached) {
  if constexpr (kKeepsSums && prologue != kPlain) {
    if (args.sum || args.width <= kKeptWidth) {
      return normalise_rows<centered, prologue, true>(args, begin, end, uncached);
    }
  }
  normalise_rows<centered, prologue, false>(args, begin, end, uncached);
}

inline auto rows_of(const Args& args) {
  if (!args.residual)
    return args.centered ? forward_rows<true, kPlain> : forward_rows<false, kPlain>;
  if (!args.centered) return forward_rows<false, kResidual>;
  if (args.input_bias || args.relu) return forward_rows<true, kBiasAndResidual>;
  return forward_rows<true, kResidual>;
}

}  // namespace fused
