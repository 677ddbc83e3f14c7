// Finishes a sum that many blocks began. Each leaves its part in the workspace and a later launch
// adds the parts in a fixed order: with no atomics, a rerun gives the same bits.
#pragma once

#include "columns.cuh"

namespace fused {

// A sink takes each finished sum. This one writes it, times a factor, to an (outer, inner) tensor.
struct StoreSums {
  Element* out;
  int64_t inner;
  float factor;

  template <int lanes>
  FUSED_INLINE void operator()(Column column, Floats<lanes> sums) const {
    store_pack(out + column.outer * inner + column.inner, sums, factor);
  }
};

template <class T, class Sink>
__global__ void __launch_bounds__(kBlock)
    add_partials(ColumnGrid grid, const float* parts, float* fewer_parts, Sink sink) {
  const int64_t inner = grid.packs * T::kLanes;
  for_each_column<T>(grid, [&](Column column, Walk<T> walk) {
    const float* top = parts + column.outer * grid.length * inner + column.inner;
    const auto sums = sum_column(walk, [&](T tile) { return tile.load(top, inner); });
    if (!column.leads) return;
    if (!fewer_parts) return sink(column, sums);
    const int64_t row = column.outer * grid.splits + column.split;
    store_pack(fewer_parts + row * inner + column.inner, sums);
  });
}

// A float32 (outer, parts, inner) tensor at the start of the workspace, to be summed over parts.
// The sink is given `lanes` adjacent sums at a time.
template <int lanes = 1>
struct Partials {
  int64_t outer, parts, inner;

  int64_t bytes() const {
    const int64_t splits = first_round().splits;
    return outer * (parts + (splits > 1 ? splits : 0)) * inner * sizeof(float);
  }

  template <class Sink>
  [[nodiscard]] const char* finish(const Context& context, Sink sink) const {
    const auto kernel = add_partials<T, Sink>;
    float* source = static_cast<float*>(context.workspace);
    const ColumnGrid first = first_round();
    if (first.splits > 1) {
      float* fewer = source + outer * parts * inner;
      if (auto error = launch(kernel, first.geometry(), context, first, source, fewer, sink)) {
        return error;
      }
      source = fewer;
    }
    // The parts are in the cache and latency is the cost, so blocks are narrow and many.
    const auto last =
        ColumnGrid::whole<T>(outer, first.splits > 1 ? first.splits : parts, inner, 8);
    return launch(kernel, last.geometry(), context, last, source, nullptr, sink);
  }

 private:
  using T = Tile<lanes, 8>;
  // A second launch pays only when the parts are very many.
  ColumnGrid first_round() const { return ColumnGrid::split<T>(outer, parts, inner, 64); }
};

}  // namespace fused
