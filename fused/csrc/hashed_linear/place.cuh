// Where one weight of the virtual matrix is found.
#pragma once

#include "../csr/cuda.cuh"
#include "args.h"
#include "hash.h"

namespace fused::hashed {

struct Place {
  int64_t bucket;
  float sign;

  FUSED_INLINE Place(const Args& args, Sequence sequence, int64_t output) {
    const uint32_t hash = mix32(sequence.start + uint32_t(output) * sequence.step);
    bucket = uint64_t(hash) * uint32_t(args.buckets) >> 32;
    sign = hash & 1 ? -1.f : 1.f;
  }

  FUSED_INLINE float signed_weight(const Args& args) const {
    return sign * load_one(args.weight + bucket);
  }
};

FUSED_INLINE uint64_t hash_entry(const Args& args, const CompressedRows& input, int64_t entry) {
  return hash_key(hash_seed(args.seed), checked_column(input, entry, args.inputs));
}

FUSED_INLINE float mixing_of(const Args& args, int64_t term) {
  return args.mixing ? load_one(args.mixing + term) : 1.f;
}

}  // namespace fused::hashed
