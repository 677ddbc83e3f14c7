// The part of a sliding window that lies inside its input, along one axis.
#pragma once

#include "loops.h"

namespace fused {

// Tap i is at start + i * dilation. Those in [begin, end) are inside, and there may be none.
struct Taps {
  Taps(int64_t start, int64_t size, int64_t dilation, int64_t extent)
      : start(start),
        begin(start >= 0 ? 0 : divide_up(-start, dilation)),
        end(start + (size - 1) * dilation < extent ? size : divide_up(extent - start, dilation)) {}

  int64_t count() const { return max(end - begin, 0); }

  int64_t start, begin, end;
};

}  // namespace fused
