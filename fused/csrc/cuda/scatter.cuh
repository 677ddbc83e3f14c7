// Sums of terms whose targets depend on the data. Atomic additions of floats would round
// differently on every run. Those of integers do not, so the terms are added in 64-bit fixed point,
// at a scale that a first pass takes from the largest of them.
//
// A Source has each(add), which all threads call. It calls add(target, term) for their terms.
#pragma once

#include "items.cuh"

namespace fused {

struct FixedSums {
  unsigned long long* fixed;
  float* unbounded;   // the sum of the NaNs and infinities, for which order does not matter
  unsigned* largest;  // the bits of the largest finite magnitude
  int64_t size;
  int headroom;  // no sum has more than 2^headroom terms

  FUSED_INLINE int fraction_bits() const { return 62 - headroom - (int(*largest >> 23) - 126); }
};

FUSED_INLINE bool is_finite(float x) { return fabsf(x) <= 0x1.fffffep127f; }

template <class = void>
__global__ void __launch_bounds__(kBlock) clear_sums(FixedSums sums) {
  for_each_item(sums.size, [&](int64_t i) {
    sums.fixed[i] = 0;
    sums.unbounded[i] = 0.f;
    if (i == 0) *sums.largest = 0;
  });
}

template <class Source>
__global__ void __launch_bounds__(kBlock) measure_terms(Source source, FixedSums sums) {
  float largest = 0.f;
  source.each([&](int64_t, float term) {
    if (is_finite(term)) largest = fmaxf(largest, fabsf(term));
  });
  largest = across_team(largest, Maximum{});
  if (leads_team()) atomicMax(sums.largest, __float_as_uint(largest));
}

template <class Source>
__global__ void __launch_bounds__(kBlock) add_terms(Source source, FixedSums sums) {
  const int bits = sums.fraction_bits();
  source.each([&](int64_t target, float term) {
    if (is_finite(term)) {
      atomicAdd(sums.fixed + target, static_cast<unsigned long long>(llrintf(ldexpf(term, bits))));
    } else {
      atomicAdd(sums.unbounded + target, term);
    }
  });
}

template <class = void>
__global__ void __launch_bounds__(kBlock) round_sums(FixedSums sums, Element* out) {
  const int bits = sums.fraction_bits();
  for_each_item(sums.size, [&](int64_t i) {
    store_one(out + i, ldexpf(float(int64_t(sums.fixed[i])), -bits) + sums.unbounded[i]);
  });
}

constexpr int64_t scatter_workspace_bytes(int64_t size) { return 12 * size + 4; }

// Fills out[0, size) with the sums, none of which has more than `most_terms` terms.
template <class Source>
[[nodiscard]] const char* scatter_sums(Source source, Geometry geometry, int64_t most_terms,
                                       Element* out, int64_t size, const Context& context) {
  FixedSums sums = {static_cast<unsigned long long*>(context.workspace), nullptr, nullptr, size, 0};
  sums.unbounded = reinterpret_cast<float*>(sums.fixed + size);
  sums.largest = reinterpret_cast<unsigned*>(sums.unbounded + size);
  while (int64_t(1) << sums.headroom < most_terms) ++sums.headroom;
  if (auto error = launch(clear_sums<>, thread_for_each(size), context, sums)) return error;
  if (auto error = launch(measure_terms<Source>, geometry, context, source, sums)) return error;
  if (auto error = launch(add_terms<Source>, geometry, context, source, sums)) return error;
  return launch(round_sums<>, thread_for_each(size), context, sums, out);
}

}  // namespace fused
