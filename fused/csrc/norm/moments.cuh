// A row's mean and reciprocal standard deviation.
#pragma once

#include <cmath>

#include "../cuda/rows.cuh"
#include "args.h"

namespace fused {

struct Moments {
  // The mean of x * scale is shift + rest. Kept apart, they centre a row far from zero without
  // rounding. The scale is 1 unless the squares overflow.
  float scale, shift, rest, scaled_rstd;

  FUSED_INLINE float shifted(float x) const { return fmaf(x, scale, -shift); }
  FUSED_INLINE float normalise(float x) const { return (shifted(x) - rest) * scaled_rstd; }
  FUSED_INLINE float rstd() const { return scaled_rstd * scale; }
};

// `row` is Held, and its values have a member x. One pass measures most rows. E[x^2] - E[x]^2
// cancels when the mean is large beside the spread, and such a row is centred and measured again.
template <class Row>
FUSED_INLINE Moments moments_of(const Args& args, float per_element, Row& row) {
  constexpr int kAttempts = 4;
  constexpr float kShrink = 0x1p-80f, kShrunkEps = 1e-37f;
  Moments moments{1.f, 0.f, 0.f, 0.f};
  float variance;
#pragma unroll 1
  for (int attempt = 1;; ++attempt) {
    Floats<2> sums = {};
    row.each([&](auto tile, const auto& values) {
      tile.each([&](int i) {
        const float x = moments.shifted(values.x[i]);
        sums[0] += x;
        sums[1] = fmaf(x, x, sums[1]);
      });
    });
    sums = across_team(sums, Plus{});
    moments.rest = args.centered ? sums[0] * per_element : 0.f;
    variance = sums[1] * per_element - moments.rest * moments.rest;
    const bool finite = variance < INFINITY;
    const bool done = finite ? 2 * moments.rest * moments.rest <= variance : moments.scale != 1.f;
    if (done || attempt == kAttempts) break;
    moments.shift = finite ? moments.shift + moments.rest : 0.f;
    if (!finite) moments.scale = kShrink;
  }
  const float eps = moments.scale == 1.f ? float(args.eps) : kShrunkEps;
  moments.scaled_rstd = rsqrtf((variance < 0.f ? 0.f : variance) + eps);
  return moments;
}

}  // namespace fused
