// A failed assertion ends the launch with an error, as on a GPU, and not the process.
#pragma once

#include <cuda_runtime.h>

#define assert(condition) ((condition) ? void() : device::fail("device-side assert triggered"))
