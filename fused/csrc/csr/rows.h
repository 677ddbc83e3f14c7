// A matrix in compressed rows: row r holds the entries from offset(r) up to offset(r + 1), each
// with a column. Nothing about it is taken on trust, or remembered from an earlier call.
#pragma once

#include "../abi.h"

namespace fused {

constexpr const char* kBadOffsets = "crow_indices must rise from 0 to the number of values";
constexpr const char* kBadColumn = "one of col_indices is out of range";

struct CompressedRows {
  const void *offsets, *columns;
  int64_t rows, entries;
  bool wide;  // the indices are int64, not int32

  FUSED_INLINE int64_t offset(int64_t row) const { return read(offsets, row); }
  FUSED_INLINE int64_t column(int64_t entry) const { return read(columns, entry); }

 private:
  FUSED_INLINE int64_t read(const void* indices, int64_t at) const {
    return wide ? static_cast<const int64_t*>(indices)[at]
                : static_cast<const int32_t*>(indices)[at];
  }
};

}  // namespace fused
