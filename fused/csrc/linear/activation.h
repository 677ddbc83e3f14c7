// An activation that is chosen at run time.
#pragma once

#include "../cpu/loops.h"
#include "../simd/math.h"
// After math.h, which it needs.
#include "../elementwise/formulas.h"

namespace fused {

template <UnaryKind unary>
FUSED_HOT void activate_tile(const float* x, float* out, int64_t rows, int64_t width,
                             int64_t stride) {
  for (int64_t row = 0; row < rows; ++row, x += stride, out += stride) {
    for_each_vector(width, [&](int64_t i, auto lanes) {
      store(out + i, activate<unary>(load(x + i, lanes), Vec{}, 1.f).value, lanes);
    });
  }
}

// Indexed by UnaryKind.
constexpr decltype(&activate_tile<kRelu>) kActivations[] = {
    activate_tile<kScale>, activate_tile<kRelu>, activate_tile<kTanh>,    activate_tile<kSigmoid>,
    activate_tile<kSilu>,  activate_tile<kGelu>, activate_tile<kGeluTanh>};

}  // namespace fused
