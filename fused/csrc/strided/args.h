#pragma once

#include "../abi.h"

namespace fused::strided {

// In the order of OPERATIONS in runtime/kernels/stand_ins.py. Arithmetic is on float32.
enum Operation {
  kCopy1,  // of elements of this many bytes
  kCopy2,
  kCopy4,
  kCopy8,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kClamp,
  kAnd,  // of bools
  kOr,
  kInt64ToBool,
  kInt64ToFloat,
  kBFloat16ToFloat,
  kFloat16ToFloat,
  kFloatToBFloat16,
  kFloatToFloat16,
  kChoose,    // x where the bool y is set, and elsewhere `low`
  kActivate,  // plus a kind of linear/activation.h; its rows must be contiguous
};

// out = operation(x, y) over four axes, outermost first, with any strides (in elements).
struct Args {
  const void* x;
  const void* y;
  void* out;
  int64_t operation;
  int64_t size0;
  int64_t size1;
  int64_t size2;
  int64_t size3;
  int64_t x0;
  int64_t x1;
  int64_t x2;
  int64_t x3;
  int64_t y0;
  int64_t y1;
  int64_t y2;
  int64_t y3;
  int64_t out0;
  int64_t out1;
  int64_t out2;
  int64_t out3;
  double low;
  double high;
};

}  // namespace fused::strided
