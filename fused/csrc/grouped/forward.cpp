// A grouped or dilated convolution. Each tap of its window is a short run of x, so unlike in
// linear/ a tile's sums stay in registers from one run to the next.
#include "../cpu/parallel.h"
#include "../linear/activation.h"
#include "../linear/tile.h"
#include "args.h"

namespace fused::grouped {
namespace {

constexpr int64_t kChunk = 8 * kTileRows;        // pixels that meet a panel while it is in cache
constexpr int64_t kParallelThreshold = 1 << 17;  // multiplications

template <int rows, int vectors>
FUSED_HOT void convolve_tile(const Args& args, const TileProduct& tile) {
  Vec sums[rows][vectors];
  const float* row[rows];
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) {
    row[r] = tile.rows[r];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) sums[r][v] = Vec{};
  }
  const float* panel = tile.panel;
  for (int64_t i = 0; i < args.size_y; ++i) {
    for (int64_t j = 0; j < args.size_x; ++j) {
      const int64_t tap = (i * args.dilation_y * args.width + j * args.dilation_x) * args.channels;
#pragma GCC unroll 1
      for (int64_t k = tap; k < tap + tile.depth; ++k, panel += kPanel)
        add_step(sums, row, k, panel);
    }
  }
  finish_tile(tile, sums);
}

const float* window_of(const Args& args, int64_t pixel) {
  const int64_t line = pixel / args.out_width;
  const int64_t y = line / args.out_height * args.height + line % args.out_height * args.step_y;
  return args.x + (y * args.width + pixel % args.out_width * args.step_x) * args.channels;
}

void convolve_chunk(const Args& args, const float* const* windows, int64_t first, int64_t pixels,
                    int64_t panel) {
  const int64_t own_columns = args.columns / args.groups, panels = divide_up(own_columns, kPanel);
  const int64_t group = panel / panels, column = group * own_columns + panel % panels * kPanel;
  TileProduct tile{};
  tile.depth = args.channels / args.groups;
  tile.panel = args.packed + panel * args.size_y * args.size_x * tile.depth * kPanel;
  tile.width = min(kPanel, (group + 1) * own_columns - column);
  tile.start = args.bias ? args.bias + column : nullptr;
  tile.out_stride = args.columns;
  for (int64_t row = 0; row < pixels; row += kTileRows) {
    const int64_t count = min(kTileRows, pixels - row);
    for (int r = 0; r < count; ++r) tile.rows[r] = windows[row + r] + group * tile.depth;
    tile.out = args.out + (first + row) * args.columns + column;
    with_tile_size(count, tile.width,
                   [&](auto rows, auto vectors) { convolve_tile<rows(), vectors()>(args, tile); });
    if (args.activation != kScale) {
      kActivations[args.activation](tile.out, tile.out, count, tile.width, args.columns);
    }
  }
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* shared, const Context* context) {
  const Args args = *shared;
  const EvenParts chunks(args.images * args.out_height * args.out_width, kChunk);
  const int64_t panels = args.groups * divide_up(args.columns / args.groups, kPanel);
  const int64_t depth = args.size_y * args.size_x * args.channels / args.groups;
  const Workers workers(*context, kParallelThreshold);
  const int64_t work = chunks.size(0) * kPanel * depth;
  workers.for_ranges(chunks.parts * panels, work, [&](int64_t begin, int64_t end) {
    const float* windows[kChunk];
    for (int64_t item = begin; item < end; ++item) {
      const int64_t first = chunks.begin(item / panels), pixels = chunks.size(item / panels);
      if (item == begin || item % panels == 0) {
        for (int64_t i = 0; i < pixels; ++i) windows[i] = window_of(args, first + i);
      }
      convolve_chunk(args, windows, first, pixels, item % panels);
    }
  });
  return nullptr;
}

}  // namespace fused::grouped
