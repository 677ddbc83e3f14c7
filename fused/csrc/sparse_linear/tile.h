// A tile is some rows of a dense matrix, transposed: one line of `vectors` vectors for each column.
// An entry of the weight then scales a whole line, and nothing has to be gathered.
#pragma once

#include "../cpu/parallel.h"
#include "../simd/transpose.h"
#include "args.h"

namespace fused::sparse {

template <class T>
struct Rows {
  T* data;
  int64_t stride, count;
};

// Up to kLanes columns from `first` on, as lines. Lanes past the last row are zero.
[[maybe_unused]] FUSED_HOT static void rows_to_lines(Rows<const Element> rows, int64_t first,
                                                     int64_t columns, Vec* lines) {
  const int64_t vectors = divide_up(rows.count, kLanes);
  for (int64_t vector = 0; vector < vectors; ++vector) {
    const Element* from = rows.data + vector * kLanes * rows.stride + first;
    const int64_t count = min(kLanes, rows.count - vector * kLanes);
    Vec square[kLanes];
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; ++i, from += rows.stride) {
      square[i] = i >= count          ? Vec{}
                  : columns == kLanes ? load_all(from)
                                      : load_first(from, columns);
    }
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) lines[i * vectors + vector] = square[i];
  }
}

// The way back. It reads kLanes lines, however many it writes.
[[maybe_unused]] FUSED_HOT static void lines_to_rows(const Vec* lines, Rows<Element> rows,
                                                     int64_t first, int64_t columns) {
  const int64_t vectors = divide_up(rows.count, kLanes);
  for (int64_t vector = 0; vector < vectors; ++vector) {
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = lines[i * vectors + vector];
    transpose(square);
    Element* to = rows.data + vector * kLanes * rows.stride + first;
    const int64_t count = min(kLanes, rows.count - vector * kLanes);
#pragma GCC unroll 1
    for (int i = 0; i < count; ++i, to += rows.stride) {
      columns == kLanes ? store_all(to, square[i]) : store_first(to, square[i], columns);
    }
  }
}

// How the rows of x are cut into tiles of at most `most` vectors, all but the last of one size.
class Tiling {
 public:
  Tiling(const Args& args, int64_t most) : lines_(round_up(args.inputs, kLanes)) {
    // Lines are read at random, so a tile has to stay in the second-level cache.
    constexpr int64_t kCachedBytes = 800 << 10;
    most = max(1, min(most, kCachedBytes / (lines_ * sizeof(Vec))));
    const int64_t needed = divide_up(args.rows, kLanes);
    vectors_ = divide_up(needed, divide_up(needed, most));
  }

  int64_t rows() const { return vectors_ * kLanes; }
  int64_t size() const { return vectors_ * lines_; }  // in vectors

 private:
  int64_t lines_, vectors_;
};

inline void fill_tile(const Workers& workers, Rows<const Element> x, int64_t columns, Vec* tile) {
  const int64_t vectors = divide_up(x.count, kLanes);
  workers.for_ranges(divide_up(columns, kLanes), kLanes * x.count, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kLanes; first < end * kLanes; first += kLanes) {
      rows_to_lines(x, first, min(kLanes, columns - first), tile + first * vectors);
    }
  });
}

// Makes the compiler form a line's address once. On x86 a load with an index costs two operations.
template <class T>
FUSED_INLINE T* in_register(T* line) {
  asm("" : "+r"(line));
  return line;
}

// Calls body with the count as a constant, so that a line can stay in registers.
template <int most, class Body>
FUSED_INLINE void with_vectors(int64_t count, Body body) {
  if constexpr (most > 1) {
    if (count < most) return with_vectors<most - 1>(count, body);
  }
  body(std::integral_constant<int, most>{});
}

}  // namespace fused::sparse
