#pragma once

#include "../abi.h"

namespace fused {

// out = x * y, a contiguous (batch, rows, columns), from operands with any strides.
struct Args {
  const float* x;
  const float* y;
  float* out;
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t x_batch;
  int64_t x_row;
  int64_t x_depth;
  int64_t y_batch;
  int64_t y_depth;
  int64_t y_column;
};

}  // namespace fused
