#pragma once

#include <arm_neon.h>

#include "../abi.h"

namespace fused {

using Vec = float32x4_t;
constexpr int64_t kLanes = 4;

FUSED_INLINE Vec splat(float x) { return vdupq_n_f32(x); }
FUSED_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
FUSED_INLINE Vec larger(Vec a, Vec b) { return vmaxq_f32(a, b); }
FUSED_INLINE Vec smaller(Vec a, Vec b) { return vminq_f32(a, b); }
FUSED_INLINE Vec times_power_of_two(Vec x, Vec n) {
  return x * vreinterpretq_f32_s32(vshlq_n_s32(vcvtq_s32_f32(n + 127.f), 23));
}
FUSED_INLINE float sum_lanes(Vec x) { return vaddvq_f32(x); }
FUSED_INLINE float max_lanes(Vec x) { return vmaxvq_f32(x); }

FUSED_INLINE Vec widen(uint16x4_t x, Float16) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
FUSED_INLINE Vec widen(uint16x4_t x, BFloat16) { return vreinterpretq_f32_u32(vshll_n_u16(x, 16)); }
FUSED_INLINE uint16x4_t narrow(Vec x, Float16) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
FUSED_INLINE uint16x4_t narrow(Vec x, BFloat16) {
  const uint32x4_t bits = vreinterpretq_u32_f32(x);
  const uint32x4_t nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
  return vshrn_n_u32(vbslq_u32(vceqq_f32(x, x), nearest_even, vdupq_n_u32(0x7fc00000)), 16);
}

FUSED_INLINE Vec load_all(const float* from) { return vld1q_f32(from); }
FUSED_INLINE void store_all(float* to, Vec x) { vst1q_f32(to, x); }

template <class Half>
FUSED_INLINE Vec load_all(const Half* from) {
  return widen(vld1_u16(&from->bits), Half{});
}
template <class Half>
FUSED_INLINE void store_all(Half* to, Vec x) {
  vst1_u16(&to->bits, narrow(x, Half{}));
}

// Arm cores notice a long run of stores and bypass the cache by themselves.
template <class T>
FUSED_INLINE void store_uncached(T* to, Vec x) {
  store_all(to, x);
}
FUSED_INLINE void finish_uncached_stores() {}

}  // namespace fused

#include "buffered_tail.h"
