// Elements as they lie in memory, and their conversion to and from float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "../abi.h"

namespace fused {

// The elements in the widest access that a thread can make.
constexpr int kPackBytes = 16;
constexpr int kPackLanes = kPackBytes / sizeof(Element);

// Unrolled, because an array stays in registers only while its indices are constants.
template <int n, class Body>
FUSED_INLINE void repeat(Body body) {
#pragma unroll
  for (int i = 0; i < n; ++i) body(i);
}

template <int n>
struct Floats {
  float at[n];

  FUSED_INLINE float& operator[](int i) { return at[i]; }
  FUSED_INLINE float operator[](int i) const { return at[i]; }

  static FUSED_INLINE Floats filled(float value) {
    Floats all;
    repeat<n>([&](int i) { all[i] = value; });
    return all;
  }
};

// The half type's value in the low 16 bits.
template <class T>
FUSED_INLINE float widen_half(uint32_t bits) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return __uint_as_float(bits << 16);
  } else {
    return __half2float(__ushort_as_half(uint16_t(bits)));
  }
}

// Two at a time, which is one instruction.
template <class T>
FUSED_INLINE uint32_t narrow_halves(float low, float high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | uint32_t(pair.y) << 16;
  } else {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | uint32_t(pair.y) << 16;
  }
}

// Adjacent elements that move as one access. Their address must be a multiple of the alignment.
template <class T, int lanes>
struct alignas(sizeof(T) * lanes < kPackBytes ? sizeof(T) * lanes : kPackBytes) Pack {
  using Word = std::conditional_t<sizeof(T) * lanes == 2, uint16_t, uint32_t>;
  static constexpr int kWords = sizeof(T) * lanes / sizeof(Word);
  Word words[kWords];

  static FUSED_INLINE Pack read(const T* data) { return *reinterpret_cast<const Pack*>(data); }
  FUSED_INLINE void write(T* data) const { *reinterpret_cast<Pack*>(data) = *this; }

  FUSED_INLINE float operator[](int lane) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[lane]);
    } else {
      return widen_half<T>(words[lane / 2] >> (lane % 2 * 16));
    }
  }

  // Rounds value(lane) for each lane.
  template <class Value>
  static FUSED_INLINE Pack of(Value value) {
    Pack pack;
    repeat<kWords>([&](int i) {
      if constexpr (sizeof(T) == 4) {
        pack.words[i] = __float_as_uint(value(i));
      } else {
        pack.words[i] = Word(narrow_halves<T>(value(2 * i), lanes > 1 ? value(2 * i + 1) : 0.f));
      }
    });
    return pack;
  }

  static FUSED_INLINE Pack filled(float value) {
    uint32_t word = __float_as_uint(value);
    // The compiler cannot see through a conversion, not even of zero.
    if constexpr (sizeof(T) == 2) word = word ? narrow_halves<T>(value, value) : 0;
    Pack pack;
    repeat<kWords>([&](int i) { pack.words[i] = Word(word); });
    return pack;
  }
};

template <class T>
FUSED_INLINE float load_one(const T* data) {
  return Pack<T, 1>::read(data)[0];
}

template <class T, int lanes>
FUSED_INLINE void store_pack(T* data, Floats<lanes> values, float factor = 1.f) {
  Pack<T, lanes>::of([&](int lane) { return values[lane] * factor; }).write(data);
}

template <class T>
FUSED_INLINE void store_one(T* data, float value) {
  store_pack(data, Floats<1>{value});
}

// An absent tensor stays null.
template <class T>
FUSED_INLINE T* shifted(T* data, int64_t offset) {
  return data ? data + offset : nullptr;
}

}  // namespace fused
