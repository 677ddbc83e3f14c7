// A linear layer on a packed weight. Weights rarely fit in cache, and with few rows the time to
// read them is as long as the arithmetic. So each block of the weight is fetched, evenly, while
// the block before it is in use. Bias and activation are applied while a tile is still in cache.
#include "../cpu/stealing.h"
#include "activation.h"
#include "args.h"
#include "tile.h"

namespace fused::linear {
namespace {

// A block of x, a block of the weight and the next one share the second-level cache.
constexpr int64_t kBlockTiles = 40, kBlockDepth = 384;
// With fewer tiles in a group, reading the weight again for each costs more than an idle thread.
constexpr int64_t kFewestTiles = 8, kItemsPerThread = 8;
constexpr int64_t kSmallWeight = 6 << 10;        // floats
constexpr int64_t kParallelThreshold = 1 << 17;  // multiplications

// Some tiles of rows, against one panel.
struct Strip {
  const float* const* rows;  // the start in x of each row, from that of the first tile
  int64_t first_tile, end_tile, panel;
  bool more_follow;  // whether this thread goes on with the weights that lie next in memory
};

void multiply_strip(const Args& args, const EvenParts& tiles, const EvenParts& blocks,
                    Strip strip) {
  constexpr int64_t kLinesPerUnroll = divide_up(kUnroll * kPanel * sizeof(float), kCacheLine);
  const int64_t column = strip.panel * kPanel, first_row = tiles.begin(strip.first_tile);
  const int64_t count = strip.end_tile - strip.first_tile;
  const Epilogue epilogue(args.activation);
  TileProduct tile;
  tile.panel = args.packed + column * args.segments * args.run;
  tile.width = min(kPanel, args.columns - column);
  tile.out_stride = args.columns;
  for (int64_t segment = 0; segment < args.segments; ++segment) {
    for (int64_t block = 0; block < blocks.parts; ++block, tile.panel += tile.depth * kPanel) {
      const bool is_first = segment == 0 && block == 0;
      const bool is_last = segment == args.segments - 1 && block == blocks.parts - 1;
      const int64_t offset = segment * args.x_segment + blocks.begin(block);
      tile.depth = blocks.size(block);
      tile.ceiling = is_last ? epilogue.ceiling : 0;
      tile.ahead = uintptr_t(tile.panel + tile.depth * kPanel);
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
        if (is_last) epilogue.after_storing(tile.out, rows, tile.width, args.columns);
      }
    }
  }
}

// A weight that stays in the first-level cache needs no fetching, and its tiles are so short that
// setting one up costs as much as its arithmetic. So a tile of rows meets every panel in turn,
// which also writes the result front to back.
template <int rows>
FUSED_HOT void multiply_by_small_weight(const Args& args, const float* const* starts, float* out) {
  const Epilogue epilogue(args.activation);
  TileProduct tile{};
  const float* row[rows];
  for (int r = 0; r < rows; ++r) row[r] = starts[r];
  tile.out_stride = args.columns;
  tile.ceiling = epilogue.ceiling;
  const float* panel = args.packed;
  const int64_t segments = args.segments, run = args.run, next_segment = args.x_segment;
  for (int64_t column = 0; column < tile.out_stride; column += kPanel) {
    tile.width = min(kPanel, tile.out_stride - column);
    tile.start = args.bias ? args.bias + column : nullptr;
    tile.out = out + column;
    with_tile_size<1>(1, tile.width, [&](auto, auto vectors) {
      Vec sums[rows][vectors()] = {};
      for (int64_t segment = 0; segment < segments; ++segment) {
        const int64_t first = segment * next_segment;
#pragma GCC unroll 2
        for (int64_t k = first; k < first + run; ++k, panel += kPanel)
          add_step(sums, row, k, panel);
      }
      finish_tile(tile, sums);
    });
  }
  epilogue.after_storing(out, 1, rows * args.columns, 0);
}

void find_rows(const Args& args, int64_t begin, int64_t end, const float** rows) {
  int64_t inner = begin % args.inner, line = begin / args.inner;
  for (int64_t row = begin; row < end; inner = 0, ++line) {
    const float* start =
        args.x + line / args.middle * args.x_outer + line % args.middle * args.x_middle;
    for (; inner < args.inner && row < end; ++inner, ++row) *rows++ = start + inner * args.x_inner;
  }
}

// As many as fit in cache, unless that leaves the threads too few items to share evenly.
int64_t tiles_in_a_group(int64_t tiles, int64_t panels, int64_t threads) {
  const bool is_even = panels % threads == 0 || panels >= kItemsPerThread * threads;
  const int64_t groups = is_even ? 1 : round_up(divide_up(kItemsPerThread * threads, panels), 2);
  return min(kBlockTiles, max(divide_up(tiles, groups), min(tiles, kFewestTiles)));
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* shared, const Context* context) {
  const Args args = *shared;
  const EvenParts tiles(args.outer * args.middle * args.inner, kTileRows);
  const EvenParts blocks(args.run, kBlockDepth);
  const int64_t panels = divide_up(args.columns, kPanel);
  const int64_t work = kTileRows * kPanel * args.segments * args.run;
  const Workers workers(*context, kParallelThreshold);
  if (panels * work / kTileRows <= kSmallWeight && tiles.parts >= 2 * kFewestTiles) {
    const EvenParts groups(tiles.parts, kFewestTiles);
    for_items(workers, groups.parts, groups.size(0) * panels * work, [&](int64_t group, bool) {
      const int64_t first = groups.begin(group), end = first + groups.size(group);
      const float* rows[kFewestTiles * kTileRows];
      find_rows(args, tiles.begin(first), tiles.begin(end), rows);
      for (int64_t index = first; index < end; ++index) {
        const int64_t row = tiles.begin(index);
        with_tile_size<kTileRows, 1>(tiles.size(index), kLanes, [&](auto count, auto) {
          multiply_by_small_weight<count()>(args, rows + (row - tiles.begin(first)),
                                            args.out + row * args.columns);
        });
      }
    });
    return nullptr;
  }
  // An item is a group of tiles against one panel, numbered by group and then panel. So threads
  // share out the weight when rows are few, and the rows when they are many.
  const int64_t threads = workers.threads_for(tiles.parts * panels, work);
  const EvenParts groups(tiles.parts, tiles_in_a_group(tiles.parts, panels, threads));
  for_items(workers, groups.parts * panels, groups.size(0) * work, [&](int64_t item, bool more) {
    const int64_t first = groups.begin(item / panels), end = first + groups.size(item / panels);
    const float* rows[kBlockTiles * kTileRows];
    find_rows(args, tiles.begin(first), tiles.begin(end), rows);
    multiply_strip(args, tiles, blocks, {rows, first, end, item % panels, more});
  });
  return nullptr;
}

}  // namespace fused::linear
