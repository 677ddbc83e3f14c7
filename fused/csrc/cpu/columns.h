// Sums down columns, for broadcast gradients and reductions over a leading axis.
#pragma once

#include "parallel.h"

namespace fused {

template <class Lanes>
FUSED_INLINE void accumulate(float* sums, Vec x, Lanes lanes) {
  store(sums, load(sums, lanes) + x, lanes);
}

// Calls add_rows(first, last) over [begin, end); it adds into `sums`, which starts at zero. A float
// that adds many terms stops growing, so every kPeriod rows the sums move into `totals`.
constexpr int64_t kPeriod = 64;
template <class AddRows>
FUSED_INLINE void sum_columns(int64_t begin, int64_t end, int64_t width, float* sums,
                              double* totals, AddRows add_rows) {
  const bool cascade = end - begin > kPeriod;
  if (cascade) __builtin_memset(totals, 0, width * sizeof(double));
  for (int64_t first = begin; first < end; first += kPeriod) {
    __builtin_memset(sums, 0, width * sizeof(float));
    add_rows(first, min(end, first + kPeriod));
    if (cascade) {
      for (int64_t i = 0; i < width; ++i) totals[i] += sums[i];
    }
  }
  if (cascade) {
    for (int64_t i = 0; i < width; ++i) sums[i] = float(totals[i]);
  }
}

// `count` column sums over a matrix, with rows shared among threads in fixed chunks.
class ColumnSums {
 public:
  ColumnSums(int64_t rows, int64_t width, int64_t count)
      : rows_(rows), width_(width), stride_(round_up(width, 16)), floats_(count * stride_) {
    // A power of two shares out evenly; enough rows in each keep the final pass cheap.
    while (chunks_ < 64 && rows >= 32 * chunks_ && rows * width >= 16384 * chunks_) chunks_ *= 2;
  }

  // The distance from one of the `count` sums to the next.
  int64_t stride() const { return stride_; }

  int64_t workspace_bytes() const {
    const bool cascade = divide_up(rows_, chunks_) > kPeriod;
    return chunks_ * floats_ * (sizeof(float) + (cascade ? sizeof(double) : 0));
  }

  // Calls add_rows(first, last, sums) on every row once, and returns the finished sums.
  template <class AddRows>
  const float* run(const Workers& workers, void* workspace, AddRows add_rows) const {
    float* const all_sums = static_cast<float*>(workspace);
    double* const all_totals = reinterpret_cast<double*>(all_sums + chunks_ * floats_);
    workers.for_ranges(chunks_, rows_ * width_ / chunks_, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        float* sums = all_sums + chunk * floats_;
        // The chunks of one range follow each other, so they share the first one's totals.
        sum_columns(rows_ * chunk / chunks_, rows_ * (chunk + 1) / chunks_, floats_, sums,
                    all_totals + begin * floats_,
                    [&](int64_t first, int64_t last) { add_rows(first, last, sums); });
      }
    });
    for (int64_t half = chunks_ / 2 * floats_; half >= floats_; half /= 2) {
      for (int64_t i = 0; i < half; ++i) all_sums[i] += all_sums[half + i];
    }
    return all_sums;
  }

  template <class T>
  void write(T* out, const float* sums) const {
    for_each_vector(width_,
                    [&](int64_t i, auto lanes) { store(out + i, load(sums + i, lanes), lanes); });
  }

 private:
  int64_t rows_, width_, stride_, floats_, chunks_ = 1;
};

// Calls body(offset, result_offset, columns) on strips of an (outer, length, inner) tensor that are
// narrow enough for their sums to live on the stack.
constexpr int64_t kStrip = 1024;
template <class Body>
void for_each_strip(const Workers& workers, int64_t outer, int64_t length, int64_t inner,
                    Body body) {
  const int64_t width = min(kStrip, round_up(divide_up(inner, outer > 1 ? 1 : 2), 16));
  const int64_t strips = divide_up(inner, width);
  workers.for_ranges(outer * strips, length * width, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t slice = item / strips, column = item % strips * width;
      body(slice * length * inner + column, slice * inner + column, min(width, inner - column));
    }
  });
}

// sums[i] = the sum of term(row, i, lanes) down one strip.
template <class Term>
FUSED_INLINE void sum_strip(int64_t length, int64_t columns, float* sums, Term term) {
  double totals[kStrip];
  sum_columns(0, length, columns, sums, totals, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      for_each_vector(columns, [&](int64_t i, auto lanes) {
        accumulate(sums + i, term(row, i, lanes), lanes);
      });
    }
  });
}

}  // namespace fused
