// Softmax of contiguous rows, shared with the cross-entropy loss.
#pragma once

#include "../cpu/parallel.h"
#include "../simd/math.h"

namespace fused {

// softmax(x) = exp(x - max) / sum
struct Normaliser {
  float max;
  double sum;
};

// The sum of exp(x - max). Meanwhile it fetches the elements `ahead` of x.
FUSED_INLINE double sum_exponentials(const Element* x, int64_t n, float max, int64_t ahead) {
  const auto fetching = [&](auto fetch) {
    return sum_of(n, [&](int64_t i, auto lanes) {
      if (lanes.fetches) fetch(i);
      return exp_nonpositive(load(x + i, lanes) - max);
    });
  };
  if (n < Workers::kRowChunk) return fetching([&](int64_t i) { prefetch(x, ahead + i); });
  // As two streams, which come from memory faster than one.
  return fetching([&](int64_t i) {
    prefetch_far(x, ahead + (i >> 1));
    prefetch_far(x, ahead + ((n + i) >> 1));
  });
}

inline Normaliser merge(Normaliser a, Normaliser b) {
  if (a.max < b.max) return merge(b, a);
  return {a.max, a.sum + b.sum * (a.max == b.max ? 1 : __builtin_exp(double(b.max) - a.max))};
}

// Reads a run from memory once, a cached block at a time.
FUSED_HOT inline Normaliser normaliser_of_run(const Element* x, int64_t n) {
  Normaliser total{-kInfinity, 0};
  for (int64_t start = 0; start < n; start += Workers::kRowChunk) {
    const int64_t size = min(Workers::kRowChunk, n - start);
    const float max = max_of(x + start, size);
    // A block that is all -inf adds nothing; it must not add the NaN of -inf - -inf.
    const double sum = sum_exponentials(x + start, size, max == -kInfinity ? 0 : max, size);
    total = merge(total, {max, sum});
  }
  return total;
}

inline Normaliser normaliser_of_wide_row(const Workers& workers, const Element* x, int64_t width) {
  auto part = [&](int64_t from, int64_t to) { return normaliser_of_run(x + from, to - from); };
  return workers.reduce(width, 1, Workers::kRowChunk, part, merge);
}

// Rows up to this width keep their exponentials on the stack; wider ones compute them twice.
constexpr int64_t kStagedWidth = 8192;

struct SoftmaxRows {
  const Element* x;
  Element* out;
  int64_t x_stride, width;
  bool uncached;
};

// Up to this width a row is summed in one vector of floats, each lane of which adds few terms. Its
// last vector overlaps the one before, since a partial load or store costs several whole ones.
constexpr int64_t kNarrowWidth = 16 * kLanes;

template <class Finisher>
FUSED_HOT void narrow_softmax(SoftmaxRows rows, int64_t begin, int64_t end, Finisher finisher) {
  const int64_t width = rows.width, last = width - kLanes, whole = round_up(last, kLanes);
  const auto is_new = lane_indices() >= float(whole - last);
  alignas(64) float staged[kMaxRowGroup][kNarrowWidth];
  for (int64_t first = begin; first < end; first += kMaxRowGroup) {
    const int64_t count = min(kMaxRowGroup, end - first);
    float max[kMaxRowGroup], sum[kMaxRowGroup];
    for (int64_t k = 0; k < count; ++k) {
      const Element* x = rows.x + (first + k) * rows.x_stride;
      Vec most = load_all(x + last);
      for (int64_t i = 0; i < whole; i += kLanes) most = larger(load_all(x + i), most);
      max[k] = max_lanes(most);
    }
    for (int64_t k = 0; k < count; ++k) {
      const Element* x = rows.x + (first + k) * rows.x_stride;
      const float row_max = max[k];
      const Vec tail = exp_nonpositive(load_all(x + last) - row_max);
      store_all(staged[k] + whole, tail);
      Vec sums = is_new ? tail : Vec{};
      for (int64_t i = 0; i < whole; i += kLanes) {
        const Vec exponential = exp_nonpositive(load_all(x + i) - row_max);
        store_all(staged[k] + i, exponential);
        sums += exponential;
      }
      sum[k] = sum_lanes(sums);
    }
    for (int64_t k = 0; k < count; ++k) {
      Element* out = rows.out + (first + k) * width;
      const auto finish = finisher(first + k);
      const float scale = 1.f / sum[k];
      for (int64_t i = 0; i < whole; i += kLanes) {
        store_all(out + i, finish(load_all(staged[k] + i) * scale, i, AllLanes{}));
      }
      store_all(out + last, finish(load_all(staged[k] + whole) * scale, last, AllLanes{}));
    }
  }
}

template <class Finisher>
FUSED_HOT void staged_softmax(SoftmaxRows rows, int64_t begin, int64_t end, Finisher finisher) {
  const int64_t width = rows.width, pitch = round_up(width, kLanes), group = row_group(width);
  // From memory, half of a later row is fetched in each of the two long passes.
  const int64_t ahead = 2 * group * rows.x_stride;
  alignas(64) float staged[kStagedWidth];
  for (int64_t first = begin; first < end; first += group) {
    const int64_t count = min(group, end - first);
    float max[kMaxRowGroup], inverse[kMaxRowGroup];
    for (int64_t k = 0; k < count; ++k)
      max[k] = max_of(rows.x + (first + k) * rows.x_stride, width);
    for (int64_t k = 0; k < count; ++k) {
      const Element* x = rows.x + (first + k) * rows.x_stride;
      const float row_max = max[k];
      inverse[k] = 1.f / float(sum_of(width, [&](int64_t i, auto lanes) {
                     if (lanes.fetches && rows.uncached) {
                       prefetch_far(x, ahead + (i >> 1));
                     } else if (lanes.fetches) {
                       prefetch(x, group * rows.x_stride + i);
                       prefetch(rows.out, (first + k) * width + i);
                     }
                     const Vec exponential = exp_nonpositive(load(x + i, lanes) - row_max);
                     store_all(staged + k * pitch + i, exponential);
                     return exponential;
                   }));
    }
    for (int64_t k = 0; k < count; ++k) {
      const Element* x = rows.x + (first + k) * rows.x_stride;
      Element* out = rows.out + (first + k) * width;
      const auto finish = finisher(first + k);
      const float scale = inverse[k];
      write_row(out, width, rows.uncached, [&](int64_t i, auto lanes) {
        if (rows.uncached && lanes.fetches) prefetch_far(x, ahead + ((width + i) >> 1));
        return finish(load(staged + k * pitch + i, lanes) * scale, i, lanes);
      });
    }
  }
  if (rows.uncached) finish_uncached_stores();
}

template <class Finish>
FUSED_HOT void finish_wide_row(SoftmaxRows rows, int64_t row, int64_t from, int64_t to,
                               Normaliser normaliser, Finish finish) {
  const Element* x = rows.x + row * rows.x_stride + from;
  Element* out = rows.out + row * rows.width + from;
  const float max = normaliser.max, scale = 1 / normaliser.sum;
  write_row(out, to - from, rows.uncached, [&](int64_t i, auto lanes) {
    return finish(exp_nonpositive(load(x + i, lanes) - max) * scale, from + i, lanes);
  });
  if (rows.uncached) finish_uncached_stores();
}

// Writes finisher(row)(probability, column, lanes) for every element of `count` rows.
template <class Finisher>
void softmax_rows(const Workers& workers, SoftmaxRows rows, int64_t count, Finisher finisher) {
  const bool narrow = rows.width >= kLanes && rows.width <= kNarrowWidth;
  const bool wide = rows.width > kStagedWidth;
  workers.for_rows(count, rows.width, wide, [&](int64_t begin, int64_t end, const Workers& within) {
    if (narrow) return narrow_softmax(rows, begin, end, finisher);
    if (!wide) return staged_softmax(rows, begin, end, finisher);
    for (int64_t row = begin; row < end; ++row) {
      const Normaliser normaliser =
          normaliser_of_wide_row(within, rows.x + row * rows.x_stride, rows.width);
      const auto finish = finisher(row);
      within.for_ranges(rows.width, 1, [&](int64_t from, int64_t to) {
        finish_wide_row(rows, row, from, to, normaliser, finish);
      });
    }
  });
}

}  // namespace fused
