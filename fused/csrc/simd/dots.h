// Sums of products of narrow numbers, of which several share each lane's word.
#pragma once

#include "vec.h"

namespace fused {

#if defined(FUSED_SCALAR) || !(defined(__AVX2__) || defined(__aarch64__))

constexpr int kWeightOffset = 128;
FUSED_INLINE Word add_byte_products(Word sums, Word weights, Word x) {
  for (int bit = 0; bit < 32; bit += 8) {
    sums = uint32_t(sums) + uint32_t(uint8_t(weights >> bit) * int8_t(x >> bit));
  }
  return sums;
}

#elif defined(__aarch64__)

constexpr int kWeightOffset = 0;
#ifdef __ARM_FEATURE_DOTPROD
FUSED_INLINE Word add_byte_products(Word sums, Word weights, Word x) {
  return (Word)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)x, 0);
}
#endif
#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
FUSED_INLINE Vec add_half_products(Vec sums, Word weights, Word x) {
  return vbfdotq_laneq_f32(sums, (bfloat16x8_t)weights, (bfloat16x8_t)x, 0);
}
#endif

#else

// These instructions multiply an unsigned byte by a signed one.
constexpr int kWeightOffset = 128;

#if defined(__AVX512VNNI__)
FUSED_INLINE Word add_byte_products(Word sums, Word weights, Word x) {
  return (Word)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
}
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
FUSED_INLINE Word add_byte_products(Word sums, Word weights, Word x) {
  return (Word)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)x);
}
#else
// Each pair of products is first added in 16 bits, which saturate. They cannot if each pair of x
// adds up to at most this, either way. Widening the bytes would be a quarter slower.
#define FUSED_LARGEST_PAIR 128

FUSED_INLINE Word add_byte_products(Word sums, Word weights, Word x) {
#ifdef __AVX512F__
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)x);
  return (Word)_mm512_add_epi32((__m512i)sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#else
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
  return (Word)_mm256_add_epi32((__m256i)sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#endif
}

// A bit for each lane that is not zero.
FUSED_INLINE uint32_t lanes_in_use(Word x) {
#ifdef __AVX512F__
  return _mm512_test_epi32_mask((__m512i)x, (__m512i)x);
#else
  return _mm256_movemask_ps((__m256)(x == 0)) ^ 0xff;
#endif
}
#endif

#ifdef __AVX512BF16__
FUSED_INLINE Vec add_half_products(Vec sums, Word weights, Word x) {
  return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)x);
}
#endif

#endif

FUSED_INLINE Word load_words(const void* from) {
  Word words;
  __builtin_memcpy(&words, from, sizeof words);
  return words;
}
FUSED_INLINE void store_words(void* to, Word words) { __builtin_memcpy(to, &words, sizeof words); }

// One word, as the x that every lane is multiplied by. NEON's instructions take it from a lane.
FUSED_INLINE Word load_multiplier(const void* from) {
#if defined(__aarch64__) && !defined(FUSED_SCALAR)
  Word x;
  asm("ldr %s0, %1" : "=w"(x) : "m"(*static_cast<const int32_t*>(from)));
  return x;
#else
  int32_t word;
  __builtin_memcpy(&word, from, sizeof word);
  return Word{} + word;
#endif
}

}  // namespace fused
