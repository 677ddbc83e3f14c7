#pragma once

#include <immintrin.h>

#include "../abi.h"

namespace fused {

using Vec = float __attribute__((vector_size(32)));
constexpr int64_t kLanes = 8;

FUSED_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
FUSED_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
FUSED_INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
FUSED_INLINE Vec smaller(Vec a, Vec b) { return _mm256_min_ps(a, b); }
FUSED_INLINE Vec times_power_of_two(Vec x, Vec n) {
  return x * _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvttps_epi32(n + 127.f), 23));
}
FUSED_INLINE float sum_lanes(Vec x) {
  x += _mm256_permute2f128_ps(x, x, 1);
  x += _mm256_permute_ps(x, 0x4e);
  return x[0] + x[1];
}
FUSED_INLINE float max_lanes(Vec x) {
  x = larger(x, _mm256_permute2f128_ps(x, x, 1));
  x = larger(x, _mm256_permute_ps(x, 0x4e));
  return larger(x, _mm256_permute_ps(x, 0xb1))[0];
}

FUSED_INLINE Vec widen(__m128i x, Float16) { return _mm256_cvtph_ps(x); }
FUSED_INLINE Vec widen(__m128i x, BFloat16) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(x), 16));
}
FUSED_INLINE __m128i narrow(Vec x, Float16) {
  return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
FUSED_INLINE __m128i narrow(Vec x, BFloat16) {
  using Bits = uint32_t __attribute__((vector_size(32)));
  const Bits bits = (Bits)x;
  const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const __m256i words = (__m256i)(x == x ? nearest_even : Bits{} + 0x7fc0);
  return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

FUSED_INLINE __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

FUSED_INLINE Vec load_all(const float* from) { return _mm256_loadu_ps(from); }
FUSED_INLINE void store_all(float* to, Vec x) { _mm256_storeu_ps(to, x); }
FUSED_INLINE void store_uncached(float* to, Vec x) { _mm256_stream_ps(to, x); }
FUSED_INLINE Vec load_first(const float* from, int count) {
  return _mm256_maskload_ps(from, first_lanes(count));
}
FUSED_INLINE void store_first(float* to, Vec x, int count) {
  _mm256_maskstore_ps(to, first_lanes(count), x);
}

template <class Half>
FUSED_INLINE Vec load_all(const Half* from) {
  return widen(_mm_loadu_si128((const __m128i*)from), Half{});
}
template <class Half>
FUSED_INLINE void store_all(Half* to, Vec x) {
  _mm_storeu_si128((__m128i*)to, narrow(x, Half{}));
}
template <class Half>
FUSED_INLINE void store_uncached(Half* to, Vec x) {
  _mm_stream_si128((__m128i*)to, narrow(x, Half{}));
}

FUSED_INLINE void finish_uncached_stores() { _mm_sfence(); }

}  // namespace fused

#include "buffered_tail.h"
