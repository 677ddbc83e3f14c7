// The activations, their derivatives and the ways to combine them with a second operand.
// Any backend can share this file: it first defines Vec and the functions of simd/math.h.
#pragma once

#include "args.h"

namespace fused {

// An activation's value, and the gradient at its input given `grad` at its output.
// What a caller does not use, the compiler drops.
struct Activated {
  Vec value, grad;
};

// Built from e^-|x|, so that nothing overflows and both tails keep their precision.
FUSED_INLINE Activated sigmoid(Vec x, Vec grad) {
  const Vec small = exp_minus_magnitude(x);
  const Vec upper = divide(splat(1.f), 1.f + small), lower = small * upper;
  return {x < 0.f ? lower : upper, grad * (lower * upper)};
}

template <UnaryKind unary>
FUSED_INLINE Activated activate(Vec x, Vec grad, float scale) {
  if constexpr (unary == kScale) {
    return {x * scale, grad * scale};
  } else if constexpr (unary == kRelu) {
    return {larger(Vec{}, x), x <= 0.f ? Vec{} : grad};
  } else if constexpr (unary == kTanh) {
    // Not 1 - tanh^2, which cancels where tanh is near 1.
    return {hyperbolic_tangent(x), sigmoid(x + x, 4.f * grad).grad};
  } else if constexpr (unary == kSigmoid) {
    return sigmoid(x, grad);
  } else if constexpr (unary == kSilu) {
    const Activated gate = sigmoid(x, x);
    return {x * gate.value, grad * (gate.value + gate.grad)};
  } else if constexpr (unary == kGelu) {
    const Vec cdf = normal_cdf(x);
    const Vec density = 0.39894228f * exp_nonpositive(-0.5f * x * x);
    return {x * cdf, grad * multiply_add(x, density, cdf)};
  } else {
    // (1 + tanh(u)) / 2 is sigmoid(2u), and 2u = x * (kLinear + kCubic * x^2).
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
    const Vec square = x * x;
    const Activated gate = sigmoid(x * multiply_add(square, splat(kCubic), splat(kLinear)), x);
    // Past the clamp gate.grad is 0, and an infinite slope would make that NaN.
    const Vec slope = multiply_add(smaller(splat(1e4f), square), splat(3 * kCubic), splat(kLinear));
    return {x * gate.value, grad * multiply_add(gate.grad, slope, gate.value)};
  }
}

struct Evaluated {
  Vec value, grad_x, grad_y;
};

template <Form form, UnaryKind unary>
struct Formula {
  static constexpr bool kReadsY = form != kUnaryAlone;
  // These two are bound by memory even in the cache.
  static constexpr bool kCheap = unary == kScale || unary == kRelu;

  static FUSED_INLINE Evaluated evaluate(Vec x, Vec y, Vec grad, float scale) {
    if constexpr (form == kUnaryOfSum || form == kUnaryAlone) {
      const Activated f = activate<unary>(kReadsY ? x + y : x, grad, scale);
      return {f.value, f.grad, f.grad};
    } else if constexpr (form == kUnaryOfProduct) {
      const Activated f = activate<unary>(x * y, grad, scale);
      return {f.value, f.grad * y, f.grad * x};
    } else if constexpr (form == kPlusUnary) {
      const Activated f = activate<unary>(y, grad, scale);
      return {x + f.value, grad, f.grad};
    } else {
      const Activated f = activate<unary>(y, grad * x, scale);
      return {x * f.value, grad * f.value, f.grad};
    }
  }
};

template <Form form, class Visit>
auto visit_unary(int64_t unary, Visit visit) {
  if constexpr (form != kUnaryAlone) {
    switch (unary) {
      case kScale: return visit(Formula<form, kScale>{});
      case kRelu: return visit(Formula<form, kRelu>{});
      case kTanh: return visit(Formula<form, kTanh>{});
      case kSigmoid: return visit(Formula<form, kSigmoid>{});
      case kSilu: return visit(Formula<form, kSilu>{});
    }
  }
  return unary == kGelu ? visit(Formula<form, kGelu>{}) : visit(Formula<form, kGeluTanh>{});
}

// Calls visit with the Formula that the arguments name.
template <class Visit>
auto visit_formula(const Args& args, Visit visit) {
  switch (args.form) {
    case kUnaryOfSum: return visit_unary<kUnaryOfSum>(args.unary, visit);
    case kUnaryOfProduct: return visit_unary<kUnaryOfProduct>(args.unary, visit);
    case kPlusUnary: return visit_unary<kPlusUnary>(args.unary, visit);
    case kTimesUnary: return visit_unary<kTimesUnary>(args.unary, visit);
    default: return visit_unary<kUnaryAlone>(args.unary, visit);
  }
}

}  // namespace fused
