#pragma once

#include "../abi.h"

namespace fused {

// In the order of UNARY in ops/elementwise.py.
enum UnaryKind { kScale, kRelu, kTanh, kSigmoid, kSilu, kGelu, kGeluTanh };

enum Form {
  kUnaryOfSum,      // f(x + y)
  kUnaryOfProduct,  // f(x * y)
  kPlusUnary,       // x + f(y)
  kTimesUnary,      // x * f(y)
  kUnaryAlone,      // f(x), for the two GELUs
};

// How a broadcast operand's gradient is summed.
enum Reduction {
  kNoReduction,
  kOverRows,     // over outer and middle, leaving (inner)
  kIntoChannels  // over outer and inner, leaving (middle)
};

// The result is a contiguous (outer, middle, inner), and so are grad, grad_x and grad_y.
// An operand's stride is 0 along an axis on which it is broadcast; along inner it is 0 or 1.
struct Args {
  const Element* x;
  const Element* y;
  Element* out;
  int64_t outer;
  int64_t middle;
  int64_t inner;
  int64_t x_outer;
  int64_t x_middle;
  int64_t x_inner;
  int64_t y_outer;
  int64_t y_middle;
  int64_t y_inner;
  int64_t unary;
  int64_t form;
  double scale;
  // Backward only. A gradient that is null is not wanted.
  const Element* grad;
  Element* grad_x;
  Element* grad_y;
  Element* grad_reduced;
  int64_t reduction;
  int64_t reduce_x;  // grad_reduced belongs to x, not to y
};

}  // namespace fused
