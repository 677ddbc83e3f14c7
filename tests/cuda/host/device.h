// What the scheduler (device.cpp) and the memory checker (memory.h) know of each other.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define DEVICE_EXPORT extern "C" __attribute__((visibility("default")))

namespace device {

struct Range {
  uintptr_t begin, bytes;
  bool holds(uintptr_t address, size_t size) const {
    return address - begin < bytes && size <= bytes - (address - begin);
  }
};

// The thread that is running. Its epoch changes at each barrier, and its block at each block.
struct Running {
  int thread = -1;  // none: this is host code
  uint64_t block = 0, epoch = 0;
  Range stack, parameters;
  const void* kernel;
};
inline Running running;

}  // namespace device
