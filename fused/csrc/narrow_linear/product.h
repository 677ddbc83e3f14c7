// A linear layer whose operands are both narrow. As in linear/product.h, each panel is fetched
// while the one before it is in use, and very few rows read several panels at once, from far apart.
#pragma once

#include "../cpu/stealing.h"
#include "tile.h"

namespace fused::narrow_linear {

// A group of rows stays in the second-level cache while the panels pass.
constexpr int64_t kGroupBytes = 256 << 10;
constexpr int64_t kParallelThreshold = 1 << 18;  // multiplications
constexpr int kVeryFewRows = 3;                  // Their sums for two panels fit in the registers.

inline void activate_columns(const Args& args, float* out, int64_t rows, int64_t width) {
  if (args.activation != kScale) kActivations[args.activation](out, out, rows, width, args.columns);
}

// Panels `item`, `item + items` and so on. Where those have run out, the last is read again.
template <class Format, int rows, int streams>
FUSED_HOT void multiply_streams(const Args& args, int64_t item, int64_t items) {
  constexpr int64_t kBytesAhead = 384;
  const int64_t panels = divide_up(args.columns, kPanel);
  Panel<Format> panel[streams];
  const char *weights[streams], *row[streams][rows];
  for (int s = 0; s < streams; ++s) {
    panel[s] = Panel<Format>(args, min(item + s * items, panels - 1));
    weights[s] = panel[s].weights();
    for (int r = 0; r < rows; ++r) row[s][r] = panel[s].rows + r * args.row_bytes;
    for (int64_t line = 0; line < Format::kPanelHead; line += kCacheLine) {
      prefetch(weights[s], kBytesAhead - kCacheLine - line);  // The loop's fetching skips these.
    }
  }
  typename Format::Sums sums[streams][rows][kTileVectors] = {};
  for (int64_t word = 0, words = panel[0].words; word < words; ++word) {
#pragma GCC unroll 8
    for (int s = 0; s < streams; ++s) {
#pragma GCC unroll 4
      for (int64_t line = 0; line < kStepBytes; line += kCacheLine) {
        prefetch(weights[s], word * kStepBytes + line + kBytesAhead);
      }
      add_word<Format>(sums[s], row[s], 4 * word, weights[s] + word * kStepBytes);
    }
  }
#pragma GCC unroll 8
  for (int s = 0; s < streams; ++s) {
    if (item + s * items >= panels) break;
    finish(panel[s], sums[s], row[s], args.out + panel[s].column, args.columns);
    activate_columns(args, args.out + panel[s].column, rows, panel[s].width);
  }
}

template <class Format, int rows>
void multiply_very_few_rows(const Args& args, const Workers& workers) {
  constexpr int kStreams = max(2, 8 / (rows * kTileVectors));
  const int64_t items = divide_up(args.columns, kPanel * kStreams);
  const int64_t work = Format::kRows * kStreams * kPanel * args.depth;
  for_items(workers, items, work, [&](int64_t item, bool) {
    multiply_streams<Format, rows, kStreams>(args, item, items);
  });
}

// Some tiles of rows against one panel. With `more_follow`, the next panel is likely to be next.
template <class Format>
void multiply_strip(const Args& args, const EvenParts& tiles, int64_t first, int64_t count,
                    const Panel<Format>& panel, bool more_follow) {
  constexpr int64_t kLinesPerUnroll = divide_up(kUnroll * kStepBytes, kCacheLine);
  for (int64_t line = 0; line < Format::kPanelHead; line += kCacheLine) {
    prefetch_far(panel.head, panel.bytes() + line);
  }
  Fetch fetch{uintptr_t(panel.weights()) + panel.bytes(), 0, panel.words / kUnroll * kCacheLine};
  int64_t owed = count - 1;  // in lines, times count
  for (int64_t index = first; index < first + count; ++index) {
    const int64_t row = tiles.begin(index), rows = tiles.size(index);
    float* const out = args.out + row * args.columns + panel.column;
    for (owed += kLinesPerUnroll, fetch.streams = 0; owed >= count; owed -= count) ++fetch.streams;
    if (!more_follow) fetch.streams = 0;
    for (int r = 0; r < rows; ++r) {
      for (int64_t i = 0; i < kPanel; i += kCacheLine / sizeof(float)) {
        prefetch(out, r * args.columns + i);
      }
    }
    with_tile_size<Format::kRows, 1>(rows, kLanes, [&](auto size, auto) {
      multiply_tile<Format, size()>(panel, panel.rows + row * panel.row_bytes, out, args.columns,
                                    fetch);
    });
    fetch.start += fetch.streams * fetch.stream_bytes;
    activate_columns(args, out, rows, panel.width);
  }
}

template <class Format>
void product(const Args args, const Context& context) {
  const Workers workers(context, kParallelThreshold);
  if (args.rows <= kVeryFewRows) {
    return with_tile_size<kVeryFewRows, 1>(args.rows, kLanes, [&](auto rows, auto) {
      multiply_very_few_rows<Format, rows()>(args, workers);
    });
  }
  const EvenParts tiles(args.rows, Format::kRows);
  const int64_t panels = divide_up(args.columns, kPanel);
  const int64_t work = Format::kRows * kPanel * args.depth;
  const int64_t threads = workers.threads_for(tiles.parts * panels, work);
  const int64_t fitting = kGroupBytes * Format::kPerWord / (4 * Format::kRows * args.depth);
  const EvenParts groups(tiles.parts, tiles_in_a_group(tiles.parts, panels, threads, fitting));
  for_items(workers, groups.parts * panels, groups.size(0) * work, [&](int64_t item, bool more) {
    const int64_t group = item / panels;
    const Panel<Format> panel(args, item % panels);
    multiply_strip(args, tiles, groups.begin(group), groups.size(group), panel, more);
  });
}

}  // namespace fused::narrow_linear
