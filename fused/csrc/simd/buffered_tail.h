// Partial loads and stores through a buffer, where the instruction set has no masked ones.
// Included after an instruction set's load_all and store_all.
#pragma once

namespace fused {

template <class T>
FUSED_INLINE Vec load_first(const T* from, int count) {
  T buffer[kLanes] = {};
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) buffer[i] = from[i];
  }
  return load_all(buffer);
}

template <class T>
FUSED_INLINE void store_first(T* to, Vec x, int count) {
  T buffer[kLanes];
  store_all(buffer, x);
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) to[i] = buffer[i];
  }
}

}  // namespace fused
