// What every kernel library shares with its caller. No kernel sees a torch header.
//
// A library is one source file built for one element type. It exports:
//   const char* fused_run(const Args*, const Context*)   null, or what was wrong with the data
//   int64_t fused_workspace(const Args*)                 optional: scratch bytes that it needs
// Args is the struct in the args.h beside the source. Python reads that struct's declaration, so
// it holds one field a line, each a pointer, an int64_t or a double.
#pragma once

#include <cstdint>

#define FUSED_EXPORT extern "C" __attribute__((visibility("default")))

#ifdef __CUDACC__
#define FUSED_INLINE __device__ __forceinline__
#else
#define FUSED_INLINE inline __attribute__((always_inline))
#endif

namespace fused {

using Float32 = float;
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

#ifdef FUSED_ELEMENT
// How tensors are stored. Arithmetic is always float32.
using Element = FUSED_ELEMENT;
// A norm's weight and bias may stay float32 beside half activations.
using Parameter = FUSED_PARAMETER;
#endif

// Mirrored by Context in launch/backend.py.
struct Context {
  using Task = void (*)(int64_t begin, int64_t end, void* closure);
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Task, void* closure);
  int64_t threads;
  int64_t parallel_threshold;  // in elements; negative leaves it to the kernel
  int64_t bypass_cache;        // the output is too large to be worth caching
  void* workspace;             // aligned to 64 bytes
  void* stream;                // CUDA only
};

}  // namespace fused
