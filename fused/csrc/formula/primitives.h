// The primitives of formula/primitives.py that are made of others, on any backend.
#pragma once

#include "../activations.h"

namespace fused {

template <class T>
FUSED_INLINE float read_one(const T* from) {
  if constexpr (std::is_arithmetic_v<T>) {
    return float(*from);
  } else {
    return load_one(from);
  }
}

FUSED_INLINE Vec one_if(Mask mask) { return mask ? splat(1.f) : Vec{}; }

// A NaN in either operand comes through.
FUSED_INLINE Vec maximum(Vec a, Vec b) { return a != a ? a : larger(a, b); }
FUSED_INLINE Vec minimum(Vec a, Vec b) { return a != a ? a : smaller(a, b); }

// From e^-|x|, so that nothing overflows and the lower tail keeps its precision.
FUSED_INLINE Vec softplus(Vec x) {
  return larger(Vec{}, x) + logarithm_of_one_plus(exp_nonpositive(-magnitude(x)));
}

}  // namespace fused
