// Loops over one contiguous row. A body takes (index, lanes): see simd/vec.h.
#pragma once

#include "../simd/vec.h"

// Inlines a function's whole call tree, so that what its lambdas capture stays in registers.
#define FUSED_HOT __attribute__((flatten, noinline))

namespace fused {

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

constexpr int64_t kCacheLine = 64;

// How many rows to take through each pass together. One narrow row is a single chain of dependent
// instructions; several overlap.
constexpr int64_t kMaxRowGroup = 8;
constexpr int64_t row_group(int64_t width) { return max(1, min(kMaxRowGroup, 1024 / width)); }

template <class T>
FUSED_INLINE void prefetch(const T* base, int64_t index) {
  // The address may lie past the tensor, so it is never formed as a pointer into it.
  __builtin_prefetch((const void*)(uintptr_t(base) + index * sizeof(T)), 0, 3);
}

// As far as the second-level cache.
template <class T>
FUSED_INLINE void prefetch_far(const T* base, int64_t index) {
  __builtin_prefetch((const void*)(uintptr_t(base) + index * sizeof(T)), 0, 2);
}

template <class Body>
FUSED_INLINE void for_each_vector(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, AllLanes{});
  if (i < n) body(i, FirstLanes{int(n - i)});
}

// Chains of dependent instructions that a loop keeps apart, so that they overlap.
constexpr int kChains = 4;

template <class T>
constexpr bool starts_line(int chain) {
  return chain * kLanes * sizeof(T) % kCacheLine == 0;
}

// Fills `out` with what arithmetic in `value` gives. With `uncached`, whole vectors go straight to
// memory, which saves reading each line before overwriting it. It `alternates` only if `value` does
// nothing with its lanes but load types that kCanAlternate.
template <bool alternates = false, class T, class Value>
FUSED_INLINE void write_row(T* out, int64_t n, bool uncached, Value value) {
  const auto one_by_one = [&](int64_t i, int64_t end) {
#pragma GCC unroll 1
    for (; i + kLanes <= end; i += kLanes) store_all(out + i, value(i, AllLanes{}));
    if (i < end) store_first(out + i, value(i, FirstLanes{int(end - i)}), end - i);
  };
  // A line that gets both kinds of store takes several times as long, so only whole lines bypass
  // the cache, and not the few that a short row has between partial ones.
  uncached &= n % (kChains * kLanes) == 0 || n * sizeof(T) >= 8 * kCacheLine;
  int64_t i = uncached ? min(n, -uintptr_t(out) % kCacheLine / sizeof(T)) : 0;
  if (__builtin_expect(i > 0, false)) one_by_one(0, i);
  for (; i + kChains * kLanes <= n; i += kChains * kLanes) {
    Vec values[kChains];
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) {
      const bool fetches = starts_line<T>(chain), odd = chain % 2;
      if constexpr (alternates) {
        values[chain] = value(i + (chain - odd) * kLanes, AlternateLanes{odd, fetches});
      } else {
        values[chain] = value(i + chain * kLanes, AllLanes{uncached, fetches});
      }
    }
#pragma GCC unroll 2
    for (int chain = 0; chain < kChains; chain += 2) {
      if constexpr (alternates) {
        emit_alternate(out + i + chain * kLanes, values[chain], values[chain + 1], uncached);
      } else {
        emit_two(out + i + chain * kLanes, values[chain], values[chain + 1], uncached);
      }
    }
  }
  one_by_one(i, n);
}

template <class T, int N>
struct Several {
  T at[N];
};

// N sums at once, of the Several<Vec, N> that `terms` returns. No float adds more than 32 terms
// before it is moved to a double, so the error does not grow with n.
template <int N, class Terms>
FUSED_INLINE Several<double, N> sum_several(int64_t n, Terms terms) {
  constexpr int64_t kStep = kChains * kLanes, kBlock = 32 * kStep;
  Several<double, N> totals{};
  for (int64_t i = 0; i < n;) {
    const int64_t end = min(n, i + kBlock);
    Vec sums[kChains][N] = {};
    auto add = [&](int chain, int64_t index, auto lanes) {
      const Several<Vec, N> term = terms(index, lanes);
#pragma GCC unroll 4
      for (int k = 0; k < N; ++k) sums[chain][k] += padded(term.at[k], lanes, 0.f);
    };
    for (; i + kStep <= end; i += kStep) {
#pragma GCC unroll 4
      for (int chain = 0; chain < kChains; ++chain) {
        add(chain, i + chain * kLanes, AllLanes{false, starts_line<float>(chain)});
      }
    }
    for (; i + kLanes <= end; i += kLanes) add(0, i, AllLanes{});
    if (i < end) add(1, i, FirstLanes{int(end - i)});
    i = end;
#pragma GCC unroll 4
    for (int k = 0; k < N; ++k) {
      totals.at[k] += sum_lanes((sums[0][k] + sums[1][k]) + (sums[2][k] + sums[3][k]));
    }
  }
  return totals;
}

template <class Term>
FUSED_INLINE double sum_of(int64_t n, Term term) {
  auto terms = [&](int64_t i, auto lanes) { return Several<Vec, 1>{{term(i, lanes)}}; };
  return sum_several<1>(n, terms).at[0];
}

// The largest of a whole number of registers of a half type, none of which is widened. As integers,
// the largest is the greatest signed one, or if all are negative, the least unsigned one.
template <class Half>
FUSED_INLINE float max_of_halves(const Half* x, int64_t n) {
  typedef int16_t Signed __attribute__((vector_size(sizeof(Vec))));
  typedef uint16_t Unsigned __attribute__((vector_size(sizeof(Vec))));
  Signed greatest = Signed{} + int16_t(INT16_MIN);
  Unsigned least = ~Unsigned{};
#pragma GCC unroll 2
  for (int64_t i = 0; i < n; i += 2 * kLanes) {
    Unsigned bits;
    __builtin_memcpy(&bits, x + i, sizeof bits);
    greatest = greatest > (Signed)bits ? greatest : (Signed)bits;
    least = least < bits ? least : bits;
  }
  const Unsigned of_each_lane = greatest >= 0 ? (Unsigned)greatest : least;
  Half found[2 * kLanes];
  __builtin_memcpy(found, &of_each_lane, sizeof found);
  return max_lanes(larger(load_all(found), load_all(found + kLanes)));
}

// The largest element. What a NaN does to it is unspecified.
template <class T>
FUSED_INLINE float max_of(const T* x, int64_t n) {
  Vec even = splat(-kInfinity), odd = even;
  int64_t i = 0;
  if constexpr (sizeof(T) == 2) {
    if (n >= 32 * kLanes) {
      i = n - n % (2 * kLanes);
      odd = splat(max_of_halves(x, i));
    }
  }
  for (; i + 2 * kLanes <= n; i += 2 * kLanes) {
    even = larger(load_all(x + i), even);
    odd = larger(load_all(x + i + kLanes), odd);
  }
  for_each_vector(n - i, [&](int64_t j, auto lanes) {
    even = larger(padded(load(x + i + j, lanes), lanes, -kInfinity), even);
  });
  return max_lanes(larger(even, odd));
}

}  // namespace fused
