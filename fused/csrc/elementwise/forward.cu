// Two ops with one read of each operand and one write. Threads lie along the rows, so a broadcast
// operand costs one division a tile, not one an element.
#include "evaluate.cuh"

namespace fused {

template <class T>
__global__ void __launch_bounds__(kBlock) elementwise_forward(Args args, RowGrid grid) {
  for_each_piece<T>(grid, [&](int64_t row, int64_t, Walk<T> walk) {
    const OperandRows operands(args, row);
    walk.each([&](T tile) {
      const auto f = evaluate<T>(args, operands.x.load(tile), operands.y.load(tile), {});
      tile.store(args.out + row * args.inner, f.value);
    });
  });
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  return PairTiles::choose(operands_suit_packs(*args) && suits_packs(args->out), [&](auto tile) {
    using T = decltype(tile);
    const RowGrid grid = result_rows<T>(*args);
    return launch(elementwise_forward<T>, grid.geometry(), *context, *args, grid);
  });
}

}  // namespace fused
