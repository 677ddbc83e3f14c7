#pragma once

#include "../abi.h"

namespace fused::pool {

// In the order of POOLINGS in runtime/kernels/pooling.py.
enum Pooling {
  kLargest,
  kMean,         // of what lies inside x
  kPaddedMean,   // with the padding counted as zeros
  kAdaptiveMean  // of windows that follow from the two shapes alone
};

// x and out are contiguous (images, height, width, channels). x is padded by `top` and `left` at
// both ends of each axis, and a last window may reach beyond that.
struct Args {
  const float* x;
  float* out;
  int64_t images;
  int64_t height;
  int64_t width;
  int64_t channels;
  int64_t out_height;
  int64_t out_width;
  int64_t size_y;
  int64_t size_x;
  int64_t step_y;
  int64_t step_x;
  int64_t dilation_y;
  int64_t dilation_x;
  int64_t top;
  int64_t left;
  int64_t pooling;
};

}  // namespace fused::pool
