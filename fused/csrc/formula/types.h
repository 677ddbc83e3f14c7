// What a generated source may name before it has described its call.
#pragma once

#include "../abi.h"

#ifdef __CUDACC__
#define FUSED_ANYWHERE __host__ __device__
#else
#define FUSED_ANYWHERE
#endif

namespace fused {

using Bool = uint8_t;
using UInt8 = uint8_t;
using Int32 = int32_t;
using Int64 = int64_t;

// An output that sums each of its spans[span] columns over rows, as a weight's gradient does.
template <class T, int tensor, int span>
struct ColumnTotal {
  using Element = T;
  static constexpr int kTensor = tensor, kSpan = span;
};

// An output that sums one value of each row, or of each piece of it.
template <class T, int tensor>
using RowTotal = ColumnTotal<T, tensor, -1>;

template <class... Each>
struct TotalList {
  static constexpr bool kHasColumns = ((Each::kSpan >= 0) || ...);

  template <class Body>
  static void each(Body body) {
    (body(Each{}), ...);
  }

  // Whether every ColumnTotal sums along the last outer axis, so that an item's rows add up.
  template <class Args>
  static bool can_share_rows(const Args& args) {
    constexpr int kLast = sizeof(args.sizes) / sizeof(int64_t) - 1;
    return ((Each::kSpan < 0 || args.strides[Each::kTensor][kLast] == 0) && ...);
  }
};

}  // namespace fused
