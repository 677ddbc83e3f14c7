// Floats from bytes, four of which share each lane's word.
#pragma once

#include "vec.h"

namespace fused {

// One byte of each of some words, with the bytes below it as its fraction. Leaving those in place
// saves a third of the work of widening, and whoever chose the byte has allowed for them.
struct Bytes {
  const uint32_t* words;
  int byte;  // 0 is the lowest

  Bytes operator+(int64_t count) const { return {words + count, byte}; }
};

constexpr float kByteUnit = 0x1p-24f;

// In units of kByteUnit.
template <class Floats = Vec>
FUSED_INLINE Floats load_all(Bytes from) {
  const int shift = 24 - 8 * from.byte;
  if constexpr (std::is_same_v<Floats, float>) {
    return int32_t(*from.words << shift);
  } else {
    typedef uint32_t Unsigned __attribute__((vector_size(sizeof(Floats))));
    typedef int32_t Signed __attribute__((vector_size(sizeof(Floats))));
    Unsigned words;
    __builtin_memcpy(&words, from.words, sizeof words);
    return __builtin_convertvector(Signed(words << shift), Floats);
  }
}

}  // namespace fused
