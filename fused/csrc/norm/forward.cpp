// Layer norm and RMS norm.
#include "../cpu/parallel.h"
#include "rows.h"

namespace fused {

constexpr int64_t kParallelThreshold = 32768;

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const bool aligned_alike = !args->sum || (uintptr_t(args->sum) - uintptr_t(args->out)) % 64 == 0;
  const bool uncached = context->bypass_cache && aligned_alike;
  const auto run = rows_of(*args);
  Workers(*context, kParallelThreshold)
      .for_ranges(args->rows, args->width,
                  [&](int64_t begin, int64_t end) { run(*args, begin, end, uncached); });
  return nullptr;
}

}  // namespace fused
