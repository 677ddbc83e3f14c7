#pragma once

#include "../abi.h"

namespace fused::depthwise {

// out = activation(x convolved with one filter for each channel + bias).
//
// x and out are contiguous (images, height, width, channels), and weight is (size_y, size_x,
// channels). The first window starts `top` and `left` before x, and all outside x counts as zero.
struct Args {
  const float* x;
  const float* weight;
  const float* bias;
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
  int64_t activation;  // see linear/activation.h
};

}  // namespace fused::depthwise
