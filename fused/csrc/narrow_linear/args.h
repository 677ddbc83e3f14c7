#pragma once

#include "../abi.h"

namespace fused::narrow_linear {

// out = activation(rounded * weight + bias), a contiguous (rows, columns).
struct Args {
  const char* rounded;  // see rounding/format.h
  const char* packed;   // see int8.cpp and bfloat16.cpp
  const float* bias;
  float* out;
  int64_t rows;
  int64_t row_bytes;
  int64_t depth;
  int64_t columns;
  int64_t activation;  // see linear/activation.h
};

}  // namespace fused::narrow_linear
