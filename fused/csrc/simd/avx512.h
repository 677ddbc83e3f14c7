#pragma once

#include <immintrin.h>

#include "../abi.h"

namespace fused {

using Vec = float __attribute__((vector_size(64)));
constexpr int64_t kLanes = 16;

FUSED_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
FUSED_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
FUSED_INLINE Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
FUSED_INLINE Vec smaller(Vec a, Vec b) { return _mm512_min_ps(a, b); }
FUSED_INLINE Vec times_power_of_two(Vec x, Vec n) { return _mm512_scalef_ps(x, n); }
// table[the lowest five bits of each lane of `index`]
#define FUSED_HAS_LOOK_UP
FUSED_INLINE Vec look_up(const float (&table)[32], Vec index) {
  return _mm512_permutex2var_ps(_mm512_load_ps(table), (__m512i)index, _mm512_load_ps(table + 16));
}
FUSED_INLINE float sum_lanes(Vec x) { return _mm512_reduce_add_ps(x); }
FUSED_INLINE float max_lanes(Vec x) { return _mm512_reduce_max_ps(x); }

FUSED_INLINE Vec widen(__m256i x, Float16) { return _mm512_cvtph_ps(x); }
FUSED_INLINE Vec widen(__m256i x, BFloat16) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(x), 16));
}
FUSED_INLINE __m256i narrow(Vec x, Float16) {
  return _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
FUSED_INLINE __m256i narrow(Vec x, BFloat16) {
#ifdef __AVX512BF16__
  return (__m256i)_mm512_cvtneps_pbh(x);
#else
  using Bits = uint32_t __attribute__((vector_size(64)));
  const Bits bits = (Bits)x;
  const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return _mm512_cvtepi32_epi16((__m512i)(x == x ? nearest_even : Bits{} + 0x7fc0));
#endif
}

FUSED_INLINE Vec load_all(const float* from) { return _mm512_loadu_ps(from); }
FUSED_INLINE void store_all(float* to, Vec x) { _mm512_storeu_ps(to, x); }
FUSED_INLINE void store_uncached(float* to, Vec x) { _mm512_stream_ps(to, x); }
FUSED_INLINE Vec load_first(const float* from, int count) {
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
}
FUSED_INLINE void store_first(float* to, Vec x, int count) {
  _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
}

template <class Half>
FUSED_INLINE Vec load_all(const Half* from) {
  return widen(_mm256_loadu_si256((const __m256i*)from), Half{});
}
template <class Half>
FUSED_INLINE void store_all(Half* to, Vec x) {
  _mm256_storeu_si256((__m256i*)to, narrow(x, Half{}));
}
template <class Half>
FUSED_INLINE void store_uncached(Half* to, Vec x) {
  _mm256_stream_si256((__m256i*)to, narrow(x, Half{}));
}
template <class Half>
FUSED_INLINE Vec load_first(const Half* from, int count) {
  return widen(_mm256_maskz_loadu_epi16((1u << count) - 1, from), Half{});
}
template <class Half>
FUSED_INLINE void store_first(Half* to, Vec x, int count) {
  _mm256_mask_storeu_epi16(to, (1u << count) - 1, narrow(x, Half{}));
}

FUSED_INLINE void finish_uncached_stores() { _mm_sfence(); }

}  // namespace fused
