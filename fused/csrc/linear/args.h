#pragma once

#include "../abi.h"

namespace fused::linear {

// out = activation(x * weight + bias), a contiguous (rows, columns).
//
// x is read where it lies. Its rows span three axes and each is `segments` runs of `run` floats,
// so the overlapping windows of a convolution need no copy.
// packed is the weight in one of the formats of formats.h. Only float32 may have several segments.
struct Args {
  const float* x;
  const void* packed;
  const float* bias;
  float* out;
  int64_t outer;
  int64_t middle;
  int64_t inner;
  int64_t x_outer;
  int64_t x_middle;
  int64_t x_inner;
  int64_t segments;
  int64_t x_segment;
  int64_t run;
  int64_t columns;
  int64_t activation;  // see activation.h, where kScale stands for none
};

}  // namespace fused::linear
