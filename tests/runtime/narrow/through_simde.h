// Builds the kernels of newer x86 processors on one with AVX2. SIMDe has the arithmetic, the dot
// products included. The moves and conversions that Debian's release lacks are written out here.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <cstring>

#ifdef PRETEND_AVX_VNNI
#define __AVXVNNI__
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#endif

#ifdef PRETEND_AVX512
#define __AVX512F__
#define asm(...)  // No register here is that wide.
#ifdef PRETEND_VNNI_AND_BF16
#define __AVX512VNNI__
#define __AVX512BF16__
#endif

namespace pretend {

template <class T>
struct Lanes {
  typedef T type __attribute__((vector_size(16 * sizeof(T))));
};
using Floats = Lanes<float>::type;

template <class T>
auto load(unsigned mask, const void* from) {
  typename Lanes<T>::type x{};
  for (int i = 0; i < 16; ++i) x[i] = mask >> i & 1 ? static_cast<const T*>(from)[i] : 0;
  return x;
}

template <class T>
void store(void* to, unsigned mask, typename Lanes<T>::type x) {
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) static_cast<T*>(to)[i] = x[i];
  }
}

template <class Combine>
float reduce(Floats x, Combine combine) {
  for (int i = 1; i < 16; ++i) x[0] = combine(x[0], x[i]);
  return x[0];
}

inline __m256i to_bfloat16(Floats x) {
  const auto bits = (Lanes<uint32_t>::type)x;
  const auto upper = x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40;
  return (__m256i) __builtin_convertvector(upper, Lanes<uint16_t>::type);
}

}  // namespace pretend

#define CONVERT(x, From, To) \
  __builtin_convertvector((pretend::Lanes<From>::type)(x), pretend::Lanes<To>::type)
#define _mm512_cvtepi32_epi16(x) (__m256i) CONVERT(x, uint32_t, uint16_t)
#define _mm512_cvtepu16_epi32(x) (__m512i) CONVERT(x, uint16_t, uint32_t)
#define _mm512_cvtepu8_epi32(x) (__m512i) CONVERT(x, uint8_t, uint32_t)
#define _mm512_cvtepi32_ps(x) CONVERT(x, int32_t, float)
#define _mm512_cvtneps_pbh pretend::to_bfloat16
#define _mm512_maskz_loadu_ps pretend::load<float>
#define _mm512_mask_storeu_ps pretend::store<float>
#define _mm256_maskz_loadu_epi16 (__m256i) pretend::load<uint16_t>
#define _mm256_mask_storeu_epi16(to, mask, x) \
  pretend::store<uint16_t>(to, mask, (pretend::Lanes<uint16_t>::type)(x))
#undef _mm512_madd_epi16  // Its alias takes the wrong arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_stream_ps _mm512_storeu_ps
#define _mm512_reduce_add_ps(x) pretend::reduce(x, [](float a, float b) { return a + b; })
#define _mm512_reduce_max_ps(x) pretend::reduce(x, [](float a, float b) { return a > b ? a : b; })
// No kernel that is built so has a float16.
#define _mm512_cvtph_ps(x) (__builtin_trap(), pretend::Floats{})
#define _mm512_cvtps_ph(x, mode) (__builtin_trap(), __m256i{})
#endif
