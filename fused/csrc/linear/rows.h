// Where the rows of x start.
#pragma once

#include "args.h"

namespace fused::linear {

inline void find_rows(const Args& args, int64_t begin, int64_t end, const float** rows) {
  int64_t inner = begin % args.inner, line = begin / args.inner;
  for (int64_t row = begin; row < end; inner = 0, ++line) {
    const float* start =
        args.x + line / args.middle * args.x_outer + line % args.middle * args.x_middle;
    for (; inner < args.inner && row < end; ++inner, ++row) *rows++ = start + inner * args.x_inner;
  }
}

}  // namespace fused::linear
