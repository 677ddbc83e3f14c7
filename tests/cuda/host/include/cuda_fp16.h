#pragma once

#include <cuda_runtime.h>

#pragma GCC visibility push(default)
namespace device {
__attribute__((const)) uint16_t to_float16(float);
__attribute__((const)) float from_float16(uint16_t);
}  // namespace device
#pragma GCC visibility pop

struct __half2_raw {
  uint16_t x, y;
};

#define __ushort_as_half(bits) (bits)
#define __half2float device::from_float16
#define __floats2half2_rn(low, high) \
  __half2_raw { device::to_float16(low), device::to_float16(high) }
