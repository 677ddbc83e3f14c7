// CUB does not compile for a host. This keeps its interface, so that the functors and the iterator
// which the kernels hand it do run, with their accesses checked.
#pragma once

#include <cuda_runtime.h>

namespace cub {

template <class In, class Reduce, class Transform>
float reduce_in_pairs(In in, int64_t count, Reduce reduce, Transform transform) {
  if (count == 1) return transform(*in);
  return reduce(reduce_in_pairs(in, count / 2, reduce, transform),
                reduce_in_pairs(in + count / 2, count - count / 2, reduce, transform));
}

template <class In, class Out, class Reduce, class Transform>
void device_wide_reduce(char* storage, size_t bytes, In in, Out out, int64_t count, Reduce reduce,
                        Transform transform, float initial) {
  storage[0] = storage[bytes - 1] = 0;
  *out = reduce(initial, reduce_in_pairs(in, count, reduce, transform));
}

struct DeviceReduce {
  template <class In, class Out, class Reduce, class Transform>
  static cudaError_t TransformReduce(void* storage, size_t& bytes, In in, Out out, int64_t count,
                                     Reduce reduce, Transform transform, float initial,
                                     cudaStream_t stream) {
    const cudaLaunchConfig_t config{1, 1, stream};
    return cudaLaunchKernelEx(&config, device_wide_reduce<In, Out, Reduce, Transform>,
                              static_cast<char*>(storage), bytes, in, out, count, reduce, transform,
                              initial);
  }
};

}  // namespace cub
