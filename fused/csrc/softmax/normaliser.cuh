// The maximum and the sum of exponentials in one pass, which softmax and its loss both need.
#pragma once

#include <cfloat>

#include "../cuda/math.cuh"
#include "../cuda/rows.cuh"

namespace fused {

using SoftmaxTiles = Tiles<16, 16>;

// For n softmaxes at once: a row is one, and each lane of a column has its own.
template <int n>
struct Normaliser {
  Floats<n> max, sum;

  // `held` gives the logits, with -inf past the end. reduce(values, combine) joins the threads.
  template <class Logits, class Reduce>
  FUSED_INLINE Normaliser(Logits& held, Reduce reduce)
      // Not -inf, whose difference from a logit of -inf is NaN.
      : max(Floats<n>::filled(-FLT_MAX)), sum{} {
    held.each([&](auto tile, const auto& x) {
      constexpr int kSize = decltype(tile)::kSize;
      Floats<n> raised = max;
      repeat<kSize>([&](int i) { raised[i % n] = fmaxf(raised[i % n], x[i]); });
      raise_to(raised);
      repeat<kSize>([&](int i) { sum[i % n] += exponential(x[i], i); });
    });
    raise_to(reduce(max, Maximum{}));
    sum = reduce(sum, Plus{});
  }

  FUSED_INLINE float exponential(float x, int i = 0) const {
    return exp_nonpositive(x - max[i % n]);
  }

 private:
  FUSED_INLINE void raise_to(Floats<n> raised) {
    repeat<n>([&](int i) { sum[i] *= exp_nonpositive(max[i] - raised[i]); });
    max = raised;
  }
};

struct AcrossTeam {
  template <class Combine>
  FUSED_INLINE Floats<1> operator()(Floats<1> values, Combine combine) const {
    return across_team(values, combine);
  }
};

template <class T>
FUSED_INLINE auto hold_logits(Walk<T> walk, const Element* x, int64_t stride = 1) {
  return hold(walk, [=](T tile) { return tile.load(x, stride, -INFINITY); });
}

}  // namespace fused
