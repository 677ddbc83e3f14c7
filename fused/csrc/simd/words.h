// Words, a register of kLanes unsigned 32-bit integers, and reading a table at such indices.
#pragma once

#include "vec.h"

namespace fused {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "parts of integers are read in place");

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

FUSED_INLINE Words lane_numbers() {
  Words numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

FUSED_INLINE Words at_most(Words x, uint32_t limit) { return x < limit ? x : Words{} + limit; }
FUSED_INLINE Words larger(Words a, Words b) { return a > b ? a : b; }

FUSED_INLINE uint32_t max_lanes(Words x) {
  uint32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
}

FUSED_INLINE void store_all(uint32_t* to, Words x) { __builtin_memcpy(to, &x, sizeof(x)); }

// x with its sign changed in the lanes where `flags` is odd.
FUSED_INLINE Vec negated_where_odd(Vec x, Words flags) {
  return __builtin_bit_cast(Vec, __builtin_bit_cast(Words, x) ^ (flags << 31));
}

FUSED_INLINE int lane_count(AllLanes) { return kLanes; }
FUSED_INLINE int lane_count(FirstLanes lanes) { return lanes.count; }

// Each instruction set gives:
//   load_indices   one that is not in [0, 2^31) reads as 2^31 or more, and an unused lane as 0
//   high_product   the upper half of x * factor
//   gather_bytes   the four bytes at base + scale * index, for indices below 2^31
#if defined(__AVX512F__) && !defined(FUSED_SCALAR)

template <class Lanes>
FUSED_INLINE Words load_indices(const int32_t* from, Lanes lanes) {
  return (Words)_mm512_maskz_loadu_epi32((1u << lane_count(lanes)) - 1, from);
}

template <class Lanes>
FUSED_INLINE Words load_indices(const int64_t* from, Lanes lanes) {
  const uint32_t used = (1u << lane_count(lanes)) - 1;
  const __m512i largest = _mm512_set1_epi64(UINT32_MAX);
  const __m512i low = _mm512_min_epu64(_mm512_maskz_loadu_epi64(used, from), largest);
  const __m512i high = _mm512_min_epu64(_mm512_maskz_loadu_epi64(used >> 8, from + 8), largest);
  return (Words)_mm512_permutex2var_epi32(low, (__m512i)(2 * lane_numbers()), high);
}

FUSED_INLINE Words high_product(Words x, uint32_t factor) {
  const __m512i by = _mm512_set1_epi32(factor);
  const __m512i even = _mm512_mul_epu32((__m512i)x, by);
  const __m512i odd = _mm512_mul_epu32(_mm512_shuffle_epi32((__m512i)x, _MM_PERM_DDBB), by);
  return (Words)_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB);
}

template <int scale>
FUSED_INLINE Words gather_bytes(const void* base, Words index) {
  // A gather merges into its destination. The compiler would drop the zeros if it could see that
  // the mask is full, and each gather would then wait for the one before.
  __mmask16 all = 0xffff;
  asm("" : "+k"(all));
  return (Words)_mm512_mask_i32gather_epi32(__m512i{}, all, (__m512i)index, base, scale);
}

#elif defined(__AVX2__) && !defined(FUSED_SCALAR)

template <class Lanes>
FUSED_INLINE Words load_indices(const int32_t* from, Lanes lanes) {
  return (Words)load(reinterpret_cast<const float*>(from), lanes);
}

template <class Lanes>
FUSED_INLINE Words load_indices(const int64_t* from, Lanes lanes) {
  const auto halves = reinterpret_cast<const int*>(from);
  const int count = 2 * lane_count(lanes);
  const Vec first = (Vec)_mm256_maskload_epi32(halves, first_lanes(count));
  const Vec second = (Vec)_mm256_maskload_epi32(halves + 8, first_lanes(count - 8));
  const Words low = (Words)_mm256_shuffle_ps(first, second, 0x88);
  const Words high = (Words)_mm256_shuffle_ps(first, second, 0xdd);
  return (Words)_mm256_permute4x64_epi64((__m256i)(low | (Words)(high != 0)), 0xd8);
}

FUSED_INLINE Words high_product(Words x, uint32_t factor) {
  const __m256i by = _mm256_set1_epi32(factor);
  const __m256i even = _mm256_mul_epu32((__m256i)x, by);
  const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64((__m256i)x, 32), by);
  return (Words)_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xaa);
}

