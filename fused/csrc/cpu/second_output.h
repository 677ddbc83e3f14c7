// For a loop that writes two outputs.
#pragma once

#include "loops.h"

namespace fused {

// Two streams of uncached stores that each leave lines half written can evict each other's: on
// Zen 3 that takes ten times as long. So the second stays cached unless a vector fills a line.
template <class T, class Lanes>
FUSED_INLINE void emit_second(T* to, Vec x, Lanes lanes) {
  kLanes * sizeof(T) >= kCacheLine ? emit(to, x, lanes) : store(to, x, lanes);
}

}  // namespace fused
