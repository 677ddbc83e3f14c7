#pragma once

#include "../abi.h"

namespace fused::group_norm {

// out = activation(group_norm(x) * weight + bias), both contiguous (images, pixels, channels).
struct Args {
  const float* x;
  const float* weight;
  const float* bias;
  float* out;
  int64_t images;
  int64_t pixels;
  int64_t channels;
  int64_t groups;
  int64_t activation;  // see linear/activation.h
  double eps;
};

}  // namespace fused::group_norm
