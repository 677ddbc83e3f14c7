// The vector type at width one, for any other processor.
#pragma once

#include "../abi.h"

namespace fused {

using Vec = float;
constexpr int64_t kLanes = 1;

FUSED_INLINE uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
FUSED_INLINE float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

FUSED_INLINE Vec splat(float x) { return x; }
// The product is exact in double, so this rounds like a fused multiply-add.
FUSED_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return float(double(a) * b + c); }
FUSED_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
FUSED_INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
FUSED_INLINE Vec times_power_of_two(Vec x, Vec n) {
  return x * from_bits(n >= -127.f && n <= 127.f ? uint32_t(n + 127.f) << 23 : 0);
}
FUSED_INLINE float sum_lanes(Vec x) { return x; }
FUSED_INLINE float max_lanes(Vec x) { return x; }

FUSED_INLINE Vec widen(uint16_t x, BFloat16) { return from_bits(uint32_t(x) << 16); }
FUSED_INLINE Vec widen(uint16_t x, Float16) {
  const uint32_t sign = uint32_t(x & 0x8000) << 16, rest = uint32_t(x & 0x7fff) << 13;
  const bool finite = (x & 0x7c00) != 0x7c00;
  // 2^112 is the difference between the two exponent biases.
  return from_bits(sign | (finite ? bits_of(from_bits(rest) * 0x1p112f) : rest | 0x7f800000));
}
FUSED_INLINE uint16_t narrow(Vec x, BFloat16) {
  return x == x ? (bits_of(x) + 0x7fff + ((bits_of(x) >> 16) & 1)) >> 16 : 0x7fc0;
}
FUSED_INLINE uint16_t narrow(Vec x, Float16) {
  const uint32_t sign = (bits_of(x) >> 16) & 0x8000, rest = bits_of(x) & 0x7fffffff;
  if (x != x) return 0x7e00;
  if (from_bits(rest) >= 65520.f) return sign | 0x7c00;
  // Beside 0.5, a float's last place is a subnormal half's.
  if (from_bits(rest) < 0x1p-14f) return sign | (bits_of(from_bits(rest) + 0.5f) - bits_of(0.5f));
  return sign | (rest - (112u << 23) + 0xfff + ((rest >> 13) & 1)) >> 13;
}

FUSED_INLINE Vec load_all(const float* from) { return *from; }
FUSED_INLINE void store_all(float* to, Vec x) { *to = x; }

template <class Half>
FUSED_INLINE Vec load_all(const Half* from) {
  return widen(from->bits, Half{});
}
template <class Half>
FUSED_INLINE void store_all(Half* to, Vec x) {
  to->bits = narrow(x, Half{});
}

template <class T>
FUSED_INLINE void store_uncached(T* to, Vec x) {
  store_all(to, x);
}
FUSED_INLINE void finish_uncached_stores() {}

}  // namespace fused

#include "buffered_tail.h"
