// A linear layer whose operands are both narrow. A panel of the weight has a word for each column
// and each few inputs. A tile sums the whole depth in registers, and fetches its share of the next
// panel meanwhile.
//
// A Format has the type of its Sums, the sizes of its rows and panels, and the arithmetic.
#pragma once

#include "../cpu/stealing.h"
#include "../linear/activation.h"
#include "../linear/tile.h"
#include "../rounding/format.h"
#include "../simd/dots.h"
#include "args.h"

namespace fused::narrow_linear {

constexpr int64_t kStepBytes = kPanel * 4;  // of a panel, for each word of a row
constexpr int64_t kLinesPerUnroll = divide_up(kUnroll * kStepBytes, kCacheLine);
// A group of rows stays in the second-level cache while the panels pass.
constexpr int64_t kGroupBytes = 256 << 10;
constexpr int64_t kParallelThreshold = 1 << 18;  // multiplications

struct Tile {
  const char* rows;
  int64_t row_bytes, words;
  const char* panel;
  int64_t width;      // the panel's columns that are in use
  const float* bias;  // a whole panel's
  float* out;
  int64_t out_stride;
  uintptr_t ahead;  // as in linear/tile.h
  int64_t streams;

  int64_t stream_bytes() const { return uint64_t(words) / kUnroll * kCacheLine; }
};

template <class Format, int rows>
FUSED_HOT void multiply_tile(const Tile& tile) {
  typename Format::Sums sums[rows][kTileVectors] = {};
  const char* row[rows];
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) row[r] = tile.rows + r * tile.row_bytes;
  const char* weights = tile.panel + Format::kPanelHead;
  const int64_t stream = tile.stream_bytes(), end = Format::kRowHead + 4 * tile.words;
  const uintptr_t fetch_end = tile.ahead + tile.streams * stream;
  uintptr_t ahead = tile.ahead;
  for (int64_t k = Format::kRowHead; k < end; k += 4 * kUnroll, ahead += kCacheLine) {
    for (uintptr_t line = ahead; line < fetch_end; line += stream) {
      __builtin_prefetch((const void*)line, 0, 2);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kUnroll; ++i, weights += kStepBytes) {
      Word column[kTileVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) column[v] = load_words(weights + v * sizeof(Word));
#pragma GCC unroll 8
      for (int r = 0; r < rows; ++r) {
        const Word x = load_multiplier(row[r] + k + 4 * i);
#pragma GCC unroll 4
        for (int v = 0; v < kTileVectors; ++v) {
          sums[r][v] = in_register(Format::add_products(sums[r][v], column[v], x));
        }
      }
    }
  }
  float partial[rows * kPanel];
  const bool is_whole = tile.width == kPanel;
  float* const out = is_whole ? tile.out : partial;
  const int64_t stride = is_whole ? tile.out_stride : kPanel;
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) Format::finish(tile, row[r], sums[r], out + r * stride);
  for (int r = 0; r < rows && !is_whole; ++r) {
    __builtin_memcpy(tile.out + r * tile.out_stride, partial + r * kPanel, 4 * tile.width);
  }
}

// Some tiles of rows against one panel. With `more_follow`, the next panel is likely to be next.
template <class Format>
void multiply_strip(const Args& args, const EvenParts& tiles, int64_t first, int64_t count,
                    int64_t panel, bool more_follow) {
  Tile tile;
  tile.row_bytes = Format::row_bytes(args.depth);
  tile.words = round_up(args.depth, rounding::kBlock) / Format::kPerWord;
  const int64_t panel_bytes = Format::kPanelHead + tile.words * kStepBytes;
  const int64_t column = panel * kPanel;
  tile.panel = args.packed + panel * panel_bytes;
  tile.width = min(kPanel, args.columns - column);
  float bias[kPanel] = {};
  for_each_vector(args.bias ? tile.width : 0, [&](int64_t i, auto lanes) {
    store_all(bias + i, load(args.bias + column + i, lanes));
  });
  tile.bias = bias;
  tile.out_stride = args.columns;
  for (int64_t line = 0; line < Format::kPanelHead; line += kCacheLine) {
    prefetch_far(tile.panel, panel_bytes + line);
  }
  tile.ahead = uintptr_t(tile.panel) + panel_bytes + Format::kPanelHead;
  int64_t owed = count - 1;  // in lines, times count
  for (int64_t index = first; index < first + count; ++index) {
    const int64_t row = tiles.begin(index), rows = tiles.size(index);
    tile.rows = args.rounded + row * tile.row_bytes;
    tile.out = args.out + row * args.columns + column;
    for (owed += kLinesPerUnroll, tile.streams = 0; owed >= count; owed -= count) ++tile.streams;
    if (!more_follow) tile.streams = 0;
    for (int r = 0; r < rows; ++r) {
      for (int64_t i = 0; i < kPanel; i += kCacheLine / sizeof(float)) {
        prefetch(tile.out, r * args.columns + i);
      }
    }
    with_tile_size<Format::kRows, 1>(rows, kLanes,
                                     [&](auto size, auto) { multiply_tile<Format, size()>(tile); });
    tile.ahead += tile.streams * tile.stream_bytes();
    if (args.activation != kScale) {
      kActivations[args.activation](tile.out, tile.out, rows, tile.width, args.columns);
    }
  }
}

template <class Format>
void product(const Args args, const Context& context) {
  const EvenParts tiles(args.rows, Format::kRows);
  const int64_t panels = divide_up(args.columns, kPanel);
  const int64_t work = Format::kRows * kPanel * args.depth;
  const Workers workers(context, kParallelThreshold);
  const int64_t threads = workers.threads_for(tiles.parts * panels, work);
  const int64_t fitting = kGroupBytes * Format::kPerWord / (4 * Format::kRows * args.depth);
  const EvenParts groups(tiles.parts, tiles_in_a_group(tiles.parts, panels, threads, fitting));
  for_items(workers, groups.parts * panels, groups.size(0) * work, [&](int64_t item, bool more) {
    const int64_t group = item / panels;
    multiply_strip<Format>(args, tiles, groups.begin(group), groups.size(group), item % panels,
                           more);
  });
}

}  // namespace fused::narrow_linear
