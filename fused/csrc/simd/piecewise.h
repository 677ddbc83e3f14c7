// A function of |x| as 32 short polynomials, whose coefficients stay in registers.
// With AVX-512's two-register permute, this halves the work of an exponential and a division.
#pragma once

#include "vec.h"

namespace fused {

// Series for building tables while compiling: only a constant table is kept in registers.
constexpr double series_exp(double x) {
  if (x < 0) return 1 / series_exp(-x);
  double sum = 1, term = 1;
  for (int n = 1; term > 1e-18 * sum; ++n) sum += term *= x / n;
  return sum;
}

constexpr double series_sin(double x) {
  double sum = x, term = x;
  for (int n = 2; n < 24; n += 2) sum += term *= -x * x / (n * (n + 1));
  return sum;
}

constexpr double series_tanh(double x) { return 1 - 2 / (series_exp(2 * x) + 1); }

constexpr double series_normal_tail(double x) {
  double sum = x, term = x;
  for (int n = 3; term * term > 1e-36 * sum * sum; n += 2) sum += term *= x * x / n;
  return 0.5 - 0.3989422804014327 * series_exp(-x * x / 2) * sum;
}

template <int kDegree>
class Piecewise {
 public:
  // Interpolates f, which is constant (`limit`) from `end` on, at each piece's Chebyshev nodes.
  // Piece k is centred on k * step; so piece 0 is centred on 0, and an odd f stays odd there.
  constexpr Piecewise(double (*f)(double), double end, float limit)
      : per_step_(float((kPieces - 1.5) / end)), last_centre_((kPieces - 1) / per_step_) {
    for (int piece = 0; piece < kPieces - 1; ++piece) {
      double nodes[kTerms] = {}, newton[kTerms] = {}, monomial[kTerms] = {};
      for (int i = 0; i < kTerms; ++i) {
        nodes[i] = 0.5 * series_sin(3.141592653589793 * (i - kDegree / 2.0) / kTerms);
        newton[i] = f((piece + nodes[i]) / per_step_);
      }
      for (int order = 1; order < kTerms; ++order) {
        for (int i = kDegree; i >= order; --i) {
          newton[i] = (newton[i] - newton[i - 1]) / (nodes[i] - nodes[i - order]);
        }
      }
      for (int i = kDegree; i >= 0; --i) {
        for (int power = kDegree; power >= 0; --power) {
          monomial[power] = (power ? monomial[power - 1] : newton[i]) - nodes[i] * monomial[power];
        }
      }
      for (int power = 0; power < kTerms; ++power) table_[power][piece] = float(monomial[power]);
    }
    table_[0][0] = float(f(0.0));
    table_[0][kPieces - 1] = limit;
  }

  FUSED_INLINE Vec of_magnitude(Vec x) const {
    const Vec clamped = smaller(splat(last_centre_), magnitude(x));
    // The piece's number lands in the lowest bits.
    const Vec piece = multiply_add(clamped, splat(per_step_), splat(kWholeNumbersOnly));
    const Vec offset = multiply_add(clamped, splat(per_step_), kWholeNumbersOnly - piece);
    Vec result = look_up(table_[kDegree], piece);
#pragma GCC unroll 8
    for (int power = kDegree - 1; power >= 0; --power) {
      result = multiply_add(result, offset, look_up(table_[power], piece));
    }
    return result;
  }

 private:
  static constexpr int kPieces = 32, kTerms = kDegree + 1;
  alignas(64) float table_[kTerms][kPieces] = {};
  float per_step_, last_centre_;
};

}  // namespace fused
