// Rounds one row, which a function gives a vector at a time. Every instruction set rotates in the
// same order, and so finds the same integers.
#pragma once

#include "../simd/dots.h"
#include "../simd/lanes.h"
#include "args.h"
#include "format.h"

namespace fused::rounding {

constexpr int kBlockVectors = kBlock / kLanes;

// Within a vector, lanes that lie `step` apart become their sum and their difference.
template <int step = 1>
FUSED_INLINE Vec rotate_lanes(Vec x) {
  if constexpr (step >= kLanes) {
    return x;
  } else {
    const Vec other = of_lanes([&](int lane) { return lane_of(x, lane ^ step); });
    const Vec signs = of_lanes([](int lane) { return lane & step ? -1.f : 1.f; });
    return rotate_lanes<2 * step>(multiply_add(x, signs, other));
  }
}

FUSED_INLINE void rotate(Vec (&block)[kBlockVectors]) {
#pragma GCC unroll 16
  for (Vec& x : block) x = rotate_lanes(x);
#pragma GCC unroll 4
  for (int step = 1; step < kBlockVectors; step *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kBlockVectors; ++i) {
      if (i & step) continue;
      const Vec a = block[i], b = block[i + step];
      block[i] = a + b, block[i + step] = a - b;
    }
  }
}

// Calls body(start, block) on each block of the row, with zeros past its end.
template <class Row, class Body>
FUSED_INLINE void for_each_block(int64_t depth, Row row, Body body) {
  for (int64_t start = 0; start < depth; start += kBlock) {
    Vec block[kBlockVectors];
    if (start + kBlock <= depth) {
#pragma GCC unroll 16
      for (int i = 0; i < kBlockVectors; ++i) block[i] = row(start + i * kLanes, AllLanes{});
    } else {
      float last[kBlock] = {};
      for_each_vector(depth - start, [&](int64_t i, auto lanes) {
        store(last + i, row(start + i, lanes), lanes);
      });
#pragma GCC unroll 16
      for (int i = 0; i < kBlockVectors; ++i) block[i] = load_all(last + i * kLanes);
    }
    body(start, block);
  }
}

FUSED_INLINE Word larger_word(Word a, Word b) { return a > b ? a : b; }
FUSED_INLINE Word smaller_word(Word a, Word b) { return a < b ? a : b; }

FUSED_INLINE Word bytes_of(Word a, Word b, Word c, Word d) {
  return (a & 255) | (b & 255) << 8 | (c & 255) << 16 | d << 24;
}

// Writes the words and the spills of `padded` rotated values, over which it may write too.
FUSED_INLINE void write_words(float* rotated, int64_t padded, float inverse, ByteRow& head,
                              char* words) {
  Vec total{};  // Its lanes stay below 2^24.
  Spill* const spills = reinterpret_cast<Spill*>(words + padded);
  int32_t count = 0;
  // Spills are listed for 64 words at a time, since the end of each such loop is mispredicted.
  for (int64_t first = 0; first < padded / 4; first += 64) {
    [[maybe_unused]] uint64_t spilled = 0;
    int32_t excess[64];
    for (int64_t word = first; word < min(first + 64, padded / 4); word += kLanes) {
      const float* const from = rotated + word / kBlockWords * kBlock + word % kBlockWords;
      Word n[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const Vec bias = splat(kWholeNumbersOnly);
        const Vec whole = multiply_add(load_all(from + i * kBlockWords), splat(inverse), bias);
        n[i] = word_of(whole) - word_of(bias);
      }
      total += to_floats((n[0] + n[1]) + (n[2] + n[3]));
#ifdef FUSED_LARGEST_PAIR
      const Word most = Word{} + FUSED_LARGEST_PAIR, first_pair = n[0] + n[1],
                 last_pair = n[2] + n[3];
      const Word over_first = first_pair - smaller_word(larger_word(first_pair, -most), most);
      const Word over_last = last_pair - smaller_word(larger_word(last_pair, -most), most);
      n[1] -= over_first, n[3] -= over_last;
      const Word over = bytes_of(Word{}, over_first, Word{}, over_last);
      store_words(excess + word - first, over);
      spilled |= uint64_t{lanes_in_use(over)} << (word - first);
#endif
      store_words(words + 4 * word, bytes_of(n[0], n[1], n[2], n[3]));
    }
    for (; spilled; spilled &= spilled - 1) {
      const int place = __builtin_ctzll(spilled);
      spills[count++] = {int32_t(first + place), excess[place]};
    }
  }
  head.total = sum_lanes(total), head.spills = count;
}

template <class Row>
FUSED_INLINE void round_to_bytes(const Args& args, const float* factors, Row row, char* out) {
  const int64_t padded = round_up(args.depth, kBlock);
  const float* const centres = factors + padded;
  alignas(kCacheLine) float rotated[kMaxDepth];
  Vec shifts[2] = {};
  Word bits{};  // of the largest magnitude. As integers, infinity and NaN are above all others.
  for_each_block(args.depth, row, [&](int64_t start, Vec(&block)[kBlockVectors]) {
#pragma GCC unroll 16
    for (int i = 0; i < kBlockVectors; ++i) {
      const int64_t k = start + i * kLanes;
      shifts[i % 2] = multiply_add(block[i], load_all(centres + k), shifts[i % 2]);
      block[i] *= load_all(factors + k);
    }
    rotate(block);
#pragma GCC unroll 16
    for (int i = 0; i < kBlockVectors; ++i) {
      store_all(rotated + start + i * kLanes, block[i]);
      bits = larger_word(bits, word_of(magnitude(block[i])));
    }
  });
  const float largest = max_lanes(from_word(smaller_word(bits, word_of(splat(kInfinity)))));
  ByteRow head{__builtin_nanf(""), sum_lanes(shifts[0] + shifts[1])};
  if (largest < kInfinity) {
    constexpr float kLeast = 1e-36f;  // whose inverse is still a float
    const float most = largest > kLeast ? largest : kLeast;
    head.scale = most / 127;
    write_words(rotated, padded, 127 / most, head, out + kHeadBytes);
  } else {
    __builtin_memset(out + kHeadBytes, 0, padded);
  }
  __builtin_memcpy(out, &head, sizeof head);
}

// `row(i, lanes)` gives the values of row number `index`.
template <class Row>
FUSED_INLINE void round_row(const Args& args, int64_t index, Row row) {
  if (args.balance) {
    for (int64_t slot = 0; slot < args.slots; ++slot) {
      const float* const factors = args.balance + 2 * slot * round_up(args.depth, kBlock);
      char* const out = args.rounded + (index * args.slots + slot) * slot_size(args.depth);
      if (factors[0] != 0) round_to_bytes(args, factors, row, out);
    }
    return;
  }
  BFloat16* const out =
      reinterpret_cast<BFloat16*>(args.rounded + index * half_row_size(args.depth));
  for_each_block(args.depth, row, [&](int64_t start, Vec(&block)[kBlockVectors]) {
#pragma GCC unroll 16
    for (int i = 0; i < kBlockVectors; ++i) store_all(out + start + i * kLanes, block[i]);
  });
}

FUSED_HOT inline void round_rows(const Args& args, int64_t begin, int64_t end) {
  for (int64_t index = begin; index < end; ++index) {
    const float* const values = args.values + index * args.values_stride;
    round_row(args, index, [=](int64_t i, auto lanes) { return load(values + i, lanes); });
  }
}

constexpr int64_t kParallelThreshold = 8192;

}  // namespace fused::rounding
