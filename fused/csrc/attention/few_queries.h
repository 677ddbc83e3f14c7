// Attention's two products for so few queries that packing the keys would cost more than it saves.
// They read each row where it lies.
#pragma once

#include "../cpu/loops.h"
#include "../simd/transpose.h"

namespace fused {

// Some consecutive rows of one head's keys and values.
template <class T>
struct KeyRows {
  const T *key, *value;
  int64_t key_stride, value_stride;

  KeyRows from(int64_t row) const {
    return {key + row * key_stride, value + row * value_stride, key_stride, value_stride};
  }
};

// The query's products with kLanes keys, of which the last of `count` stands for any beyond.
template <class T>
FUSED_INLINE Vec dot_keys(const float* query, KeyRows<T> rows, int64_t count, int64_t width) {
  Vec sums[kLanes] = {};
  for_each_vector(width, [&](int64_t column, auto lanes) {
    const Vec part = load(query + column, lanes);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      const Vec key = load(rows.key + min(i, count - 1) * rows.key_stride + column, lanes);
      sums[i] = multiply_add(part, key, sums[i]);
    }
  });
  return sum_each(sums);
}

// The values of kLanes keys, and the keys some way on. A cache is rarely in the processor's own.
template <class T>
FUSED_INLINE void fetch_ahead(KeyRows<T> rows, int64_t width) {
  constexpr int64_t kRowsAhead = 16;
  for (int64_t row = 0; row < kLanes; ++row) {
    for (int64_t i = 0; i < width; i += kCacheLine / sizeof(T)) {
      prefetch_far(rows.key, (row + kRowsAhead) * rows.key_stride + i);
      prefetch_far(rows.value, row * rows.value_stride + i);
    }
  }
}

// out = weights * values, plus what was there if `adds`.
template <class T>
FUSED_INLINE void weigh_values(const float* weights, KeyRows<T> rows, int64_t count, int64_t width,
                               float* out, bool adds) {
  const auto weigh = [&](auto vectors, int64_t column, auto lanes) {
    Vec sums[vectors()] = {};
    const T* value = rows.value + column;
    for (int64_t key = 0; key < count; ++key) {
      const Vec weight = splat(weights[key]);
#pragma GCC unroll 8
      for (int v = 0; v < vectors(); ++v) {
        const Vec part = load(value + key * rows.value_stride + v * kLanes, lanes);
        sums[v] = multiply_add(weight, part, sums[v]);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < vectors(); ++v) {
      float* const to = out + column + v * kLanes;
      store(to, adds ? sums[v] + load(to, lanes) : sums[v], lanes);
    }
  };
  constexpr int kVectors = kLanes == 16 ? 4 : 8;
  int64_t column = 0;
  for (; column + kVectors * kLanes <= width; column += kVectors * kLanes) {
    weigh(std::integral_constant<int, kVectors>{}, column, AllLanes{});
  }
  for_each_vector(width - column, [&](int64_t i, auto lanes) {
    weigh(std::integral_constant<int, 1>{}, column + i, lanes);
  });
}

}  // namespace fused
