// Arithmetic on positions and masks. They have a few elements for each token, so this is a plain
// loop: what it saves is a call of torch's for each op, at every new length.
#include "../cpu/loops.h"
#include "args.h"

namespace fused::integers {
namespace {

int64_t read(const void* from, int64_t bytes, int64_t index, int64_t number) {
  if (!from) return number;
  return bytes == 1 ? static_cast<const uint8_t*>(from)[index] != 0
                    : static_cast<const int64_t*>(from)[index];
}

// Overflow wraps around, as in torch.
int64_t compute(int64_t operation, int64_t x, int64_t y, int64_t z, uint64_t number) {
  const uint64_t a = x, b = y;
  switch (operation) {
    case kCount: return a + b * number;
    case kAdd: return a + b;
    case kSubtract: return a - b;
    case kMultiply: return a * b;
    case kSmaller: return min(x, y);
    case kLarger: return max(x, y);
    case kMagnitude: return x < 0 ? -a : a;
    case kEqual: return x == y;
    case kUnequal: return x != y;
    case kLess: return x < y;
    case kAtMost: return x <= y;
    case kChoose: return x ? y : z;
    default: return x;
  }
}

bool is_within(int64_t& index, int64_t size) {
  if (index < 0) index += size;
  return 0 <= index && index < size;
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* shared, const Context*) {
  const Args a = *shared;
  for (int64_t row = 0; row < a.size0 * a.size1 * a.size2; ++row) {
    const int64_t i0 = row / a.size2 / a.size1, i1 = row / a.size2 % a.size1, i2 = row % a.size2;
    for (int64_t i3 = 0; i3 < a.size3; ++i3) {
      const auto at = [&](int64_t s0, int64_t s1, int64_t s2, int64_t s3) {
        return i0 * s0 + i1 * s1 + i2 * s2 + i3 * s3;
      };
      int64_t x = read(a.x, a.x_bytes, at(a.x0, a.x1, a.x2, a.x3), a.x_number);
      int64_t y = read(a.y, a.y_bytes, at(a.y0, a.y1, a.y2, a.y3), a.y_number);
      const int64_t z = read(a.z, a.z_bytes, at(a.z0, a.z1, a.z2, a.z3), a.z_number);
      if (a.operation == kLookUp) {
        if (!is_within(x, a.table_rows) || !is_within(y, a.table_columns)) {
          return "an index is out of range";
        }
        x = read(a.table, a.table_bytes, x * a.table_row + y * a.table_column, 0);
      }
      const int64_t result = compute(a.operation, x, y, z, row * a.size3 + i3);
      const int64_t to = at(a.out0, a.out1, a.out2, a.out3);
      if (a.out_bytes == 1) {
        static_cast<uint8_t*>(a.out)[to] = result != 0;
      } else {
        static_cast<int64_t*>(a.out)[to] = result;
      }
    }
  }
  return nullptr;
}

}  // namespace fused::integers
