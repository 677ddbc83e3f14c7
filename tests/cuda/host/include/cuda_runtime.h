// Stands in for CUDA's header, so that a .cu file compiles as C++ and runs on ../device.cpp.
// It holds only what the kernels use.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#define __global__
#define __launch_bounds__(...)
// Blocks run one after another, so one copy serves them all.
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

// An error is its message, and success is null.
using cudaError_t = const char*;
using cudaStream_t = struct CUstream_st*;
constexpr cudaError_t cudaSuccess = nullptr;
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

#pragma GCC visibility push(default)
namespace device {
enum Builtin { kThreadIdx, kBlockIdx, kBlockDim, kGridDim };
// A thread never sees these change.
__attribute__((const)) dim3 builtin(Builtin);
void barrier();
float shuffle_xor(unsigned members, float value, int distance);
[[noreturn]] void fail(const char* message);
// Runs thread(closure) for each thread of the grid.
cudaError_t launch(const cudaLaunchConfig_t&, const void* kernel, void (*thread)(const void*),
                   const void* closure, size_t closure_bytes);
}  // namespace device
#pragma GCC visibility pop

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  const auto call = [=] { kernel(arguments...); };
  const auto thread = [](const void* closure) { (*static_cast<decltype(&call)>(closure))(); };
  return device::launch(*config, reinterpret_cast<const void*>(kernel), thread, &call,
                        sizeof(call));
}

// threadIdx.x and its like ask the device which thread is running.
struct Builtin {
  struct Axis {
    device::Builtin which;
    unsigned dim3::* axis;
    __attribute__((always_inline)) operator unsigned() const {
      return device::builtin(which).*axis;
    }
  } x, y;
  constexpr Builtin(device::Builtin which) : x{which, &dim3::x}, y{which, &dim3::y} {}
};
constexpr Builtin threadIdx = device::kThreadIdx, blockIdx = device::kBlockIdx;
constexpr Builtin blockDim = device::kBlockDim, gridDim = device::kGridDim;

// Threads give way only at barriers and shuffles, so every update is atomic.
template <class T>
T atomicAdd(T* address, T value) {
  const T before = *address;
  *address = before + value;
  return before;
}
inline unsigned atomicMax(unsigned* address, unsigned value) {
  const unsigned before = *address;
  *address = value > before ? value : before;
  return before;
}

#define __syncthreads device::barrier
#define __shfl_xor_sync device::shuffle_xor
#define __uint_as_float(bits) __builtin_bit_cast(float, uint32_t(bits))
#define __float_as_uint(value) __builtin_bit_cast(uint32_t, float(value))
#define __fdividef(a, b) ((a) / (b))
#define rsqrtf(x) (1.f / sqrtf(x))
