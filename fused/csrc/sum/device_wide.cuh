// The sum of one long run, by CUB's device-wide reduction.
#pragma once

#include <cub/device/device_reduce.cuh>
#include <iterator>

#include "../cuda/launch.cuh"
#include "args.h"

namespace fused {

// CUB keeps a float for each of its blocks, and refuses a workspace that is too small.
constexpr int64_t kDeviceWideBytes = 1024 * (kMultiprocessors + 1);

FUSED_INLINE float term(float x, bool squares) { return squares ? x * x : x; }

// CUB's items are whole packs, so that its loads are 128 bits wide for every element type.
struct SumOfPack {
  bool squares;

  FUSED_INLINE float operator()(uint4 bits) const {
    const Pack<Element, kPackLanes> pack{{bits.x, bits.y, bits.z, bits.w}};
    float sum = 0;
    repeat<kPackLanes>([&](int lane) { sum += term(pack[lane], squares); });
    return sum;
  }
};

// The output iterator. It adds the elements before the first pack and after the last, then scales
// and rounds the total, which would otherwise take another launch.
struct FinishSum {
  using iterator_category = std::random_access_iterator_tag;
  using value_type = float;
  using difference_type = int64_t;
  using pointer = void;
  using reference = const FinishSum&;

  Args args;
  int64_t packs_begin, packs_end;

  FUSED_INLINE reference operator*() const { return *this; }
  FUSED_INLINE void operator=(float total) const {
    auto add = [&](int64_t begin, int64_t end) {
#pragma unroll 1
      for (int64_t i = begin; i < end; ++i) total += term(load_one(args.x + i), args.squares);
    };
    add(0, packs_begin);
    add(packs_end, args.length);
    store_one(args.out, total * float(args.factor));
  }
};

inline const char* sum_device_wide(const Args& args, const Context& context) {
  const int64_t head = -uintptr_t(args.x) % kPackBytes / sizeof(Element);
  const int64_t packs = (args.length - head) / kPackLanes;
  size_t bytes = kDeviceWideBytes;
  return complaint(cub::DeviceReduce::TransformReduce(
      context.workspace, bytes, reinterpret_cast<const uint4*>(args.x + head),
      FinishSum{args, head, head + packs * kPackLanes}, packs, Plus{}, SumOfPack{args.squares != 0},
      0.f, static_cast<cudaStream_t>(context.stream)));
}

}  // namespace fused
