// All that a generated CPU kernel includes before its own constants.
#pragma once

// On x86, GCC interleaves the chains of a sweep only when asked.
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include "../cpu/columns.h"
#include "../simd/functions.h"
#include "primitives.h"
#include "types.h"

namespace fused {

template <class T>
FUSED_INLINE void write_one(T* to, Vec value) {
  if constexpr (std::is_arithmetic_v<T>) {
    *to = T(lane_of(value, 0));
  } else {
    store_one(to, lane_of(value, 0));
  }
}

FUSED_INLINE float sum_across_row(float sum) { return sum; }
FUSED_INLINE float largest_across_row(Vec x) {
  return any_lane(x != x) ? __builtin_nanf("") : max_lanes(x);
}

template <class T>
constexpr bool kIsFloat = !std::is_integral_v<T>;

// Any type, step and number of lanes, one element at a time.
template <class T>
__attribute__((noinline)) Vec read_slowly(const T* from, int step, int count) {
  float lanes[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) lanes[lane] = read_one(from + lane * step);
  return load_all(lanes);
}
template <class T>
__attribute__((noinline)) void write_slowly(T* to, int step, int count, Vec value) {
  for (int lane = 0; lane < count; ++lane) write_one(to + lane * step, splat(lane_of(value, lane)));
}

// A position in a sweep. Unless `is_whole`, only `count` lanes may be touched.
template <bool is_whole>
struct At {
  int64_t index;
  int chain, count;

  FUSED_INLINE bool has_all_lanes() const { return is_whole || count == kLanes; }

  template <int step = 1, class T>
  FUSED_INLINE Vec read(const T* row) const {
    const T* const from = row + index * step;
    if constexpr (step == 1 && kIsFloat<T>) {
      return has_all_lanes() ? load_all(from) : load_first(from, count);
    } else if constexpr (step == 1 && sizeof(T) == 1) {
      if (has_all_lanes()) return load_bytes(from);
    } else if constexpr (step == 2 && kIsFloat<T> && is_whole) {
      // The second load starts one early, so that it ends on the last element that is wanted.
      const Vec low = load_all(from), high = load_all(from + kLanes - 1);
      return of_lanes([&](int lane) {
        return 2 * lane < kLanes ? lane_of(low, 2 * lane) : lane_of(high, 2 * lane - kLanes + 1);
      });
    } else if constexpr (std::is_arithmetic_v<T> && is_whole) {
      return of_lanes([&](int lane) { return float(from[lane * step]); });
    }
    return read_slowly(from, step, count);
  }

  template <int step, class T>
  FUSED_INLINE void write(T* row, Vec value, bool uncached) const {
    T* const to = row + index * step;
    if constexpr (step != 1 || !kIsFloat<T>) {
      write_slowly(to, step, count, value);
    } else if (has_all_lanes()) {
      emit(to, value, AllLanes{is_whole && uncached});
    } else {
      store_first(to, value, count);
    }
  }

  template <class T>
  FUSED_INLINE void write_pairs(T* row, Vec even, Vec odd) const {
    if constexpr (kIsFloat<T> && is_whole) {
      const auto half = [&](int first) {
        return of_lanes([&](int lane) {
          return (first + lane) % 2 ? lane_of(odd, (first + lane) / 2)
                                    : lane_of(even, (first + lane) / 2);
        });
      };
      store_all(row + 2 * index, half(0));
      store_all(row + 2 * index + kLanes, half(kLanes));
    } else {
      write<2>(row, even, false);
      write<2>(row + 1, odd, false);
    }
  }

  FUSED_INLINE Vec padded(Vec x, float fill) const {
    return is_whole ? x : fused::padded(x, FirstLanes{count}, fill);
  }
  // Of each lane.
  FUSED_INLINE Vec position() const { return lane_indices() + float(index); }
};

// One of two positions in a sweep that take turns: see AlternateLanes.
struct AtAlternate {
  int64_t index;
  bool odd;

  template <class T>
  FUSED_INLINE Vec read(const T* row) const {
    return load(row + index, AlternateLanes{odd, false});
  }
};

// A long formula fills the core's window, and so cannot run ahead to its next loads by itself.
template <class T>
struct Fetch {
  static constexpr int kValues = 0;
  const T* row;
  int64_t ahead;

  FUSED_INLINE void settle() {}
  template <bool is_whole>
  FUSED_INLINE void take(const Vec*, At<is_whole> at) const {
    if (is_whole && starts_line<T>(at.chain)) prefetch(row, at.index + ahead);
  }
};

// How a call uses the caches.
struct Traffic {
  bool bypass_cache;
  int64_t lead;  // in bytes: how far ahead of a lone sweep to fetch

  FUSED_INLINE bool bypasses_cache(const void* row) const {
    return bypass_cache && uintptr_t(row) % kCacheLine == 0;
  }
  template <class T>
  FUSED_INLINE Fetch<T> fetcher(const T* row, int64_t to_next_row) const {
    const int64_t least = lead / sizeof(T);
    return {row, lead == 0 ? 0 : max(least, to_next_row)};
  }
};

}  // namespace fused
