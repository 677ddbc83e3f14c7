// The arguments of a generated kernel, and how its work is divided.
//
// The generated source first defines:
//   kTensors, kAxes, kSpans, kNumbers   the lengths of the arrays in Args
//   kKept                               rows of floats that one sweep leaves for a later one
//   kCost                               about how many instructions an element takes
//   kCutsRows                           whether pieces of a row can be computed apart
//   kHasFloat32                         for a CPU: whether any tensor is of that type
//   kReadsPlainBFloat16                 for a CPU: whether sweeps read only bfloat16s without gaps
//   kSweptBytes                         for CUDA: each tensor's element size, or 0 if unswept
//   Totals                              the outputs that are sums over rows
#pragma once

namespace fused {

// Every tensor is a set of rows, which kAxes outer axes enumerate. A stride is 0 along an axis that
// a tensor lacks. Written by formula/walk.py.
struct Args {
  void* tensors[kTensors];
  int64_t strides[kTensors][kAxes];
  int64_t sizes[kAxes];
  int64_t spans[kSpans];  // offsets and lengths along a row; the first is the widest row's length
  int64_t keeps_in_workspace;  // whether the kept rows are too wide for a CPU's stack
  double numbers[kNumbers];
};

// Some rows that follow each other along the last outer axis, or one piece of each of them.
struct Item {
  int64_t offsets[kTensors];  // of its first row in each tensor
  int64_t rows, width;
  int64_t column;            // where its piece starts
  int64_t block_of_columns;  // its row of a ColumnTotal's parts
  int64_t first_part;        // its first row's place in a RowTotal's parts
};

// The division follows from the shapes alone, so sums do not depend on the number of threads.
struct Division {
  int64_t block, blocks;  // rows in an item, and items along the last outer axis
  int64_t piece, pieces;  // the same along a row
  int64_t stacks;         // the product of the other outer axes

  static Division of(const Args& args, int64_t block, int64_t piece) {
    int64_t stacks = 1;
    for (int axis = 0; axis < kAxes - 1; ++axis) stacks *= args.sizes[axis];
    if (!Totals::can_share_rows(args)) block = 1;
    return {block, divide_up(args.sizes[kAxes - 1], block), piece, divide_up(args.spans[0], piece),
            stacks};
  }

  FUSED_ANYWHERE int64_t items() const { return stacks * blocks * pieces; }

  FUSED_INLINE Item item(const Args& args, int64_t number) const {
    const int64_t column = number % pieces * piece, run = number / pieces;
    const int64_t first = run % blocks * block, stack = run / blocks;
    const int64_t length = args.sizes[kAxes - 1], width = args.spans[0] - column;
    Item item;
    item.rows = length - first < block ? length - first : block;
    item.width = width < piece ? width : piece;
    item.column = column;
    item.block_of_columns = run;
    item.first_part = (stack * length + first) * pieces + number % pieces;
    for (int k = 0; k < kTensors; ++k) item.offsets[k] = first * args.strides[k][kAxes - 1];
    int64_t rest = stack;
    for (int axis = kAxes - 2; axis >= 0; --axis) {
      const int64_t index = rest % args.sizes[axis];
      rest /= args.sizes[axis];
      for (int k = 0; k < kTensors; ++k) item.offsets[k] += index * args.strides[k][axis];
    }
    return item;
  }
};

// A total's parts: a float32 tensor of `lengths` and `inner` in the workspace. It is summed along
// each outer axis on which the output's stride is 0, and for a RowTotal along `inner` too.
struct Parts {
  int64_t lengths[kAxes], strides[kAxes], inner;
  int64_t results = 1, terms = 1;  // rows of the output, and rows of parts in each

  Parts(const Args& args, const Division& division, int tensor, int span)
      : inner(span < 0 ? division.pieces : args.spans[span]) {
    for (int axis = 0; axis < kAxes; ++axis) {
      lengths[axis] = axis == kAxes - 1 && span >= 0 ? division.blocks : args.sizes[axis];
      strides[axis] = args.strides[tensor][axis];
      (strides[axis] ? results : terms) *= lengths[axis];
    }
  }

  int64_t floats() const { return round_up(results * terms * inner, 16); }

  FUSED_INLINE int64_t offset_of_result(int64_t result) const {
    int64_t offset = 0;
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      if (!strides[axis]) continue;
      offset += result % lengths[axis] * strides[axis];
      result /= lengths[axis];
    }
    return offset;
  }

  FUSED_INLINE int64_t offset_of_term(int64_t result, int64_t term) const {
    int64_t offset = 0, step = inner;
    for (int axis = kAxes - 1; axis >= 0; step *= lengths[axis--]) {
      int64_t& rest = strides[axis] ? result : term;
      if (rest == 0) continue;
      offset += rest % lengths[axis] * step;
      rest /= lengths[axis];
    }
    return offset;
  }
};

// Where each total's parts are, by the number of its tensor.
struct Scratch {
  float* parts[kTensors];
};

// Lays the parts out from `start` on, if that is not null. Returns how many floats they take.
inline int64_t place_parts(const Args& args, const Division& division, float* start,
                           Scratch& scratch) {
  int64_t floats = 0;
  Totals::each([&](auto total) {
    if (start) scratch.parts[total.kTensor] = start + floats;
    floats += Parts(args, division, total.kTensor, total.kSpan).floats();
  });
  return floats;
}

}  // namespace fused
