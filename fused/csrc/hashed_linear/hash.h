// The hash, for the CPU and CUDA alike. ops/hashing.py is the same in torch, and
// help(fused.ops) specifies it. Trained weights depend on it, so it must never change.
//
// The 64-bit work is done once for each key and term. What is left for each output is 32 bits
// wide, so a vector holds as many hashes as floats.
#pragma once

#include "../abi.h"

namespace fused::hashed {

// The constants and shifts are those of SplitMix64's and MurmurHash3's finalisers.
FUSED_INLINE uint64_t mix64(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

template <class Word>
FUSED_INLINE Word mix32(Word x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

FUSED_INLINE uint64_t hash_seed(int64_t seed) { return mix64(seed + kGolden); }
FUSED_INLINE uint64_t hash_key(uint64_t of_seed, int64_t key) { return mix64(of_seed ^ key); }

// An output's hash is mix32(start + output * step). Its upper bits choose the bucket, and if it is
// odd the sign is minus. The step is odd, so no two outputs have the same hash.
struct Sequence {
  uint32_t start, step;

  FUSED_INLINE Sequence(uint64_t of_key, int64_t term) {
    const uint64_t bits = mix64(of_key + (term + 1) * kGolden);
    start = uint32_t(bits);
    step = uint32_t(bits >> 32) | 1;
  }
};

}  // namespace fused::hashed
