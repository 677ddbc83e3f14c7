// Vec, a register of kLanes floats. Intrinsics stay in this folder.
//
// Arithmetic, comparisons and ?: work on Vec as on float. Each instruction set adds:
//   larger, smaller       a NaN in the second operand is kept
//   times_power_of_two    x * 2^n, for whole n in [-126, 127]
//   load_*, store_*       between Vec and any element type; store_uncached needs alignment
#pragma once

#include <type_traits>

#if defined(FUSED_SCALAR)
#include "scalar.h"
#elif defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#elif defined(__aarch64__)
#include "neon.h"
#else
#include "scalar.h"
#endif

namespace fused {

constexpr float kInfinity = __builtin_inff();
// A sum of this size has no bits for a fraction, so the nearest whole number is in its lowest.
constexpr float kWholeNumbersOnly = 0x1.8p23f;

// Which lanes a loop body is to touch. One body, generic in this, serves a row and its tail.
struct AllLanes {
  bool uncached = false;
  bool fetches = true;  // False where the vector before, in the same cache line, does the fetching.
};
struct FirstLanes {
  int count;
  static constexpr bool fetches = true;
};
// The even or the odd ones of 2 * kLanes elements, which need no shuffle to be widened.
struct AlternateLanes {
  bool odd, fetches;
};
#ifdef FUSED_HAS_ALTERNATE_LANES
template <class T>
constexpr bool kCanAlternate = std::is_same_v<T, BFloat16>;
#else
template <class T>
constexpr bool kCanAlternate = false;
#endif

template <class T>
FUSED_INLINE Vec load(const T* from, AlternateLanes lanes) {
  return load_alternate(from, lanes.odd);
}
template <class T>
FUSED_INLINE Vec load(const T* from, AllLanes) {
  return load_all(from);
}
template <class T>
FUSED_INLINE Vec load(const T* from, FirstLanes lanes) {
  return load_first(from, lanes.count);
}

template <class T>
FUSED_INLINE void store(T* to, Vec x, AllLanes) {
  store_all(to, x);
}
template <class T>
FUSED_INLINE void store(T* to, Vec x, FirstLanes lanes) {
  store_first(to, x, lanes.count);
}

// A store of a final result, which may bypass the cache: see write_row.
template <class T>
FUSED_INLINE void emit(T* to, Vec x, AllLanes lanes) {
  lanes.uncached ? store_uncached(to, x) : store_all(to, x);
}
template <class T>
FUSED_INLINE void emit(T* to, Vec x, FirstLanes lanes) {
  store(to, x, lanes);
}
// Of two whole vectors, for which an instruction set may have a shorter way. Any NaN must be quiet,
// as arithmetic leaves it, and an uncached address aligned for a register.
template <class T>
FUSED_INLINE void emit_two(T* to, Vec first, Vec second, bool uncached) {
  emit(to, first, AllLanes{uncached});
  emit(to + kLanes, second, AllLanes{uncached});
}

// Keeps the compiler from reading x from memory again for each instruction that uses it.
template <class Vector>
FUSED_INLINE Vector in_register(Vector x) {
#if defined(__AVX2__) && !defined(FUSED_SCALAR)
  asm("" : "+v"(x));
#endif
  return x;
}

FUSED_INLINE Vec between_zero_and(float ceiling, Vec x) {
  return smaller(splat(ceiling), larger(Vec{}, x));
}

FUSED_INLINE Vec lane_indices() {
  static constexpr float kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_all(kIndices);
}

// x in the lanes that are in use, and `fill` in the others.
FUSED_INLINE Vec padded(Vec x, AllLanes, float) { return x; }
FUSED_INLINE Vec padded(Vec x, FirstLanes lanes, float fill) {
  return lane_indices() < float(lanes.count) ? x : splat(fill);
}

// An instruction set may have a shorter way for a type.
template <class Half>
FUSED_INLINE Vec rounded_as(Vec x, Half) {
  return widen(narrow(x, Half{}), Half{});
}
FUSED_INLINE Vec rounded_as(Vec x, float) { return x; }

// x as it would read back after being stored as a T.
template <class T>
FUSED_INLINE Vec rounded_to(Vec x) {
  return rounded_as(x, T{});
}

template <class T>
FUSED_INLINE float load_one(const T* from) {
  float lanes[kLanes];
  store_all(lanes, load_first(from, 1));
  return lanes[0];
}
FUSED_INLINE float load_one(const float* from) { return *from; }

template <class T>
FUSED_INLINE void store_one(T* to, float x) {
  store_first(to, splat(x), 1);
}
FUSED_INLINE void store_one(float* to, float x) { *to = x; }

// A lane's bits, as a signed integer.
using Word = std::conditional_t<kLanes == 1, int32_t, decltype(Vec{} < Vec{})>;
FUSED_INLINE Word word_of(Vec x) { return __builtin_bit_cast(Word, x); }
FUSED_INLINE Vec from_word(Word word) { return __builtin_bit_cast(Vec, word); }

FUSED_INLINE Vec with_sign_of(Vec size, Vec sign) {
  return from_word((word_of(size) & 0x7fffffff) | (word_of(sign) & ~0x7fffffff));
}
FUSED_INLINE Vec magnitude(Vec x) { return with_sign_of(x, Vec{}); }

}  // namespace fused
