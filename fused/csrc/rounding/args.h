#pragma once

#include "../abi.h"

namespace fused::rounding {

// Rounds rows of `depth` floats for a narrow product: to bytes if there is a `balance`, and
// otherwise to bfloat16. See format.h.
struct Args {
  const float* values;
  const float* gate;     // if not null, the rows are silu(gate) * values
  const float* balance;  // for each slot, each input's factor and then its centre
  char* rounded;
  int64_t count;
  int64_t depth;
  int64_t slots;
  int64_t values_stride;
  int64_t gate_stride;
};

}  // namespace fused::rounding
