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
// Broadcasting from memory is free, which leaves one shuffle. A byte of 0x80 selects a zero.
FUSED_INLINE Vec widen(__m128i x, BFloat16) {
  const __m256i places = _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                           0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080);
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(x), places));
}
FUSED_INLINE __m128i narrow(Vec x, Float16) {
  return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
// The upper half of each lane is the nearest bfloat16, or the even one at a tie.
FUSED_INLINE __m256i rounded_upper_halves(Vec x) {
  using Bits = uint32_t __attribute__((vector_size(32)));
  const Bits bits = (Bits)x;
  return (__m256i)((bits + 0x7fff + ((bits >> 16) & 1)) | (Bits)(x != x));
}
FUSED_INLINE __m128i narrow(Vec x, BFloat16) {
  const __m256i places =
      _mm256_setr_epi32(0x07060302, 0x0f0e0b0a, -1, -1, -1, -1, 0x07060302, 0x0f0e0b0a);
  const __m256i apart = _mm256_shuffle_epi8(rounded_upper_halves(x), places);
  return _mm256_castsi256_si128(apart) | _mm256_extracti128_si256(apart, 1);
}
FUSED_INLINE Vec rounded_as(Vec x, BFloat16) {
  return _mm256_castsi256_ps(rounded_upper_halves(x) & _mm256_set1_epi32(~0xffff));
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

// Fewer than 16, in pieces, since a masked store takes some processors dozens of cycles.
FUSED_INLINE void store_bytes(void* start, __m128i x, int count) {
  char* to = static_cast<char*>(start);
  if (count & 8) _mm_storeu_si64(to, x), x = _mm_srli_si128(x, 8), to += 8;
  if (count & 4) _mm_storeu_si32(to, x), x = _mm_srli_si128(x, 4), to += 4;
  if (count & 2) _mm_storeu_si16(to, x);
}
FUSED_INLINE void store_first(float* to, Vec x, int count) {
  if (count >= kLanes) return store_all(to, x);
  __m128 rest = _mm256_castps256_ps128(x);
  if (count >= 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(x, 1), to += 4;
  if (count > 0) store_bytes(to, _mm_castps_si128(rest), count % 4 * sizeof(float));
}

template <class Half>
FUSED_INLINE Vec load_all(const Half* from) {
  return widen(_mm_loadu_si128((const __m128i*)from), Half{});
}
template <class Half>
FUSED_INLINE void store_all(Half* to, Vec x) {
  _mm_storeu_si128((__m128i*)to, narrow(x, Half{}));
}
// A masked load takes whole pairs, so the last element is added to them.
template <class Half>
FUSED_INLINE Vec load_first(const Half* from, int count) {
  if (count >= kLanes) return load_all(from);
  if (count <= 0) return Vec{};
  const __m128i pairs = _mm256_castsi256_si128(first_lanes(count / 2));
  const __m128i is_last =
      _mm_cmpeq_epi16(_mm_set1_epi16(count), _mm_setr_epi16(1, 2, 3, 4, 5, 6, 7, 8));
  const __m128i last = _mm_broadcastw_epi16(_mm_loadu_si16(from + count - 1));
  return widen(_mm_maskload_epi32((const int*)from, pairs) | (last & is_last), Half{});
}
template <class Half>
FUSED_INLINE void store_first(Half* to, Vec x, int count) {
  if (count >= kLanes) return store_all(to, x);
  if (count > 0) store_bytes(to, narrow(x, Half{}), count * sizeof(Half));
}
template <class Half>
FUSED_INLINE void store_uncached(Half* to, Vec x) {
  _mm_stream_si128((__m128i*)to, narrow(x, Half{}));
}

// Stores the nearest bfloat16s to two vectors of floats, given as their upper and lower halves, for
// the price of rounding one. Saturating both ways keeps a quiet NaN from carrying over.
FUSED_INLINE void emit_rounded(BFloat16* to, __m256i upper, __m256i lower, bool uncached) {
  const __m256i is_even = _mm256_andnot_si256(upper, _mm256_set1_epi16(1));
  const __m256i carry = _mm256_srli_epi16(_mm256_subs_epu16(lower, is_even), 15);
  const __m256i rounded = _mm256_max_epu16(_mm256_adds_epi16(upper, carry), upper);
  uncached ? _mm256_stream_si256((__m256i*)to, rounded)
           : _mm256_storeu_si256((__m256i*)to, rounded);
}
FUSED_INLINE void emit_two(BFloat16* to, Vec first, Vec second, bool uncached) {
  const __m256i places = _mm256_setr_epi32(0x07060302, 0x0f0e0b0a, 0x05040100, 0x0d0c0908,
                                           0x07060302, 0x0f0e0b0a, 0x05040100, 0x0d0c0908);
  const Vec starts = _mm256_insertf128_ps(first, _mm256_castps256_ps128(second), 1);
  const __m256i a = _mm256_shuffle_epi8((__m256i)starts, places);
  const __m256i b =
      _mm256_shuffle_epi8((__m256i)_mm256_permute2f128_ps(first, second, 0x31), places);
  emit_rounded(to, _mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b), uncached);
}

#define FUSED_HAS_ALTERNATE_LANES
FUSED_INLINE Vec load_alternate(const BFloat16* from, bool odd) {
  const __m256i pairs = _mm256_loadu_si256((const __m256i*)from);
  return (Vec)(odd ? pairs & _mm256_set1_epi32(~0xffff) : _mm256_slli_epi32(pairs, 16));
}
FUSED_INLINE void emit_alternate(BFloat16* to, Vec even, Vec odd, bool uncached) {
  const __m256i a = (__m256i)even, b = (__m256i)odd;
  emit_rounded(to, _mm256_blend_epi16(_mm256_srli_epi32(a, 16), b, 0xaa),
               _mm256_blend_epi16(a, _mm256_slli_epi32(b, 16), 0xaa), uncached);
}

FUSED_INLINE void finish_uncached_stores() { _mm_sfence(); }

}  // namespace fused
