// What activations.h asks of a backend. A thread's vector is one float.
#pragma once

#include <cmath>

#include "pack.cuh"

namespace fused {

using Vec = float;

FUSED_INLINE Vec splat(float x) { return x; }
FUSED_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return fmaf(a, b, c); }
// As on the CPU, a NaN in b comes through.
FUSED_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
FUSED_INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }

// Two instructions. It errs by 2 ulp plus about |x| ulp, and what would be subnormal is 0.
FUSED_INLINE Vec exp_nonpositive(Vec x) {
  float power = x * 1.44269504f;
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
#else
  return power < -126.f ? 0.f : exp2f(power);
#endif
}

FUSED_INLINE Vec exp_of_minus(Vec x) { return exp_nonpositive(-x); }
// Within 2 ulp for a divisor below 2^126, and 0 for a larger one.
FUSED_INLINE Vec divide(Vec a, Vec b) { return __fdividef(a, b); }
FUSED_INLINE Vec hyperbolic_tangent(Vec x) { return tanhf(x); }
FUSED_INLINE Vec normal_cdf(Vec x) { return fmaf(0.5f, erff(x * 0.70710678f), 0.5f); }

}  // namespace fused
