// An activation that is chosen at run time.
#pragma once

#include "../cpu/loops.h"
#include "../simd/math.h"
// After math.h, which it needs.
#include "../activations.h"

namespace fused {

// These follow the UnaryKinds, in the order of ACTIVATIONS in runtime/kernels/activations.py.
enum { kRelu6 = kGeluTanh + 1, kHardSigmoid, kHardSwish };

template <int kind>
FUSED_INLINE Vec activated(Vec x) {
  if constexpr (kind == kRelu6) {
    return between_zero_and(6.f, x);
  } else if constexpr (kind == kHardSigmoid) {
    return between_zero_and(6.f, x + 3.f) * (1.f / 6);
  } else if constexpr (kind == kHardSwish) {
    return x * activated<kHardSigmoid>(x);
  } else {
    return activate<UnaryKind(kind)>(x);
  }
}

template <int kind>
FUSED_HOT void activate_tile(const float* x, float* out, int64_t rows, int64_t width,
                             int64_t stride) {
  for (int64_t row = 0; row < rows; ++row, x += stride, out += stride) {
    for_each_vector(width, [&](int64_t i, auto lanes) {
      store(out + i, activated<kind>(load(x + i, lanes)), lanes);
    });
  }
}

// Indexed by kind.
constexpr decltype(&activate_tile<kRelu>) kActivations[] = {
    activate_tile<kScale>,    activate_tile<kRelu>,  activate_tile<kTanh>,
    activate_tile<kSigmoid>,  activate_tile<kSilu>,  activate_tile<kGelu>,
    activate_tile<kGeluTanh>, activate_tile<kRelu6>, activate_tile<kHardSigmoid>,
    activate_tile<kHardSwish>};

// What a kernel does to its sums: a rectifier while they are in registers, any other activation
// once they are stored.
struct Epilogue {
  explicit Epilogue(int64_t kind)
      : ceiling(kind == kRelu    ? kInfinity
                : kind == kRelu6 ? 6.f
                                 : 0.f),
        kind_(ceiling > 0 ? int64_t{kScale} : kind) {}

  void after_storing(float* out, int64_t rows, int64_t width, int64_t stride) const {
    if (kind_ != kScale) kActivations[kind_](out, out, rows, width, stride);
  }

  const float ceiling;  // of the rectifier, or 0 for none

 private:
  const int64_t kind_;
};

}  // namespace fused
