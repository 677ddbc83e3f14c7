// A row's mean and reciprocal standard deviation.
#pragma once

#include "../cpu/loops.h"

namespace fused {

struct Moments {
  // The mean is shift + rest. Kept apart, they centre a row far from zero without rounding.
  float shift, rest, rstd;

  template <bool centered>
  FUSED_INLINE Vec normalise(Vec x) const {
    if constexpr (centered) return ((x - shift) - rest) * rstd;
    return x * rstd;
  }
};

struct Spread {
  double mean, variance;
};

template <bool centered, class Row>
FUSED_INLINE Spread spread_of(int64_t width, double per_element, Row row) {
  const auto sums = sum_several<2>(width, [&](int64_t i, auto lanes) {
    const Vec x = row(i, lanes);
    return Several<Vec, 2>{{x, x * x}};
  });
  const double mean = centered ? sums.at[0] * per_element : 0;
  return {mean, sums.at[1] * per_element - mean * mean};
}

// E[x^2] - E[x]^2 cancels only when the mean is large beside the spread.
FUSED_INLINE bool is_accurate(Spread spread) {
  return 2 * spread.mean * spread.mean <= spread.variance && spread.variance < kInfinity;
}

// For rows that two passes cannot measure: centres them again, and scales them down if their
// squares overflow.
template <bool centered, class Row>
__attribute__((noinline, cold)) Moments careful_moments(int64_t width, double eps, Spread spread,
                                                        Row row) {
  const float scale = spread.variance < kInfinity ? 1.f : 0x1p-70f;
  float shift = scale == 1.f ? float(spread.mean) : 0.f;
  for (int attempt = 0;; ++attempt) {
    spread = spread_of<centered>(
        width, 1.0 / width, [&](int64_t i, auto lanes) { return (row(i, lanes) - shift) * scale; });
    if (is_accurate(spread) || attempt == 2) break;
    shift += float(spread.mean / scale);
  }
  const double variance = (spread.variance < 0 ? 0 : spread.variance) / scale / scale;
  return {shift, float(spread.mean / scale), float(1 / __builtin_sqrt(variance + eps))};
}

// row(i, lanes) gives the elements; per_element is 1 / width.
template <bool centered, class Row>
FUSED_INLINE Moments moments_of(int64_t width, double per_element, double eps, Row row) {
  const Spread first = spread_of<centered>(width, per_element, row);
  Spread spread = first;
  float shift = 0;
  if (centered && !is_accurate(first)) {
    shift = first.mean;
    spread = spread_of<centered>(width, per_element,
                                 [&](int64_t i, auto lanes) { return row(i, lanes) - shift; });
  }
  if (!is_accurate(spread)) return careful_moments<centered>(width, eps, first, row);
  return {shift, float(spread.mean), 1.f / __builtin_sqrtf(float(spread.variance + eps))};
}

}  // namespace fused
