// A float32 weight that stays in the first-level cache needs no fetching, and its tiles are so
// short that setting one up costs as much as its arithmetic. So a tile of rows meets every panel in
// turn, which also writes the result front to back.
#pragma once

#include "../cpu/stealing.h"
#include "activation.h"
#include "rows.h"
#include "tile.h"

namespace fused::linear {

constexpr int64_t kSmallWeight = 6 << 10;  // elements
// So it is with a weight of this depth, as long as it stays in the second-level cache.
constexpr int64_t kShallow = 160, kShallowWeight = 64 << 10;

template <int rows>
FUSED_HOT void multiply_all_panels(const Args& args, const float* const* starts, float* out) {
  const Epilogue epilogue(args.activation);
  TileProduct tile{};
  const float* row[rows];
  for (int r = 0; r < rows; ++r) row[r] = starts[r];
  tile.out_stride = args.columns;
  const float* panel = static_cast<const float*>(args.packed);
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
        for (int64_t k = first; k < first + run; ++k, panel += kPanel) {
          add_step(sums, row, k, panel);
        }
      }
      finish_tile(tile, sums, epilogue.ceiling);
    });
  }
  epilogue.after_storing(out, 1, rows * args.columns, 0);
}

// `work` is a tile's multiplications.
inline void multiply_by_small_weight(const Args& args, const EvenParts& tiles,
                                     const Workers& workers, int64_t work) {
  constexpr int64_t kGroup = 8;
  const EvenParts groups(tiles.parts, kGroup);
  for_items(workers, groups.parts, groups.size(0) * work, [&](int64_t group, bool) {
    const int64_t first = groups.begin(group), end = first + groups.size(group);
    const float* rows[kGroup * kTileRows];
    find_rows(args, tiles.begin(first), tiles.begin(end), rows);
    for (int64_t index = first; index < end; ++index) {
      const int64_t row = tiles.begin(index);
      with_tile_size<kTileRows, 1>(tiles.size(index), kLanes, [&](auto count, auto) {
        multiply_all_panels<count()>(args, rows + (row - tiles.begin(first)),
                                     args.out + row * args.columns);
      });
    }
  });
}

}  // namespace fused::linear
