// What a generated `compute` is given: one row of every tensor, and sweeps along it.
//
// A sweep's body returns one Vec for each of its sinks, and stores nothing itself. So the backend
// is free to compute several positions before it hands any to a sink.
#pragma once

#include "call.h"

namespace fused {

template <int n>
struct Values {
  Vec at[n];
};
template <class... Vecs>
FUSED_INLINE Values<sizeof...(Vecs)> values(Vecs... each) {
  return {{each...}};
}

struct Sink {
  static constexpr int kValues = 1;
  // Called at least every kLongestRun positions of a chain.
  FUSED_INLINE void settle() {}
};
constexpr int kLongestRun = 32;

// No float adds more than kLongestRun terms, so the error does not grow with the row.
class Sum : public Sink {
 public:
  template <class At>
  FUSED_INLINE void take(const Vec* value, At at) {
    running_[at.chain] += at.padded(*value, 0.f);
  }
  FUSED_INLINE void settle() {
    settled_ += sum_lanes(gathered());
    for (Vec& chain : running_) chain = Vec{};
  }
  FUSED_INLINE Vec result() const {
    return splat(sum_across_row(float(settled_) + sum_lanes(gathered())));
  }

 private:
  FUSED_INLINE Vec gathered() const {
    Vec all = running_[0];
    for (int chain = 1; chain < kInterleaved; ++chain) all += running_[chain];
    return all;
  }

  Vec running_[kInterleaved] = {};
  double settled_ = 0;
};

class Largest : public Sink {
 public:
  FUSED_INLINE Largest() {
    for (Vec& chain : running_) chain = splat(-kInfinity);
  }
  template <class At>
  FUSED_INLINE void take(const Vec* value, At at) {
    running_[at.chain] = maximum(at.padded(*value, -kInfinity), running_[at.chain]);
  }
  FUSED_INLINE Vec result() const {
    Vec all = running_[0];
    for (int chain = 1; chain < kInterleaved; ++chain) all = maximum(running_[chain], all);
    return splat(largest_across_row(all));
  }

 private:
  Vec running_[kInterleaved];
};

template <class T, int step>
struct Store : Sink {
  T* to;
  bool uncached;

  template <class At>
  FUSED_INLINE void take(const Vec* value, At at) const {
    at.template write<step>(to, *value, uncached);
  }
};

// Two values go to an even column and the odd one after it.
template <class T>
struct StorePairs : Sink {
  static constexpr int kValues = 2;
  T* to;

  template <class At>
  FUSED_INLINE void take(const Vec* pair, At at) const {
    at.write_pairs(to, pair[0], pair[1]);
  }
};

template <int step>
struct Accumulate : Sink {
  float* to;
  bool is_first;

  template <class At>
  FUSED_INLINE void take(const Vec* value, At at) const {
    at.template write<step>(to, is_first ? *value : at.template read<step>(to) + *value, false);
  }
};

class Row {
 public:
  FUSED_INLINE Row(const Args& args, const Item& item, int64_t row, int64_t pieces,
                   const Scratch& scratch, float* kept, Traffic traffic)
      : args_(args),
        item_(item),
        row_(row),
        pieces_(pieces),
        scratch_(scratch),
        kept_(kept),
        traffic_(traffic) {}

  FUSED_INLINE Traffic traffic() const { return traffic_; }
  FUSED_INLINE int64_t span(int k) const { return k == 0 ? item_.width : args_.spans[k]; }
  FUSED_INLINE Vec length(int k) const { return splat(float(span(k))); }
  FUSED_INLINE Vec number(int k) const { return splat(float(args_.numbers[k])); }

  // This row of a tensor that varies along it.
  template <class T>
  FUSED_INLINE T* along(int k) const {
    return start<T>(k) + item_.column;
  }
  template <class T>
  FUSED_INLINE Vec once(int k, int64_t column = 0) const {
    return splat(read_one(start<T>(k) + column));
  }
  FUSED_INLINE float* kept(int k) const { return kept_ + k * round_up_to_line(item_.width); }

  template <class T>
  FUSED_INLINE void put(int k, int64_t column, Vec value) const {
    write_one(start<T>(k) + column, value);
  }
  FUSED_INLINE void add_to_total(int k, Vec value) const {
    write_one(scratch_.parts[k] + item_.first_part + row_ * pieces_, value);
  }

  // Only one output of a sweep may bypass the cache: see cpu/second_output.h.
  template <int step = 1, class T>
  FUSED_INLINE Store<T, step> store(T* to, bool is_first_output = false) const {
    return {{}, to, is_first_output && traffic_.bypasses_cache(to)};
  }
  template <class T>
  FUSED_INLINE StorePairs<T> store_pairs(T* to) const {
    return {{}, to};
  }
  template <int step = 1>
  FUSED_INLINE Accumulate<step> accumulate(int k, int span, int64_t offset = 0) const {
    const int64_t first = item_.block_of_columns * args_.spans[span] + item_.column;
    return {{}, scratch_.parts[k] + first + offset, row_ == 0};
  }
  // Has a sweep fetch what a later one will read of tensor k.
  template <class T>
  FUSED_INLINE auto fetch(int k, const T* from) const {
    return traffic_.fetcher(from, args_.strides[k][kAxes - 1]);
  }

 private:
  template <class T>
  FUSED_INLINE T* start(int k) const {
    const int64_t offset = item_.offsets[k] + row_ * args_.strides[k][kAxes - 1];
    return static_cast<T*>(args_.tensors[k]) + offset;
  }
  static FUSED_INLINE int64_t round_up_to_line(int64_t floats) { return (floats + 15) & -16; }

  const Args& args_;
  const Item& item_;
  const int64_t row_, pieces_;
  const Scratch& scratch_;
  float* const kept_;
  const Traffic traffic_;
};

// The generated formula.
FUSED_INLINE void compute(const Row& row);

}  // namespace fused
