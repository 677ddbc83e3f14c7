#pragma once

#include "../abi.h"

namespace fused::integers {

// In the order of _OPERATIONS in runtime/symbolic/integers.py.
enum Operation {
  kCopy,
  kCount,  // x + y * (the element's number)
  kAdd,
  kSubtract,
  kMultiply,
  kSmaller,
  kLarger,
  kMagnitude,
  kEqual,
  kUnequal,
  kLess,
  kAtMost,
  kChoose,  // x ? y : z
  kLookUp,  // table[x][y], where a negative index counts from the end
};

// out = operation(x, y, z) over four axes, outermost first, with any strides (in elements).
// Elements are int64, of 8 bytes, or bools, of 1. An operand that is null is its `number`.
struct Args {
  const void* x;
  const void* y;
  const void* z;
  const void* table;
  void* out;
  int64_t operation;
  int64_t size0;
  int64_t size1;
  int64_t size2;
  int64_t size3;
  int64_t x_bytes;
  int64_t x_number;
  int64_t x0;
  int64_t x1;
  int64_t x2;
  int64_t x3;
  int64_t y_bytes;
  int64_t y_number;
  int64_t y0;
  int64_t y1;
  int64_t y2;
  int64_t y3;
  int64_t z_bytes;
  int64_t z_number;
  int64_t z0;
  int64_t z1;
  int64_t z2;
  int64_t z3;
  int64_t out_bytes;
  int64_t out0;
  int64_t out1;
  int64_t out2;
  int64_t out3;
  int64_t table_bytes;
  int64_t table_rows;
  int64_t table_columns;
  int64_t table_row;
  int64_t table_column;
};

}  // namespace fused::integers
