// Matrix products so small that calling a library would take longer than the arithmetic.
#include "args.h"

namespace fused {

FUSED_EXPORT const char* fused_run(const Args* shared, const Context*) {
  const Args args = *shared;
  float* out = args.out;
  for (int64_t batch = 0; batch < args.batch; ++batch) {
    for (int64_t row = 0; row < args.rows; ++row) {
      const float* const x = args.x + batch * args.x_batch + row * args.x_row;
      for (int64_t column = 0; column < args.columns; ++column) {
        const float* const y = args.y + batch * args.y_batch + column * args.y_column;
        float sum = 0;
        for (int64_t k = 0; k < args.depth; ++k) sum += x[k * args.x_depth] * y[k * args.y_depth];
        *out++ = sum;
      }
    }
  }
  return nullptr;
}

}  // namespace fused
