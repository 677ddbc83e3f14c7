// Moving values between the lanes of several vectors, in registers.
#pragma once

#include "vec.h"

namespace fused {

// a0 b0 a1 b1 ..., from the lower halves of a and b and from their upper halves.
struct Interleaved {
  Vec low, high;
};

FUSED_INLINE Interleaved interleave(Vec a, Vec b) {
#if defined(FUSED_SCALAR)
  return {a, b};
#elif defined(__AVX512F__)
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  return {_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)};
#elif defined(__AVX2__)
  const Vec low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
  return {_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31)};
#elif defined(__aarch64__)
  return {vzip1q_f32(a, b), vzip2q_f32(a, b)};
#else
  return {a, b};
#endif
}

// Each round is a perfect shuffle, and log2(kLanes) of them swap row and column.
FUSED_INLINE void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      const Interleaved pair = interleave(rows[i], rows[i + kLanes / 2]);
      next[2 * i] = pair.low;
      next[2 * i + 1] = pair.high;
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// Lane i of the result is the sum of the lanes of vectors[i]. With fewer vectors than lanes, each
// sum is left in parts that lie `count` lanes apart.
template <int count>
FUSED_INLINE Vec sum_each(const Vec (&vectors)[count]) {
  Vec sums[count];
#pragma GCC unroll 16
  for (int i = 0; i < count; ++i) sums[i] = vectors[i];
#pragma GCC unroll 4
  for (int half = count / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      const Interleaved pair = interleave(sums[i], sums[i + half]);
      sums[i] = pair.low + pair.high;
    }
  }
  return sums[0];
}

}  // namespace fused
