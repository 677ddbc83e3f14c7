// A product with at most one tile of rows, which takes as long as reading the weight. Values are
// widened in registers. Several panels are read at once, from far apart: that gives one core more
// of the memory's bandwidth, and its adders enough independent sums.
#pragma once

#include "../cpu/stealing.h"
#include "activation.h"
#include "formats.h"
#include "rows.h"

namespace fused::linear {

template <class Format, int rows>
class FewRows {
 public:
  static constexpr int kStreams = max(1, 8 / (rows * kTileVectors));

  FewRows(const Args& args, const float* const* starts)
      : args_(args), weight_(args.packed, args.run, args.columns) {
    for (int r = 0; r < rows; ++r) {
      row_[r] = starts[r];
      if constexpr (Format::kIsScaled) {
        shift_[r] = sum_of(args.run, [&](int64_t k, auto lanes) {
          return load(row_[r] + k, lanes) * load(weight_.centres() + k, lanes);
        });
      }
    }
  }

  int64_t items() const { return divide_up(weight_.panels, kStreams); }

  // One panel of each stream. Where the last streams have run out, they repeat the last panel.
  FUSED_HOT void multiply(int64_t item) const {
    const char* block[kStreams];
    for (int s = 0; s < kStreams; ++s) {
      block[s] = weight_.block(min(item + s * items(), weight_.panels - 1), 0);
    }
    Sums totals = {};
    for (int64_t k = 0; k < args_.run; k += kFormatBlock) {
      Sums sums = {};
      add_block(sums, block, k, min(kFormatBlock, args_.run - k));
#pragma GCC unroll 8
      for (int s = 0; s < kStreams; ++s) {
#pragma GCC unroll 4
        for (int v = 0; v < kTileVectors; ++v) {
          const Vec scale = Format::scales(block[s], v);
#pragma GCC unroll 8
          for (int r = 0; r < rows; ++r) {
            totals[s][r][v] = multiply_add(sums[s][r][v], scale, totals[s][r][v]);
          }
        }
        block[s] += Format::offset_of(min(kFormatBlock, args_.run - k));
      }
    }
    for (int s = 0; s < kStreams && item + s * items() < weight_.panels; ++s) {
      finish(totals[s], (item + s * items()) * kPanel);
    }
  }

 private:
  static constexpr int64_t kBytesAhead = 384;
  using Sums = Vec[kStreams][rows][kTileVectors];

  FUSED_INLINE void add_block(Sums& sums, const char* const (&block)[kStreams], int64_t first,
                              int64_t depth) const {
    float spread[rows][kFormatBlock];
    const float* row[rows];
    for (int r = 0; r < rows; ++r) {
      row[r] = row_[r] + first;
      if constexpr (Format::kIsScaled) {
        for_each_vector(depth, [&](int64_t k, auto lanes) {
          const Vec factor = load(weight_.spreads() + first + k, lanes);
          store_all(spread[r] + k, load(row[r] + k, lanes) * factor);
        });
        row[r] = spread[r];
      }
    }
    for_fours(depth, [&](int64_t k, auto count) {
#pragma GCC unroll 8
      for (int s = 0; s < kStreams; ++s) {
#pragma GCC unroll 16
        for (int64_t line = 0; line < 4 * Format::kRowBytes; line += kCacheLine) {
          prefetch(block[s], k * Format::kRowBytes + line + kBytesAhead);
        }
        for (int i = 0; i < count; ++i) {
          add_step(sums[s], row, k + i, Format::row(block[s], k, i));
        }
      }
    });
  }

  void finish(const Vec (&totals)[rows][kTileVectors], int64_t column) const {
    const int64_t width = min(kPanel, args_.columns - column);
    float* const out = args_.out + column;
    const char* const block = weight_.block(column / kPanel, 0);
    for (int r = 0; r < rows; ++r) {
      for_each_vector(width, [&](int64_t i, auto lanes) {
        const Vec bias = args_.bias ? load(args_.bias + column + i, lanes) : Vec{};
        const Vec shift = shift_[r] * one_if_centred(Format::scales(block, i / kLanes));
        store(out + r * args_.columns + i, totals[r][i / kLanes] + shift + bias, lanes);
      });
    }
    if (args_.activation != kScale) {
      kActivations[args_.activation](out, out, rows, width, args_.columns);
    }
  }

  const Args args_;
  const Weight<Format> weight_;
  const float* row_[rows];
  float shift_[rows] = {};  // each row's product with the centres
};

template <class Format>
void multiply_few_rows(const Args& args, int64_t count, const Workers& workers) {
  const float* starts[kTileRows];
  find_rows(args, 0, count, starts);
  with_tile_size<kTileRows, 1>(count, kLanes, [&](auto rows, auto) {
    const FewRows<Format, rows()> product(args, starts);
    const int64_t work = kTileRows * product.kStreams * kPanel * args.run;
    for_items(workers, product.items(), work, [&](int64_t item, bool) { product.multiply(item); });
  });
}

}  // namespace fused::linear
