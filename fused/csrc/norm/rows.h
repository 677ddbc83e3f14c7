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
  FUSED_INLINE Vec operator()(int64_t i, Lanes lanes) const {
    Vec value = load(x + i, lanes);
    if constexpr (prologue == kPlain) return value;
    if constexpr (prologue == kBiasAndResidual) {
      if (input_bias) value += load(input_bias + i, lanes);
      if (relu) value = larger(Vec{}, value);
    }
    return rounded_to<Element>(value + load(residual + i, lanes));
  }
};

template <bool centered, Prologue prologue>
FUSED_HOT void forward_rows(const Args& shared, int64_t begin, int64_t end, bool uncached) {
  const Args args = shared;
  const int64_t width = args.width, group = row_group(width);
  const double per_element = 1.0 / width;
  constexpr bool may_keep = kKeepsSums && prologue != kPlain;
  const bool keeps = may_keep && width <= kKeptWidth;
  const int64_t pitch = round_up(width, kLanes);
  alignas(kCacheLine) float kept[may_keep ? kKeptWidth : 1];
  for (int64_t first = begin; first < end; first += group) {
    const int64_t count = min(group, end - first);
    Moments moments[kMaxRowGroup];
    for (int64_t k = 0; k < count; ++k) {
      const SumRow<prologue> row(args, first + k);
      float* const room = kept + (keeps ? k * pitch : 0);
      moments[k] = moments_of<centered>(width, per_element, args.eps, [=](int64_t i, auto lanes) {
        const Vec sum = row(i, lanes);
        if (may_keep && keeps) store_all(room + i, sum);
        return sum;
      });
    }
    for (int64_t k = 0; k < count; ++k) {
      const SumRow<prologue> row(args, first + k);
      const Moments moment = moments[k];
      const int64_t offset = (first + k) * width;
      for_each_output(args.out + offset, width, uncached, [&](int64_t i, auto lanes) {
        prefetch(row.x, group * args.x_stride + i);
        if (prologue != kPlain) prefetch(row.residual, group * args.residual_stride + i);
        const Vec sum = keeps ? load(kept + k * pitch + i, lanes) : row(i, lanes);
        Vec y = moment.normalise<centered>(sum);
        // Spelled out, so that a partial vector is rounded as a whole one is.
        const Vec weight = args.weight ? load(args.weight + i, lanes) : splat(1.f);
        y = centered && args.bias ? multiply_add(y, weight, load(args.bias + i, lanes))
                                  : y * weight;
        if (prologue != kPlain && args.sum) emit_second(args.sum + offset + i, sum, lanes);
        emit(args.out + offset + i, y, lanes);
      });
    }
  }
  if (uncached) finish_uncached_stores();
}

inline auto rows_of(const Args& args) {
  if (!args.residual)
    return args.centered ? forward_rows<true, kPlain> : forward_rows<false, kPlain>;
  if (!args.centered) return forward_rows<false, kResidual>;
  if (args.input_bias || args.relu) return forward_rows<true, kBiasAndResidual>;
  return forward_rows<true, kResidual>;
}

}  // namespace fused
