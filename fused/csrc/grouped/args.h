#pragma once

#include "../abi.h"

namespace fused::grouped {

// out = activation(x convolved with a weight + bias), in groups of channels and without padding.
//
// x and out are contiguous (images, height, width, channels or columns). packed is the weight as
// (panels, size_y * size_x * channels / groups, kPanel), where each group starts a new panel.
struct Args {
  const float* x;
  const float* packed;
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
  int64_t columns;
  int64_t groups;
  int64_t activation;  // see linear/activation.h
};

}  // namespace fused::grouped
