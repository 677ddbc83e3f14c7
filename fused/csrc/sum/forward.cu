// Sums and sums of squares, squared as they are read. A short run takes one block and one launch,
// a long one takes CUB, and a sum over one axis is split until it fills the GPU.
#include "../cuda/partials.cuh"
#include "../cuda/rows.cuh"
#include "device_wide.cuh"

namespace fused {

using SumTiles = Tiles<4 * kPackLanes>;
// What one block adds up in about the time of a second launch.
constexpr int64_t kOneBlock = 32768;

template <class T>
__global__ void __launch_bounds__(kBlock) sum_rows(Args args, RowGrid grid, float* parts) {
  for_each_piece<T>(grid, [&](int64_t row, int64_t piece, Walk<T> walk) {
    float sum = 0;
    walk.each([&](T tile) {
      const auto x = tile.load(args.x + row * args.x_stride);
      float of_tile = 0;
      repeat<T::kSize>([&](int i) { of_tile += term(x[i], args.squares); });
      sum += of_tile;
    });
    sum = across_team(sum, Plus{});
    if (!leads_team()) return;
    if (grid.pieces == 1) return store_one(args.out + row, sum * float(args.factor));
    parts[row * grid.pieces + piece] = sum;
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock) sum_columns(Args args, ColumnGrid grid, float* parts) {
  for_each_column<T>(grid, [&](Column at, Walk<T> walk) {
    const Element* top = args.x + at.outer * args.length * args.inner + at.inner;
    const auto sums = sum_column(walk, [&](T tile) {
      const auto x = tile.load(top, args.inner);
      return T::map([&](int i) { return term(x[i], args.squares); });
    });
    if (!at.leads) return;
    if (grid.splits == 1) return StoreSums{args.out, args.inner, float(args.factor)}(at, sums);
    store_pack(parts + (at.outer * grid.splits + at.split) * args.inner + at.inner, sums);
  });
}

inline bool is_one_long_run(const Args& args) {
  return args.outer == 1 && args.inner == 1 && args.length > kOneBlock;
}

template <class T>
RowGrid rows_of(const Args& args) {
  return RowGrid::in_pieces<T>(args.outer, args.length, kOneBlock);
}

template <class T>
ColumnGrid columns_of(const Args& args) {
  return ColumnGrid::split<T>(args.outer, args.length, args.inner);
}

template <class T>
Partials<> partials_of(const Args& args) {
  const int64_t parts = args.inner > 1 ? columns_of<T>(args).splits : rows_of<T>(args).pieces;
  return {args.outer, parts, args.inner};
}

template <class T>
const char* run(const Args& args, const Context& context) {
  float* parts = static_cast<float*>(context.workspace);
  const char* error;
  if (args.inner > 1) {
    const ColumnGrid grid = columns_of<T>(args);
    error = launch(sum_columns<T>, grid.geometry(), context, args, grid, parts);
  } else {
    const RowGrid grid = rows_of<T>(args);
    error = launch(sum_rows<T>, grid.geometry(), context, args, grid, parts);
  }
  const Partials<> partials = partials_of<T>(args);
  if (error || partials.parts == 1) return error;
  return partials.finish(context, StoreSums{args.out, args.inner, float(args.factor)});
}

FUSED_EXPORT int64_t fused_workspace(const Args* args) {
  if (is_one_long_run(*args)) return kDeviceWideBytes;
  return SumTiles::largest([&](auto tile) {
    const Partials<> partials = partials_of<decltype(tile)>(*args);
    return partials.parts > 1 ? partials.bytes() : 0;
  });
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  if (is_one_long_run(*args)) return sum_device_wide(*args, *context);
  const bool packed = args->inner > 1 ? all_suit_packs(args->x, args->out, args->inner)
                                      : all_suit_packs(args->x, args->length, args->x_stride);
  return SumTiles::choose(packed, [&](auto tile) { return run<decltype(tile)>(*args, *context); });
}

}  // namespace fused
