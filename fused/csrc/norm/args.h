#pragma once

#include "../abi.h"

namespace fused {

// out = normalise(sum) * weight + bias, where sum = relu(x + input_bias) + residual is rounded to
// Element. Whatever is null is left out; input_bias and relu come only with a residual.
// Rows of x, residual, grad and grad_sum are a stride apart; other matrices are contiguous.
// out and sum may be the same memory as x or residual.
struct Args {
  const Element* x;
  const Element* residual;
  const Element* input_bias;
  const Parameter* weight;
  const Parameter* bias;
  Element* out;
  Element* sum;
  int64_t rows;
  int64_t width;
  int64_t x_stride;
  int64_t residual_stride;
  int64_t centered;  // layer norm subtracts the mean, RMS norm does not
  int64_t relu;
  double eps;
  // Backward only. x is then the sum, and its mean and rstd are computed again.
  const Element* grad;
  const Element* grad_sum;  // added to grad_x
  Element* grad_x;
  Parameter* grad_weight;
  Parameter* grad_bias;
  Element* grad_input_bias;  // the column sums of grad_x
  int64_t grad_stride;
  int64_t grad_sum_stride;
};

}  // namespace fused
