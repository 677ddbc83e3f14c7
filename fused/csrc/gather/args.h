#pragma once

#include "../abi.h"

namespace fused {

// out[i] = table[indices[i]], for rows of any element type. out is contiguous.
struct Args {
  const char* table;
  const int64_t* indices;
  char* out;
  int64_t count;
  int64_t table_rows;
  int64_t table_stride;  // in bytes
  int64_t row_bytes;
};

}  // namespace fused
