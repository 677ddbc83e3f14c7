// What both CPU kernels do: check the input, and walk along a row of the virtual matrix.
#pragma once

#include "../csr/cpu.h"
#include "../simd/words.h"
#include "args.h"
#include "hash.h"

namespace fused::hashed {

constexpr int64_t kParallelThreshold = 1 << 13;  // hashes

inline const char* complaint_about(const Args& args) {
  const CompressedRows input = input_of(args);
  if (!has_sound_offsets(input)) return kBadOffsets;
  if (args.inputs < 0) return nullptr;
  bool outside = false;
  for (int64_t entry = 0; entry < args.entries; ++entry) {
    outside |= uint64_t(input.column(entry)) >= uint64_t(args.inputs);
  }
  return outside ? kBadColumn : nullptr;
}

// Where a vector of outputs finds its weights. Lanes past the last output are valid too.
struct Places {
  Words buckets, hashes;

  FUSED_INLINE Vec with_signs(Vec x) const { return negated_where_odd(x, hashes); }
  FUSED_INLINE Vec signed_weights(const Args& args) const {
    return with_signs(gather(args.weight, args.buckets, buckets));
  }
};

// Gives the places of successive vectors of outputs.
class Walk {
 public:
  FUSED_INLINE Walk(Sequence sequence, int64_t first_output, int64_t buckets)
      : counters_(sequence.start + (uint32_t(first_output) + lane_numbers()) * sequence.step),
        stride_(sequence.step * kLanes),
        buckets_(buckets) {}

  FUSED_INLINE Places next() {
    const Words hashes = mix32(counters_);
    counters_ += stride_;
    return {high_product(hashes, buckets_), hashes};
  }

 private:
  Words counters_;
  uint32_t stride_, buckets_;
};

FUSED_INLINE float mixing_of(const Args& args, int64_t term) {
  return args.mixing ? load_one(args.mixing + term) : 1.f;
}

}  // namespace fused::hashed
