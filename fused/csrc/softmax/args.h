#pragma once

#include "../abi.h"

namespace fused {

// Softmax along `length` of an (outer, length, inner) tensor. Tensors are contiguous, except that
// when inner is 1 the rows of x and grad are a stride apart. out may be the same memory as x.
struct Args {
  const Element* x;
  Element* out;
  int64_t outer;
  int64_t length;
  int64_t inner;
  int64_t x_stride;
  // Backward only. x is then the forward pass's result, and out the gradient of its input.
  const Element* grad;
  int64_t grad_stride;
};

}  // namespace fused
