#pragma once

#include "../abi.h"

namespace fused {

// In the order of REDUCTIONS in ops/cross_entropy.py.
enum LossReduction { kEachRow, kMean, kSum };

// A row's loss is the sum over classes of share * -log(softmax(x)), where
//   share = weight * (target * (1 - smoothing) + smoothing / classes)
// and target is a row of `probabilities`, or 1 at the row's label. Exactly one of those is given.
// The mean divides by the rows with probabilities, and by the labels' weights with labels.
// Rows of x are x_stride apart; the rest is contiguous.
struct Args {
  const Element* x;
  const int64_t* labels;
  const Element* probabilities;
  const Element* weight;
  Element* out;
  int64_t rows;
  int64_t classes;
  int64_t x_stride;
  int64_t ignore_index;
  int64_t reduction;
  double smoothing;
  // Backward only. grad has one element, or one a row.
  const Element* grad;
  Element* grad_x;
};

}  // namespace fused
