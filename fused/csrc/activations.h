// The activations, for any backend. It first defines Vec and the functions of simd/math.h.
#pragma once

namespace fused {

FUSED_INLINE Vec logistic(Vec x) { return divide(splat(1.f), 1.f + exp_of_minus(x)); }

// y * (1 - y) without the cancellation. The limit keeps an infinite exponential from making a NaN.
FUSED_INLINE Vec logistic_slope(Vec x) {
  return smaller(splat(1e38f), exp_of_minus(x)) * logistic(x) * logistic(x);
}

// GELU's (1 + tanh(u)) / 2 is logistic(2u), and this is 2u.
FUSED_INLINE Vec gelu_cubic(Vec x) {
  constexpr float kLinear = 1.59576912f;
  return x * multiply_add(x * x, splat(kLinear * 0.044715f), splat(kLinear));
}

// In the order of UNARY in ops/elementwise.py. The kernels that take one read kScale as none.
enum UnaryKind { kScale, kRelu, kTanh, kSigmoid, kSilu, kGelu, kGeluTanh };

template <UnaryKind unary>
FUSED_INLINE Vec activate(Vec x) {
  if constexpr (unary == kRelu) return larger(Vec{}, x);
  if constexpr (unary == kTanh) return hyperbolic_tangent(x);
  if constexpr (unary == kSigmoid) return logistic(x);
  if constexpr (unary == kSilu) return x * logistic(x);
  if constexpr (unary == kGelu) return x * normal_cdf(x);
  if constexpr (unary == kGeluTanh) return x * logistic(gelu_cubic(x));
  return x;
}

}  // namespace fused
