// A linear layer on a weight as torch stores it, as dot products along the depth. A library first
// copies the weight into a layout of its own, which with few rows takes as long as the product.
#include "../cpu/parallel.h"
#include "../simd/transpose.h"
#include "args.h"

namespace fused {
namespace {

// A tile's sums, its rows of x and one vector of the weight fill the registers.
constexpr int kRows = kLanes == 4 ? 5 : 3;
constexpr int kColumns = kLanes == 16 ? 8 : min(kLanes, 4);
// A tile's part of the weight stays in the first-level cache, and a block of x in the second.
constexpr int64_t kBlockDepth = 768, kBlockBytes = 512 << 10, kMaxBlockRows = 64 * kRows;
constexpr int64_t kParallelThreshold = 1 << 16;  // multiplications

// Memory to fetch meanwhile: adjacent streams, which advance by `step` for each vector of depth.
struct Ahead {
  uintptr_t address, end, stream_bytes, step;
  // Into the first-level cache, which has room when no other tile needs these weights.
  bool is_near;
};

template <class Weight>
struct Block {
  const Weight* columns[kColumns];
  int64_t depth;
};

template <int rows, class Weight>
FUSED_HOT void add_tile(const Element* x, int64_t x_stride, const Block<Weight>& shared,
                        Ahead& fetched, Vec* totals) {
  const Block<Weight> block = shared;
  Ahead ahead = fetched;
  Vec sums[rows][kColumns] = {};
  for_each_vector(block.depth, [&](int64_t k, auto lanes) {
    for (uintptr_t line = ahead.address; line < ahead.end; line += ahead.stream_bytes) {
      ahead.is_near ? prefetch((const char*)line, 0) : prefetch_far((const char*)line, 0);
    }
    ahead.address += ahead.step;
    Vec inputs[rows];
#pragma GCC unroll 8
    for (int r = 0; r < rows; ++r) inputs[r] = load(x + r * x_stride + k, lanes);
#pragma GCC unroll 8
    for (int c = 0; c < kColumns; ++c) {
      const Vec weights = in_register(load(block.columns[c] + k, lanes));
#pragma GCC unroll 8
      for (int r = 0; r < rows; ++r) sums[r][c] = multiply_add(inputs[r], weights, sums[r][c]);
    }
  });
  fetched = ahead;
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) totals[r] += sum_each(sums[r]);
}

template <int rows = kRows, class Weight>
FUSED_INLINE void add_rows(const Element* x, int64_t x_stride, int64_t count,
                           const Block<Weight>& block, Ahead& ahead, Vec* totals) {
  for (; count >= rows; count -= rows, x += rows * x_stride, totals += rows) {
    add_tile<rows>(x, x_stride, block, ahead, totals);
  }
  if constexpr (rows > 1) add_rows<rows - 1>(x, x_stride, count, block, ahead, totals);
}

FUSED_INLINE Block<float> widened(const Block<Element>& block, float (&to)[kColumns][kBlockDepth]) {
  Block<float> wide{{}, block.depth};
  for (int c = 0; c < kColumns; ++c) {
    for_each_vector(block.depth, [&](int64_t k, auto lanes) {
      store_all(to[c] + k, load(block.columns[c] + k, lanes));
    });
    wide.columns[c] = to[c];
  }
  return wide;
}

// Some rows of x against one tile's columns, while the next tile's weights are fetched.
void multiply_strip(const Args& args, int64_t row, int64_t rows, int64_t column) {
  const int64_t depth = args.depth, width = min(kColumns, args.columns - column);
  const Element* const weight = args.weight + column * depth;
  const int64_t tiles = divide_up(rows, kRows);
  const uintptr_t next = uintptr_t(weight + width * depth),
                  bytes = kColumns * depth * sizeof(Element);
  const int64_t bytes_per_step = divide_up(kColumns * kLanes * sizeof(Element), tiles);
  const int64_t streams = divide_up(bytes_per_step, kCacheLine);
  Ahead ahead{next, next + bytes, uintptr_t(divide_up(bytes, streams)),
              uintptr_t(divide_up(bytes_per_step, streams)), tiles == 1};
  Vec totals[kMaxBlockRows];
  for (int64_t r = 0; r < rows; ++r) totals[r] = Vec{};
  const int64_t step = round_up(divide_up(depth, divide_up(depth, kBlockDepth)), kLanes);
  for (int64_t k = 0; k < depth; k += step) {
    Block<Element> block{{}, min(step, depth - k)};
    for (int c = 0; c < kColumns; ++c) block.columns[c] = weight + min(c, width - 1) * depth + k;
    const Element* const x = args.x + row * args.x_stride + k;
    if (!std::is_same_v<Element, float> && tiles > 2) {
      alignas(kCacheLine) float wide[kColumns][kBlockDepth];
      add_rows(x, args.x_stride, rows, widened(block, wide), ahead, totals);
    } else {
      add_rows(x, args.x_stride, rows, block, ahead, totals);
    }
  }
  const FirstLanes lanes{int(width)};
  for (int64_t r = 0; r < rows; ++r) {
    const float* const parts = reinterpret_cast<const float*>(totals + r);
    Vec sum = totals[r];
    for (int i = kColumns; i < kLanes; i += kColumns) sum += load(parts + i, lanes);
    store(args.out + (row + r) * args.columns + column, sum, lanes);
  }
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* shared, const Context* context) {
  const Args args = *shared;
  const int64_t fit = kBlockBytes / (args.depth * sizeof(Element));
  const int64_t blocks = divide_up(args.rows, min(kMaxBlockRows, max(fit, kRows)));
  const int64_t block_rows = round_up(divide_up(args.rows, blocks), kRows);
  const int64_t strips = divide_up(args.columns, kColumns);
  const int64_t work = min(args.rows, block_rows) * kColumns * args.depth;
  Workers(*context, kParallelThreshold)
      .for_ranges(divide_up(args.rows, block_rows) * strips, work, [&](int64_t i, int64_t end) {
        for (; i < end; ++i) {
          const int64_t row = i / strips * block_rows;
          multiply_strip(args, row, min(block_rows, args.rows - row), i % strips * kColumns);
        }
      });
  return nullptr;
}

}  // namespace fused
