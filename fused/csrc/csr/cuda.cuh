// Reading compressed rows on the GPU. Asking the host would synchronise, so as in torch a bad index
// is a device-side assertion. It ends the kernel before the index is used, and all that follow.
#pragma once

#include <assert.h>

#include "../cuda/items.cuh"
#include "rows.h"

namespace fused {

struct Entries {
  int64_t begin, end;
};

// Asked of every row, this checks all of the offsets.
FUSED_INLINE Entries checked_entries(const CompressedRows& matrix, int64_t row) {
  const int64_t begin = matrix.offset(row), end = matrix.offset(row + 1);
  assert(0 <= begin && begin <= end && end <= matrix.entries && (row > 0 || begin == 0) &&
         (row < matrix.rows - 1 || end == matrix.entries) &&
         "crow_indices must rise from 0 to the number of values");
  return {begin, end};
}

// With a negative width any column is valid.
FUSED_INLINE int64_t checked_column(const CompressedRows& matrix, int64_t entry, int64_t width) {
  const int64_t column = matrix.column(entry);
  assert((width < 0 || uint64_t(column) < uint64_t(width)) && "one of col_indices is out of range");
  return column;
}

// The last row that starts at or before the entry. It is some row whatever the offsets hold.
FUSED_INLINE int64_t row_of(const CompressedRows& matrix, int64_t entry) {
  int64_t low = 0, high = matrix.rows;
  while (high - low > 1) {
    const int64_t middle = low + (high - low) / 2;
    matrix.offset(middle) <= entry ? low = middle : high = middle;
  }
  return low;
}

// For work that starts from the entries, and so would not notice bad offsets.
template <class = void>
__global__ void __launch_bounds__(kBlock) check_offsets(CompressedRows matrix) {
  for_each_item(matrix.rows, [&](int64_t row) { checked_entries(matrix, row); });
}

}  // namespace fused
