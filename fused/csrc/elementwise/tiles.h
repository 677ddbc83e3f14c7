// Walks a range of the result as tiles: equal runs, a constant stride apart in each operand.
#pragma once

#include "../cpu/parallel.h"
#include "../simd/math.h"
#include "formulas.h"

namespace fused {

struct Tile {
  const Element* x;  // at the tile's first element
  const Element* y;
  int64_t offset;  // of that element in the result
  int64_t rows, width;
};

template <class Body>
void for_each_tile(const Args& args, int64_t begin, int64_t end, Body body) {
  while (begin < end) {
    const int64_t row = begin / args.inner, column = begin % args.inner;
    const int64_t outer = row / args.middle, middle = row % args.middle;
    const int64_t width = min(args.inner - column, end - begin);
    const int64_t rows = width < args.inner ? 1 : min(args.middle - middle, (end - begin) / width);
    body(Tile{args.x + outer * args.x_outer + middle * args.x_middle + column * args.x_inner,
              args.y + outer * args.y_outer + middle * args.y_middle + column * args.y_inner, begin,
              rows, width});
    begin += rows * width;
  }
}

// One row of an operand. If it is broadcast along the row, its value is repeated in `spare` and
// the index is masked to 0, so that one loop serves both kinds.
class OperandRow {
 public:
  FUSED_INLINE OperandRow(const Element* data, int64_t stride, Element* spare)
      : data_(stride ? data : spare), mask_(-stride) {
    if (!stride) store_all(spare, splat(load_one(data)));
  }
  template <class Lanes>
  FUSED_INLINE Vec at(int64_t i, Lanes lanes) const {
    return load(data_ + (i & mask_), lanes);
  }
  // A long formula fills the core's window, so that it cannot run ahead to the next loads itself.
  FUSED_INLINE void fetch_ahead_of(int64_t i) const {
    constexpr int64_t kLine = 64 / sizeof(Element), kAhead = 128 * kLine;
    for (int64_t k = 0; k < kChains * kLanes; k += kLine) prefetch(data_, (i + kAhead + k) & mask_);
  }

 private:
  const Element* data_;
  int64_t mask_;
};

// Calls body(offset, x, y) on each row of a tile.
template <class F, class Body>
FUSED_INLINE void for_each_row(const Args& args, Tile tile, Body body) {
  const int64_t x_middle = args.x_middle, x_inner = args.x_inner, y_middle = args.y_middle;
  const int64_t y_inner = F::kReadsY ? args.y_inner : 1;
  Element x_spare[kLanes], y_spare[kLanes];
  for (int64_t row = 0; row < tile.rows; ++row) {
    const OperandRow x(tile.x + row * x_middle, x_inner, x_spare);
    const OperandRow y(tile.y + row * y_middle, y_inner, y_spare);
    body(tile.offset + row * tile.width, x, F::kReadsY ? y : x);
  }
}

// Calls body(begin, end) on ranges of the result that start on a cache line.
template <class Body>
void for_result_ranges(const Workers& workers, const Args& args, Body body) {
  constexpr int64_t kBlock = 64;
  const int64_t size = args.outer * args.middle * args.inner;
  workers.for_ranges(divide_up(size, kBlock), kBlock, [&](int64_t begin, int64_t end) {
    body(begin * kBlock, min(size, end * kBlock));
  });
}

}  // namespace fused
