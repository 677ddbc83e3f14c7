// For launch/prefetch.py. A prefetch never faults, so an address may be stale.
#include "abi.h"

FUSED_EXPORT void fused_prefetch(const char* const* addresses, int64_t count) {
  for (int64_t i = 0; i < count; ++i) __builtin_prefetch(addresses[i], 0, 2);
}
