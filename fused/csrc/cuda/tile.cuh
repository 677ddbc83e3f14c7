// A thread's share of a row or a column, taken a few packs at a time.
#pragma once

#include "pack.cuh"

namespace fused {

// Packs at start, start + step and so on; the packs between them belong to neighbouring threads.
// Positions count elements along a row, or rows down a column.
template <int lanes, int packs>
struct Tile {
  static constexpr int kLanes = lanes, kPacks = packs, kSize = lanes * packs;
  using Values = Floats<kSize>;
  using OnePack = Tile<lanes, 1>;

  int64_t start;
  int step;
  int room;  // from start to the end, but no more than the tile spans; at least 1

  FUSED_INLINE bool has(int pack) const { return pack == 0 || pack * step < room; }

  // What lies past the end, and all of a null tensor, reads as `fill`. Every load is issued before
  // any is used, so that their latencies overlap.
  template <class T>
  FUSED_INLINE Values load(const T* data, int64_t stride = 1, float fill = 0.f) const {
    const auto filled = Pack<T, lanes>::filled(fill);
    Pack<T, lanes> raw[packs];
    repeat<packs>([&](int k) {
      raw[k] = filled;
      if (data && has(k)) raw[k] = Pack<T, lanes>::read(data + start * stride + k * step * stride);
    });
    Values values;
    repeat<kSize>([&](int i) { values[i] = raw[i / lanes][i % lanes]; });
    return values;
  }

  // Writes nothing to a null tensor.
  template <class T>
  FUSED_INLINE void store(T* data, const Values& values, int64_t stride = 1) const {
    if (!data) return;
    repeat<packs>([&](int k) {
      if (has(k)) pack_of<T>(values, k).write(data + start * stride + k * step * stride);
    });
  }

  // Calls body(i) for the values that lie before the end.
  template <class Body>
  FUSED_INLINE void each(Body body) const {
    repeat<packs>([&](int k) {
      if (has(k)) repeat<lanes>([&](int lane) { body(k * lanes + lane); });
    });
  }

  // Calls body(pack, i) for those packs, each as a tile of its own whose first value is number i.
  // Operands that are in the cache are best read this way, which takes few registers.
  template <class Body>
  FUSED_INLINE void each_pack(Body body) const {
    repeat<packs>([&](int k) {
      if (has(k)) body(OnePack{start + k * step, step, 1}, k * lanes);
    });
  }

  // value(i) for every i. Past the end, computing is cheaper than asking.
  template <class Value>
  static FUSED_INLINE Values map(Value value) {
    Values values;
    repeat<kSize>([&](int i) { values[i] = value(i); });
    return values;
  }

  template <class T>
  static FUSED_INLINE Values rounded_to(const Values& values) {
    return map([&](int i) { return pack_of<T>(values, i / lanes)[i % lanes]; });
  }

 private:
  template <class T>
  static FUSED_INLINE Pack<T, lanes> pack_of(const Values& values, int k) {
    return Pack<T, lanes>::of([&](int lane) { return values[k * lanes + lane]; });
  }
};

// One thread's tiles. Threads have different numbers of them, so a body must not synchronise.
template <class T>
struct Walk {
  int64_t first, end;
  int step;   // between a tile's packs
  int reach;  // between its tiles

  FUSED_INLINE bool is_one_tile() const { return end - first <= reach; }

  template <class Body>
  FUSED_INLINE void each(Body body) const {
#pragma unroll 1
    for (int64_t start = first; start < end; start += reach) {
      const int span = step * T::kPacks;
      body(T{start, step, end - start < span ? int(end - start) : span});
    }
  }
};

// For several passes over read(tile). One tile stays in registers; more are read again each time.
template <class T, class Read>
class Held {
 public:
  FUSED_INLINE Held(Walk<T> walk, Read read) : walk_(walk), read_(read) {}

  template <class Body>
  FUSED_INLINE void each(Body body) {
    walk_.each([&](T tile) {
      if (!kept_) values_ = read_(tile);
      body(tile, values_);
    });
    kept_ = walk_.is_one_tile();
  }

 private:
  Walk<T> walk_;
  Read read_;
  std::invoke_result_t<Read, T> values_;
  bool kept_ = false;
};

template <class T, class Read>
FUSED_INLINE Held<T, Read> hold(Walk<T> walk, Read read) {
  return {walk, read};
}

struct Plus {
  FUSED_INLINE float operator()(float a, float b) const { return a + b; }
};
struct Maximum {
  FUSED_INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

}  // namespace fused
