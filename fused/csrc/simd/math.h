// Transcendental functions on Vec. The coefficients are minimax fits (Lawson's algorithm) over the
// stated ranges. tests/ops/test_accuracy.py holds the error bounds that result.
#pragma once

#include "vec.h"
#ifdef FUSED_HAS_LOOK_UP
#include "piecewise.h"
#endif

namespace fused {

template <class... Rest>
FUSED_INLINE Vec polynomial(Vec x, float lowest, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(lowest);
  } else {
    return multiply_add(polynomial(x, rest...), x, splat(lowest));
  }
}

constexpr float kLog2E = 1.44269504f;

// A power of two whose exponent is split into a whole number n and a fraction in [-0.5, 0.5].
template <int shift>
struct Power {
  static constexpr float kBias = kWholeNumbersOnly + 127 + shift;
  Vec biased, fraction;

  static FUSED_INLINE Power of(Vec exponent) {
    const Vec biased = exponent + kBias;
    return {biased, exponent + (kBias - biased)};
  }
  // The product is never rounded.
  static FUSED_INLINE Power of(Vec x, float factor) {
    const Vec biased = multiply_add(x, splat(factor), splat(kBias));
    return {biased, multiply_add(x, splat(factor), kBias - biased)};
  }

  // 2^(n + shift), which must lie between 2^-127 and 2^128. Those two come out as 0 and infinity.
  FUSED_INLINE Vec scale() const { return from_word(word_of(biased) << 23); }

  // The fit errs by 0.8 ulp.
  FUSED_INLINE Vec value() const {
    constexpr float k = shift < 0 ? 1 << -shift : 1.f / (1 << shift);
    return scale() * polynomial(fraction, k, k * 0.693146978f, k * 0.24022242f, k * 0.0555073376f,
                                k * 0.00967151798f, k * 0.00132647423f);
  }
};

// In these, what would be subnormal is 0, since some processors take a hundred times longer over a
// subnormal. The exponent must be from -126 to 0.
FUSED_INLINE Vec two_to(Vec exponent) { return Power<-1>::of(exponent).value(); }
FUSED_INLINE Vec exp_nonpositive(Vec x) {
  return Power<-1>::of(larger(splat(-87.3f), x), kLog2E).value();
}

// e^-x. It is infinite from 2^126 on, so that its reciprocal is never subnormal.
FUSED_INLINE Vec exp_of_minus(Vec x) {
  return Power<2>::of(smaller(splat(89.4f), larger(splat(-87.3f), x)), -kLog2E).value();
}

FUSED_INLINE Vec divide(Vec a, Vec b) { return a / b; }

#ifdef FUSED_HAS_LOOK_UP

constexpr Piecewise<5> kTanhPieces(series_tanh, 8.7, 1.f);
constexpr Piecewise<4> kNormalTailPieces(series_normal_tail, 6.5, 0.f);

FUSED_INLINE Vec hyperbolic_tangent(Vec x) { return with_sign_of(kTanhPieces.of_magnitude(x), x); }
FUSED_INLINE Vec normal_tail(Vec x) { return kNormalTailPieces.of_magnitude(x); }

#else

// -m / (m + 2) with m = e^(-2|x|) - 1, which keeps its precision near 0 and cannot overflow.
FUSED_INLINE Vec hyperbolic_tangent(Vec x) {
  const auto power = Power<0>::of(smaller(splat(10.f), magnitude(x)), -2 * kLog2E);
  const Vec mantissa_less_one =
      power.fraction * polynomial(power.fraction, 0.693147188f, 0.240226498f, 0.0555035742f,
                                  0.00961823749f, 0.00133907407f, 0.000154035214f);
  const Vec m = multiply_add(mantissa_less_one, power.scale(), power.scale() - 1.f);
  return with_sign_of(m / (m + 2.f), x);
}

// The normal distribution's mass beyond |x|, within 1.5e-7. Its logarithm is nearly a parabola,
// so it takes one polynomial (fitted on [0, 13]) and no division. The fit is weighted by GELU's
// error, 4.5e-8 at most: unlike rounding, that has one sign for many inputs, and a layer sums them.
FUSED_INLINE Vec normal_tail(Vec x) {
  constexpr float kVanishesAt = 11.86f;  // where the polynomial is -126
  return two_to(polynomial(smaller(splat(kVanishesAt), magnitude(x)), -1.f, -1.15110934f,
                           -0.459161431f, -0.0526655801f, 0.00734042889f, -0.000368986541f,
                           -8.33540835e-05f, 1.65651636e-05f, -8.4913097e-07f));
}

#endif

FUSED_INLINE Vec normal_cdf(Vec x) {
  const Vec tail = normal_tail(x);
  return word_of(x) < 0 ? tail : 1.f - tail;
}

}  // namespace fused
