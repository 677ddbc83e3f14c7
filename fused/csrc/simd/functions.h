// Elementary functions over the whole of float32, with libm's answers at NaN, infinity and zero.
// The coefficients are minimax fits (Lawson's algorithm). The error bounds are measured against
// float64 by tests/formula/test_accuracy.py.
#pragma once

#include "lanes.h"
#include "math.h"

namespace fused {

constexpr float kSmallestNormal = 0x1p-126f;
constexpr float kLn2 = 0x1.62e43p-1f, kLn2Rest = -0x1.05c61p-29f;

struct Split {
  Vec whole, fraction;
};

// e^x - 1 for |x| up to ln(2) / 2.
FUSED_INLINE Vec expm1_near_zero(Vec x) {
  const Vec series =
      polynomial(x, 0.49999997f, 0.166665435f, 0.0416672006f, 0.00836654007f, 0.00138825178f);
  return multiply_add(x * x, series, x);
}

// e^x as 2^whole * (1 + fraction).
FUSED_INLINE Split split_exponential(Vec x) {
  const Vec whole = multiply_add(x, splat(kLog2E), splat(kWholeNumbersOnly)) - kWholeNumbersOnly;
  const Vec rest = multiply_add(whole, splat(-kLn2Rest), multiply_add(whole, splat(-kLn2), x));
  return {whole, expm1_near_zero(rest)};
}

// Within 1.1 ulp, subnormal results included.
FUSED_INLINE Vec exponential(Vec x) {
  const Split power = split_exponential(smaller(splat(89.f), larger(splat(-104.f), x)));
  // Reaching 0 by underflow is slow on some processors, and masked logits all get there.
  const Vec mantissa = x < -104.f ? Vec{} : power.fraction + 1.f;
  // No single float is 2^128 or 2^-150.
  const Vec first = with_sign_of(splat(32.f), x);
  return times_power_of_two(times_power_of_two(mantissa, power.whole - first), first);
}

// Within 2 ulp.
FUSED_INLINE Vec exponential_less_one(Vec x) {
  const Split power = split_exponential(smaller(splat(89.f), larger(splat(-20.f), x)));
  const Vec half_scale = times_power_of_two(splat(1.f), power.whole - 1.f);
  const Vec half = multiply_add(power.fraction, half_scale, half_scale - 0.5f);
  return power.whole == 0.f ? power.fraction : half + half;
}

// ln(1 + x) for 1 + x between the square roots of a half and of 2.
FUSED_INLINE Vec log1p_near_zero(Vec x) {
  const Vec series =
      polynomial(x, -0.499999881f, 0.333333254f, -0.250015855f, 0.200019851f, -0.166090533f,
                 0.141816258f, -0.132430017f, 0.129055783f, -0.0762310401f);
  return multiply_add(x * x, series, x);
}

// A positive, normal x as 2^whole * (1 + fraction), with the fraction in that range.
FUSED_INLINE Split split_logarithm(Vec x) {
  constexpr int32_t kRootOfHalf = 0x3f3504f3, kMantissa = 0x7fffff;
  const Word above = (word_of(x) & 0x7fffffff) - kRootOfHalf;
  return {to_floats(above >> 23), from_word((above & kMantissa) + kRootOfHalf) - 1.f};
}

// `result` where x has a finite logarithm.
FUSED_INLINE Vec or_special_logarithm(Vec x, Vec result) {
  const Vec special = x == 0.f ? splat(-kInfinity) : splat(__builtin_nanf(""));
  return x == kInfinity ? x : x > 0.f ? result : special;
}

// Within 1.1 ulp.
FUSED_INLINE Vec logarithm(Vec x) {
  const Mask is_tiny = x < kSmallestNormal;
  const Split parts = split_logarithm(is_tiny ? x * 0x1p24f : x);
  const Vec whole = is_tiny ? parts.whole - 24.f : parts.whole;
  return or_special_logarithm(x, multiply_add(whole, splat(kLn2), log1p_near_zero(parts.fraction)));
}

// Within 1.5 ulp.
FUSED_INLINE Vec logarithm_of_one_plus(Vec x) {
  const Vec sum = x + 1.f;
  const Split parts = split_logarithm(sum);
  // The fraction again, from x itself, since the sum has been rounded.
  const Vec scale = times_power_of_two(splat(1.f), -smaller(splat(30.f), parts.whole));
  const Vec fraction = parts.whole < 30.f ? multiply_add(x, scale, scale - 1.f) : parts.fraction;
  const Vec result = multiply_add(parts.whole, splat(kLn2), log1p_near_zero(fraction));
  return or_special_logarithm(sum, result);
}

// Within 2 + |y| ulp. libm takes negative bases, large exponents and results out of range.
FUSED_INLINE Vec power(Vec x, Vec y) {
  const Split base = split_logarithm(x);
  const Vec log2_rest = log1p_near_zero(base.fraction) * kLog2E;
  const Vec whole = round_to_even(y * (base.whole + log2_rest));
  const Mask is_zero = (x == 0.f) & (y > 0.f);
  const Mask is_plain = (x >= kSmallestNormal) & (x < kInfinity) & (magnitude(y) <= 16.f) &
                        (magnitude(whole) < 126.f);
  if (__builtin_expect(any_lane((is_plain | is_zero) == 0), 0)) return FUSED_LIBM(powf, x, y);
  const Vec rest = multiply_add(y, log2_rest, multiply_add(y, base.whole, -whole));
  return is_zero ? Vec{} : times_power_of_two(expm1_near_zero(rest * kLn2) + 1.f, whole);
}

// Beyond this, three terms of pi are too few, and libm answers.
constexpr float kLargestAngle = 65536.f;

// sin(x - turns * pi), negated if the lowest bit of `parity` is set.
FUSED_INLINE Vec sine_after(Vec x, Vec turns, Vec parity) {
  Vec angle = multiply_add(turns, splat(-0x1.921fb6p1f), x);
  angle = multiply_add(turns, splat(0x1.777a5cp-24f), angle);
  angle = multiply_add(turns, splat(0x1.ee59dap-49f), angle);
  angle = from_word(word_of(angle) ^ (word_of(parity) << 31));
  const Vec square = angle * angle;
  const Vec series =
      polynomial(square, -0.166666597f, 0.00833305623f, -0.00019808847f, 2.60402157e-06f);
  return multiply_add(angle * square, series, angle);
}

// Both are within 2.5 ulp.
FUSED_INLINE Vec sine(Vec x) {
  if (__builtin_expect(any_lane(magnitude(x) > kLargestAngle), 0)) return FUSED_LIBM(sinf, x);
  const Vec shifted = multiply_add(x, splat(0.318309886f), splat(kWholeNumbersOnly));
  return sine_after(x, shifted - kWholeNumbersOnly, shifted);
}
FUSED_INLINE Vec cosine(Vec x) {
  if (__builtin_expect(any_lane(magnitude(x) > kLargestAngle), 0)) return FUSED_LIBM(cosf, x);
  const Vec shifted = multiply_add(x, splat(0.318309886f), splat(0.5f)) + kWholeNumbersOnly;
  return sine_after(x, (shifted - kWholeNumbersOnly) - 0.5f, shifted);
}

// Within 1.5 ulp.
FUSED_INLINE Vec error_function(Vec x) {
  const Vec size = smaller(splat(4.f), magnitude(x));
  const Vec series = polynomial(size * size, 0.128379151f, -0.376125246f, 0.112821415f,
                                -0.0267789271f, 0.00501198508f, -0.000609045324f);
  const Vec log2_rest = polynomial(size, -0.00024009397f, -1.62706769f, -0.918961942f,
                                   -0.150204554f, 0.0321941823f, -0.00442260224f, 0.000285974209f);
  const Vec result = size < 0.9f ? multiply_add(size, series, size) : 1.f - two_to(log2_rest);
  return with_sign_of(result, x);
}

}  // namespace fused
