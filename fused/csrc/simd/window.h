// Reading a short stretch of a table by permuting registers. Where indices lie close together that
// is about twice as fast as a gather. Only AVX-512 has wide enough permutes.
#pragma once

#include "words.h"

#if defined(__AVX512F__) && !defined(FUSED_SCALAR)
#define FUSED_HAS_WINDOWS

namespace fused {

FUSED_INLINE __mmask16 mask_of(AllLanes) { return 0xffff; }
FUSED_INLINE __mmask16 mask_of(FirstLanes lanes) { return (1u << lanes.count) - 1; }

template <class Lanes>
FUSED_INLINE bool all_below(Words x, uint32_t limit, Lanes lanes) {
  return !_mm512_mask_cmpge_epu32_mask(mask_of(lanes), (__m512i)x, _mm512_set1_epi32(limit));
}

// window[index % size], for a power of two from 64 on and a window aligned to a vector.
template <int size>
FUSED_INLINE Vec read_window(const float* window, Words index) {
  const __m512i bits = (__m512i)index;
  const __mmask16 upper = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(size / 2));
  if constexpr (size == 64) {
    // A lane that the first permute leaves alone still holds its index for the second.
    const auto part = [&](int i) { return _mm512_load_ps(window + 16 * i); };
    const Vec half = _mm512_mask2_permutex2var_ps(part(2), bits, upper, part(3));
    return _mm512_mask2_permutex2var_ps(part(0), (__m512i)half, _knot_mask16(upper), part(1));
  } else {
    return _mm512_mask_blend_ps(upper, read_window<size / 2>(window, index),
                                read_window<size / 2>(window + size / 2, index));
  }
}

}  // namespace fused

#endif
