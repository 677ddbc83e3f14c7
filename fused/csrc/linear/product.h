// A linear layer on a packed weight. Weights rarely fit in cache, and with few rows the time to
// read them is as long as the arithmetic. So each block of the weight is fetched, evenly, while
// the block before it is in use. Bias and activation are applied while a tile is still in cache.
// A block in a narrow format is widened once for all the tiles that meet it.
#pragma once

#include "few_rows.h"
#include "small_weight.h"

namespace fused::linear {

// A block of x, a block of the weight and the next one share the second-level cache.
// Processors that stop at AVX2 have a smaller one, and their narrow tile needs more depth to repay
// setting it up.
constexpr int64_t kBlockTiles = kLanes == 8 ? 16 : 40, kBlockDepth = kLanes == 8 ? 768 : 384;
constexpr int64_t kParallelThreshold = 1 << 17;  // multiplications

// Some tiles of rows, against one panel.
struct Strip {
  const float* const* rows;  // the start in x of each row, from that of the first tile
  int64_t first_tile, end_tile, panel;
  bool more_follow;  // whether this thread goes on with the weights that lie next in memory
};

// Blocks of the depth are counted in these, so that none starts among the rows of one scale.
template <class Format>
constexpr int64_t kDepthUnit = Format::kIsScaled ? kFormatBlock : 1;

template <class Format>
void multiply_strip(const Args& args, const EvenParts& tiles, const EvenParts& blocks,
                    Strip strip) {
  constexpr int64_t kLinesPerUnroll = divide_up(kUnroll * Format::kRowBytes, kCacheLine);
  alignas(kCacheLine) float room[std::is_same_v<Format, Plain<float>> ? 1 : kBlockDepth * kPanel];
  const Weight<Format> weight(args.packed, args.segments * args.run, args.columns);
  const int64_t column = strip.panel * kPanel, first_row = tiles.begin(strip.first_tile);
  const int64_t count = strip.end_tile - strip.first_tile;
  TileProduct tile;
  tile.width = min(kPanel, args.columns - column);
  tile.out_stride = args.columns;
  for (int64_t segment = 0; segment < args.segments; ++segment) {
    for (int64_t block = 0; block < blocks.parts; ++block) {
      const bool is_first = segment == 0 && block == 0;
      const bool is_last = segment == args.segments - 1 && block == blocks.parts - 1;
      const int64_t begin = blocks.begin(block) * kDepthUnit<Format>;
      const int64_t offset = segment * args.x_segment + begin, k = segment * args.run + begin;
      tile.depth = min(blocks.size(block) * kDepthUnit<Format>, args.run - begin);
      tile.panel = weight.widened(strip.panel, k, tile.depth, room);
      tile.ahead = uintptr_t(weight.block(strip.panel, k + tile.depth));
      int64_t owed = count - 1;  // in lines, times count
      for (int64_t index = strip.first_tile; index < strip.end_tile; ++index) {
        const int64_t row = tiles.begin(index), rows = tiles.size(index);
        for (int r = 0; r < rows; ++r) tile.rows[r] = strip.rows[row - first_row + r] + offset;
        tile.out = args.out + row * args.columns + column;
        tile.start = !is_first ? tile.out : args.bias ? args.bias + column : nullptr;
        tile.start_stride = is_first ? 0 : args.columns;
        for (owed += kLinesPerUnroll, tile.streams = 0; owed >= count; owed -= count) {
          ++tile.streams;
        }
        if (is_last && !strip.more_follow) tile.streams = 0;
        for (int r = 0; r < rows; ++r) {
          for (int64_t i = 0; i < kPanel; i += kCacheLine / sizeof(float)) {
            prefetch(tile.out, r * args.columns + i);
          }
        }
        multiply(tile, rows);
        tile.ahead += tile.streams * tile.stream_bytes();
        if (is_last && args.activation != kScale) {
          kActivations[args.activation](tile.out, tile.out, rows, tile.width, args.columns);
        }
      }
    }
  }
}

template <class Format>
void product(const Args args, const Context& context) {
  constexpr int64_t kUnit = kDepthUnit<Format>;
  const EvenParts tiles(args.outer * args.middle * args.inner, kTileRows);
  const EvenParts blocks(divide_up(args.run, kUnit), kBlockDepth / kUnit);
  const int64_t panels = divide_up(args.columns, kPanel);
  const int64_t work = kTileRows * kPanel * args.segments * args.run;
  const Workers workers(context, kParallelThreshold);
  const bool is_small = panels * work / kTileRows <= kSmallWeight;
  if constexpr (std::is_same_v<Format, Plain<float>>) {
    const bool is_shallow =
        args.segments * args.run <= kShallow && panels * work / kTileRows <= kShallowWeight;
    if ((is_small || is_shallow) && tiles.parts >= 2 * kFewestTiles) {
      return multiply_by_small_weight(args, tiles, workers, panels * work);
    }
  }
  if (tiles.parts == 1 && args.segments == 1 && !is_small) {
    return multiply_few_rows<Format>(args, tiles.size(0), workers);
  }
  // An item is a group of tiles against one panel, numbered by group and then panel. So threads
  // share out the weight when rows are few, and the rows when they are many.
  const int64_t threads = workers.threads_for(tiles.parts * panels, work);
  const EvenParts groups(tiles.parts, tiles_in_a_group(tiles.parts, panels, threads, kBlockTiles));
  for_items(workers, groups.parts * panels, groups.size(0) * work, [&](int64_t item, bool more) {
    const int64_t first = groups.begin(item / panels), end = first + groups.size(item / panels);
    const float* rows[kBlockTiles * kTileRows];
    find_rows(args, tiles.begin(first), tiles.begin(end), rows);
    multiply_strip<Format>(args, tiles, blocks, {rows, first, end, item % panels, more});
  });
}

}  // namespace fused::linear
