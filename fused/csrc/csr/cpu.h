// Checking compressed rows on the CPU, and sharing them among threads.
#pragma once

#include "../cpu/parallel.h"
#include "rows.h"

namespace fused {

template <class Index>
bool rise_from_zero(const Index* offsets, int64_t rows, int64_t entries) {
  Index falls = 0;
  for (int64_t row = 0; row < rows; ++row) falls |= offsets[row + 1] < offsets[row];
  return !falls && offsets[0] == 0 && offsets[rows] == entries;
}

inline bool has_sound_offsets(const CompressedRows& matrix) {
  const auto check = [&](auto* offsets) {
    return rise_from_zero(offsets, matrix.rows, matrix.entries);
  };
  return matrix.wide ? check(static_cast<const int64_t*>(matrix.offsets))
                     : check(static_cast<const int32_t*>(matrix.offsets));
}

// The first of the items 0 to `count` for which a rising function reaches `level`.
template <class Rising>
int64_t first_to_reach(int64_t level, int64_t count, Rising function) {
  int64_t low = 0, high = count;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    function(middle) < level ? low = middle + 1 : high = middle;
  }
  return low;
}

// Calls body(begin, end) on ranges of `count` items that hold equal work, however uneven the rows.
// work_before(item) rises strictly from 0, in units of `elements`.
template <class Work, class Body>
void for_equal_work(const Workers& workers, int64_t count, int64_t elements, Work work_before,
                    Body body) {
  workers.for_ranges(work_before(count), elements, [&](int64_t begin, int64_t end) {
    body(first_to_reach(begin, count, work_before), first_to_reach(end, count, work_before));
  });
}

// How many parts to sum apart, each worth `least` of the work. A power of two shares out evenly.
constexpr int64_t parts_for(double work, double least) {
  int64_t parts = 1;
  while (parts < 16 && work >= 2 * parts * least) parts *= 2;
  return parts;
}

}  // namespace fused
