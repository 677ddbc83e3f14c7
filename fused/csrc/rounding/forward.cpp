// Rounds rows that are in memory, or the result of a SiLU gate, which then never is.
#include "../cpu/parallel.h"
#include "../simd/math.h"
#include "row.h"
// After math.h, which it needs.
#include "../activations.h"

namespace fused::rounding {

FUSED_HOT void round_gated_rows(const Args& args, int64_t begin, int64_t end) {
  for (int64_t index = begin; index < end; ++index) {
    const float* const values = args.values + index * args.values_stride;
    const float* const gate = args.gate + index * args.gate_stride;
    round_row(args, index, [=](int64_t i, auto lanes) {
      return activate<kSilu>(load(gate + i, lanes)) * load(values + i, lanes);
    });
  }
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const auto run = args->gate ? round_gated_rows : round_rows;
  Workers(*context, kParallelThreshold)
      .for_ranges(args->count, args->depth,
                  [&](int64_t begin, int64_t end) { run(*args, begin, end); });
  return nullptr;
}

}  // namespace fused::rounding
