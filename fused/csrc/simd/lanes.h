// What generated kernels need of an instruction set, beyond vec.h.
#pragma once

#include "vec.h"

namespace fused {

// A comparison's result.
using Mask = decltype(Vec{} < Vec{});

#if defined(FUSED_SCALAR) || !(defined(__AVX2__) || defined(__aarch64__))
FUSED_INLINE bool any_lane(Mask mask) { return mask; }
FUSED_INLINE Vec square_root(Vec x) { return __builtin_sqrtf(x); }
FUSED_INLINE Vec round_down(Vec x) { return __builtin_floorf(x); }
FUSED_INLINE Vec round_to_even(Vec x) { return __builtin_rintf(x); }
FUSED_INLINE Vec load_bytes(const uint8_t* from) { return *from; }
#elif defined(__AVX512F__)
FUSED_INLINE bool any_lane(Mask mask) { return _mm512_movepi32_mask((__m512i)mask); }
FUSED_INLINE Vec square_root(Vec x) { return _mm512_sqrt_ps(x); }
FUSED_INLINE Vec round_down(Vec x) { return _mm512_roundscale_ps(x, _MM_FROUND_FLOOR); }
FUSED_INLINE Vec round_to_even(Vec x) { return _mm512_roundscale_ps(x, _MM_FROUND_NINT); }
FUSED_INLINE Vec load_bytes(const uint8_t* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)from)));
}
#elif defined(__AVX2__)
FUSED_INLINE bool any_lane(Mask mask) { return _mm256_movemask_ps((__m256)mask); }
FUSED_INLINE Vec square_root(Vec x) { return _mm256_sqrt_ps(x); }
FUSED_INLINE Vec round_down(Vec x) { return _mm256_floor_ps(x); }
FUSED_INLINE Vec round_to_even(Vec x) { return _mm256_round_ps(x, _MM_FROUND_NINT); }
FUSED_INLINE Vec load_bytes(const uint8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}
#else
FUSED_INLINE bool any_lane(Mask mask) { return vmaxvq_u32((uint32x4_t)mask); }
FUSED_INLINE Vec square_root(Vec x) { return vsqrtq_f32(x); }
FUSED_INLINE Vec round_down(Vec x) { return vrndmq_f32(x); }
FUSED_INLINE Vec round_to_even(Vec x) { return vrndnq_f32(x); }
FUSED_INLINE Vec load_bytes(const uint8_t* from) {
  uint32_t word;
  __builtin_memcpy(&word, from, sizeof word);
  return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word)))));
}
#endif

template <class Integers>
FUSED_INLINE Vec to_floats(Integers x) {
  if constexpr (kLanes == 1) {
    return Vec(x);
  } else {
    return __builtin_convertvector(x, Vec);
  }
}

template <class Floats>
FUSED_INLINE float lane_of(Floats x, int lane) {
  if constexpr (kLanes == 1) {
    return x;
  } else {
    return x[lane];
  }
}

// The vector of value(lane). Where that picks other vectors' lanes, it compiles to permutations.
template <class Value, int... lanes>
FUSED_INLINE Vec of_lanes(Value value) {
  if constexpr (sizeof...(lanes) == kLanes) {
    return Vec{value(lanes)...};
  } else {
    return of_lanes<Value, lanes..., int(sizeof...(lanes))>(value);
  }
}

// A scalar function, such as libm's, on each lane. It is slow, so it is kept out of line.
template <class Function, class... Vecs>
__attribute__((noinline)) Vec each_lane(Function function, Vecs... operands) {
  float results[kLanes];
#pragma GCC unroll 1
  for (int lane = 0; lane < kLanes; ++lane) results[lane] = function(lane_of(operands, lane)...);
  return load_all(results);
}

#define FUSED_LIBM(name, ...) \
  each_lane([](auto... values) { return __builtin_##name(values...); }, __VA_ARGS__)

}  // namespace fused
