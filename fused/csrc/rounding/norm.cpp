// A norm that also rounds its result, while each row is in the first-level cache.
#include "../cpu/parallel.h"
#include "../norm/rows.h"
#include "row.h"

namespace fused {

struct Both {
  Args norm;
  rounding::Args rounding;  // whose values are the norm's result
};

FUSED_EXPORT const char* fused_run(const Both* args, const Context* context) {
  const auto normalise = rows_of(args->norm);
  const int64_t group = row_group(args->norm.width);
  rounding::Args rounding = args->rounding;
  rounding.values = args->norm.out, rounding.values_stride = args->norm.width;
  Workers(*context, rounding::kParallelThreshold)
      .for_ranges(args->norm.rows, args->norm.width, [&](int64_t begin, int64_t end) {
        for (int64_t first = begin; first < end; first += group) {
          normalise(args->norm, first, min(first + group, end), false);
          round_rows(rounding, first, min(first + group, end));
        }
      });
  return nullptr;
}

}  // namespace fused
