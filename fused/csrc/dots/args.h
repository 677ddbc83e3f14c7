#pragma once

#include "../abi.h"

namespace fused {

// out = x * weight^T, a contiguous (rows, columns). weight is a contiguous (columns, depth).
struct Args {
  const Element* x;
  const Element* weight;
  Element* out;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t x_stride;
};

}  // namespace fused
