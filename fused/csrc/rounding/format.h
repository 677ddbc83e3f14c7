// A rounded row. Mirrored in runtime/kernels/rounding.py.
//
// In bfloat16 it is the values, with zeros up to a whole block.
//
// In bytes it has a slot for each layer that reads it. Layers whose weights suit one balance all
// read the first, and their own are left unwritten.
//
// A slot is a ByteRow, the words, and room for a Spill for each word. Each input is multiplied
// by its factor, and each block is then rotated by a Hadamard matrix, which spreads an outlier over
// the block, so that one scale suits the whole row. A block's word i has its results i, i + 16,
// i + 32 and i + 48.
#pragma once

#include "../cpu/loops.h"

namespace fused::rounding {

constexpr int64_t kBlock = 64, kBlockWords = kBlock / 4;
constexpr int64_t kMaxDepth = 1 << 15;

struct ByteRow {
  float scale;     // NaN if the row is not finite
  float shift;     // its exact product with the centres
  int32_t total;   // of its integers
  int32_t spills;  // how many
};
constexpr int64_t kHeadBytes = kCacheLine;

// What is to be added to a word, whose pairs would be too large with it: see simd/dots.h.
struct Spill {
  int32_t place, word;
};

constexpr int64_t slot_size(int64_t depth) { return kHeadBytes + 3 * round_up(depth, kBlock); }
constexpr int64_t half_row_size(int64_t depth) { return 2 * round_up(depth, kBlock); }

}  // namespace fused::rounding
