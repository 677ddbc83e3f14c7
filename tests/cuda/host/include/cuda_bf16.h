#pragma once

#include <cuda_runtime.h>

#pragma GCC visibility push(default)
namespace device {
__attribute__((const)) uint16_t to_bfloat16(float);
}
#pragma GCC visibility pop

struct __nv_bfloat162_raw {
  uint16_t x, y;
};

#define __floats2bfloat162_rn(low, high) \
  __nv_bfloat162_raw { device::to_bfloat16(low), device::to_bfloat16(high) }
