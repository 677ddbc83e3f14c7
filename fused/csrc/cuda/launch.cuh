// The host's side of a kernel: sizes of grids, the choice of tile, and the launch itself.
#pragma once

#include <cuda_runtime.h>

#include "tile.cuh"

namespace fused {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffff;
constexpr int kBlock = 256;

// Kernels are built for the GPU at hand, so a workspace's size follows from Args alone.
constexpr int64_t kMultiprocessors = FUSED_MULTIPROCESSORS;
// Every kernel loops over its work, so this limits no tensor.
constexpr int64_t kMaxBlocks = 256 * kMultiprocessors;

constexpr int64_t divide_up(int64_t n, int64_t d) { return (n + d - 1) / d; }
constexpr int64_t round_up(int64_t n, int64_t d) { return divide_up(n, d) * d; }
constexpr int64_t at_most(int64_t limit, int64_t n) { return n < limit ? n : limit; }
constexpr int64_t at_least(int64_t limit, int64_t n) { return n > limit ? n : limit; }

constexpr int64_t power_of_two_from(int64_t n) {
  int64_t power = 1;
  while (power < n) power *= 2;
  return power;
}

// Whether whole packs can be used, given every tensor's address, and every width and stride.
inline bool suits_packs(const void* data) { return uintptr_t(data) % kPackBytes == 0; }
inline bool suits_packs(int64_t elements) { return elements % kPackLanes == 0; }
template <class... Facts>
bool all_suit_packs(Facts... facts) {
  return (suits_packs(facts) && ...);
}

// A kernel's two tiles: `size` values in 128-bit packs, or `single` values read one by one.
template <int size, int single = 8>
struct Tiles {
  using Packed = Tile<kPackLanes, size / kPackLanes>;
  using Single = Tile<1, single>;

  template <class Body>
  static auto choose(bool packed, Body body) {
    return packed ? body(Packed{}) : body(Single{});
  }

  // A workspace is sized before the addresses are known, so it must serve both.
  template <class Bytes>
  static int64_t largest(Bytes bytes) {
    return at_least(bytes(Packed{}), bytes(Single{}));
  }
};

struct Geometry {
  int64_t blocks;
  int threads_x, threads_y;
};

inline const char* complaint(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// Queues a kernel on the caller's stream. Returns null, or why it could not.
template <class... Parameters, class... Arguments>
[[nodiscard]] const char* launch(void (*kernel)(Parameters...), Geometry geometry,
                                 const Context& context, Arguments... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(at_most(kMaxBlocks, geometry.blocks)));
  config.blockDim = dim3(geometry.threads_x, geometry.threads_y);
  config.stream = static_cast<cudaStream_t>(context.stream);
  return complaint(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace fused
