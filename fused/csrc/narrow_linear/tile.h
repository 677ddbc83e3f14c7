// The innermost step of a narrow product: a few rows times one panel, over the whole depth.
//
// A panel of the weight has a word for each column and each few inputs. A Format has the type of
// its Sums, the sizes of its rows and panels, and the arithmetic.
#pragma once

#include "../linear/activation.h"
#include "../linear/tile.h"
#include "../rounding/format.h"
#include "../simd/dots.h"
#include "args.h"

namespace fused::narrow_linear {

constexpr int64_t kStepBytes = kPanel * 4;  // of a panel, for each word of a row

// One panel of the weight, and the columns of the result that it makes.
template <class Format>
struct Panel {
  Panel() = default;
  FUSED_INLINE Panel(const Args& args, int64_t number)
      : words(round_up(args.depth, rounding::kBlock) / Format::kPerWord),
        row_bytes(args.row_bytes),
        head(args.packed + number * bytes()),
        rows(args.rounded + Format::place_in_row(head, args.depth)),
        column(number * kPanel),
        width(min(kPanel, args.columns - column)),
        bias{} {
    for_each_vector(args.bias ? width : 0, [&](int64_t i, auto lanes) {
      store_all(bias + i, load(args.bias + column + i, lanes));
    });
  }

  int64_t bytes() const { return Format::kPanelHead + words * kStepBytes; }
  const char* weights() const { return head + Format::kPanelHead; }

  int64_t words, row_bytes;
  const char *head, *rows;
  int64_t column, width;
  float bias[kPanel];
};

// Adds the products of the word that starts at byte k of each row.
template <class Format, class Sums, int rows>
FUSED_INLINE void add_word(Sums (&sums)[rows][kTileVectors], const char* const (&row)[rows],
                           int64_t k, const char* weights) {
  Word column[kTileVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kTileVectors; ++v) column[v] = load_words(weights + v * sizeof(Word));
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) {
    const Word x = load_multiplier(row[r] + Format::kRowHead + k);
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) {
      sums[r][v] = in_register(Format::add_products(sums[r][v], column[v], x));
    }
  }
}

// `out` is the first row's place in the panel's columns.
template <class Format, class Sums, int rows>
FUSED_INLINE void finish(const Panel<Format>& panel, Sums (&sums)[rows][kTileVectors],
                         const char* const (&row)[rows], float* out, int64_t stride) {
  float partial[rows * kPanel];
  const bool is_whole = panel.width == kPanel;
  float* const to = is_whole ? out : partial;
  const int64_t step = is_whole ? stride : kPanel;
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) Format::finish(panel, row[r], sums[r], to + r * step);
  for (int r = 0; r < rows && !is_whole; ++r) {
    __builtin_memcpy(out + r * stride, partial + r * kPanel, panel.width * sizeof(float));
  }
}

// Memory to fetch during a tile: see TileProduct in linear/tile.h.
struct Fetch {
  uintptr_t start;
  int64_t streams, stream_bytes;
};

template <class Format, int rows>
FUSED_HOT void multiply_tile(const Panel<Format>& panel, const char* first_row, float* out,
                             int64_t stride, const Fetch& fetch) {
  typename Format::Sums sums[rows][kTileVectors] = {};
  const char* row[rows];
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) row[r] = first_row + r * panel.row_bytes;
  const char* weights = panel.weights();
  const int64_t stream = fetch.stream_bytes, end = 4 * panel.words;
  const uintptr_t fetch_end = fetch.start + fetch.streams * stream;
  uintptr_t ahead = fetch.start;
  for (int64_t k = 0; k < end; k += 4 * kUnroll, ahead += kCacheLine) {
    for (uintptr_t line = ahead; line < fetch_end; line += stream) {
      __builtin_prefetch((const void*)line, 0, 2);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kUnroll; ++i, weights += kStepBytes) {
      add_word<Format>(sums, row, k + 4 * i, weights);
    }
  }
  finish(panel, sums, row, out, stride);
}

}  // namespace fused::narrow_linear