template <int scale>
FUSED_INLINE Words gather_bytes(const void* base, Words index) {
  __m256i all = _mm256_set1_epi32(-1);
  asm("" : "+x"(all));  // as for AVX-512
  return (Words)_mm256_mask_i32gather_epi32(__m256i{}, static_cast<const int*>(base),
                                            (__m256i)index, all, scale);
}

// Where the indices are in memory, eight loads beat a gather on Zen 3.
#define FUSED_HAS_SLOW_GATHER

// Whether a vector of indices lies in [0, last], for a `last` below 2^31.
template <class Index>
FUSED_INLINE bool all_at_most(const Index* indices, uint32_t last) {
  Words found, limits = Words{} + last;
  __builtin_memcpy(&found, indices, sizeof(found));
  if constexpr (sizeof(Index) == 8) {
    Words rest;
    __builtin_memcpy(&rest, indices + kLanes / 2, sizeof(rest));
    found = larger(found, rest);
    limits = (Words)_mm256_set1_epi64x(last);
  }
  return _mm256_movemask_ps((Vec)(larger(found, limits) == limits)) == 0xff;
}

// table[indices[lane]]
template <class Index>
FUSED_INLINE Vec load_each(const float* table, const Index* indices) {
  asm("" : "+r"(indices));  // or they would be extracted from the vector that was checked
  const auto at = [&](int lane) {
    if constexpr (sizeof(Index) == 8) return _mm256_broadcast_ss(table + indices[lane]);
    uint64_t pair;  // loads are the limit
    __builtin_memcpy(&pair, indices + (lane & ~1), 8);
    return _mm256_broadcast_ss(table + (lane & 1 ? pair >> 32 : uint32_t(pair)));
  };
  const Vec a = _mm256_blend_ps(at(0), at(1), 0x02), b = _mm256_blend_ps(at(2), at(3), 0x08);
  const Vec c = _mm256_blend_ps(at(4), at(5), 0x20), d = _mm256_blend_ps(at(6), at(7), 0x80);
  return _mm256_blend_ps(_mm256_blend_ps(a, b, 0x0c), _mm256_blend_ps(c, d, 0xc0), 0xf0);
}

#else

template <class Index, class Lanes>
FUSED_INLINE Words load_indices(const Index* from, Lanes lanes) {
  Words indices = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane >= lane_count(lanes)) break;
    indices[lane] = uint64_t(from[lane]) < UINT32_MAX ? from[lane] : UINT32_MAX;
  }
  return indices;
}

FUSED_INLINE Words high_product(Words x, uint32_t factor) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = uint64_t(x[lane]) * factor >> 32;
  return x;
}

template <int scale>
FUSED_INLINE Words gather_bytes(const void* base, Words index) {
  for (int lane = 0; lane < kLanes; ++lane) {
    uint32_t word;
    __builtin_memcpy(&word, static_cast<const char*>(base) + int64_t(index[lane]) * scale, 4);
    index[lane] = word;
  }
  return index;
}

#endif

// The halves in the lower 16 bits of each lane.
template <class Half>
FUSED_INLINE Vec widen_lower(Words bits) {
  if constexpr (std::is_same_v<Half, BFloat16>) {
    return __builtin_bit_cast(Vec, bits << 16);
  } else {
    using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
    const Halves halves = __builtin_convertvector(bits, Halves);
    return widen(__builtin_bit_cast(decltype(narrow(Vec{}, Half{})), halves), Half{});
  }
}

FUSED_INLINE Vec splat_one(const float* from) { return splat(*from); }
template <class Half>
FUSED_INLINE Vec splat_one(const Half* from) {
  return widen_lower<Half>(Words{} + from->bits);
}

// table[index], where every index is below `size`.
FUSED_INLINE Vec gather(const float* table, int64_t, Words index) {
  return __builtin_bit_cast(Vec, gather_bytes<4>(table, index));
}

// A half is read together with a neighbour: the one before it, or for the first the one after.
template <class Half>
FUSED_INLINE Vec gather(const Half* table, int64_t size, Words index) {
  if (size == 1) return splat_one(table);
  const Words is_second = at_most(index, 1);
  return widen_lower<Half>(gather_bytes<2>(table, index - is_second) >> (is_second << 4));
}

}  // namespace fused
