#pragma once

#include "../abi.h"

namespace fused {

// Sums x, or its squares, along `length` of an (outer, length, inner) tensor, then times factor.
// x is contiguous, except that when inner is 1 its rows are x_stride apart.
struct Args {
  const Element* x;
  Element* out;
  int64_t outer;
  int64_t length;
  int64_t inner;
  int64_t x_stride;
  int64_t squares;
  double factor;
  // Backward only, for squares: the gradient of a plain sum is a view and needs no kernel.
  const Element* grad;
  Element* grad_x;
};

}  // namespace fused
