// Embedding look-ups, and indexing by positions that the shapes alone decide.
#include "args.h"

namespace fused {

FUSED_EXPORT const char* fused_run(const Args* shared, const Context*) {
  const Args args = *shared;
  for (int64_t i = 0; i < args.count; ++i) {
    const int64_t index = args.indices[i];
    if (index < 0 || index >= args.table_rows) return "index out of range";
    const char* const row = args.table + index * args.table_stride;
    if (args.row_bytes == 1) {
      args.out[i] = *row;
    } else {
      __builtin_memcpy(args.out + i * args.row_bytes, row, args.row_bytes);
    }
  }
  return nullptr;
}

}  // namespace fused
