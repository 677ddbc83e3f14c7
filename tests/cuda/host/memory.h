// Checks every access that a kernel makes. Kernels are compiled with -fsanitize=thread,alignment
// but linked against these functions instead of the sanitizers' own.
#pragma once

#include <dlfcn.h>

#include <unordered_map>
#include <vector>

#include "device.h"

namespace device {

struct Buffer {
  Range range;
  uint64_t writable;
};
inline std::vector<Buffer> buffers;

// The last accesses to a word of shared memory.
struct History {
  static constexpr int kSeveral = -1;
  uint64_t block = 0, written_at = 0, read_at = 0;
  int writer, reader;
};
inline std::unordered_map<uintptr_t, History> shared_words;

// Shared memory is the only static data that a kernel's library has.
inline bool is_shared(uintptr_t address) {
  Dl_info data, code;
  return dladdr(reinterpret_cast<void*>(address), &data) && dladdr(running.kernel, &code) &&
         data.dli_fbase == code.dli_fbase;
}

inline void check_shared(uintptr_t word, bool writes) {
  if (!shared_words.count(word) && !is_shared(word)) fail("an access is out of bounds");
  History& last = shared_words[word];
  const bool written_by_other = last.written_at == running.epoch && last.writer != running.thread;
  const bool read_by_other = last.read_at == running.epoch && last.reader != running.thread;
  if (written_by_other || (writes && read_by_other)) fail("a race on shared memory");
  if (writes) {
    last = {running.block, running.epoch, 0, running.thread, 0};
    return;
  }
  if (last.block != running.block) fail("a race: shared memory is read before it is written");
  last.reader = read_by_other ? History::kSeveral : running.thread;
  last.read_at = running.epoch;
}

inline void check(const void* pointer, size_t size, bool writes) {
  const auto address = uintptr_t(pointer);
  if (running.thread < 0 || running.stack.holds(address, size)) return;
  if (!writes && running.parameters.holds(address, size)) return;
  bool is_input = false;
  for (const Buffer& buffer : buffers) {
    if (!buffer.range.holds(address, size)) continue;
    if (buffer.writable || !writes) return;
    is_input = true;
  }
  if (is_input) fail("a write to an input");
  for (uintptr_t word = address; word < address + size; word += 4) check_shared(word, writes);
}

}  // namespace device

// The only memory that the next launches may touch.
DEVICE_EXPORT void device_set_buffers(const device::Buffer* buffers, int64_t count) {
  device::buffers.assign(buffers, buffers + count);
}

#define ACCESS_HOOKS(size)                                                                     \
  DEVICE_EXPORT void __tsan_read##size(void* at) { device::check(at, size, false); }           \
  DEVICE_EXPORT void __tsan_write##size(void* at) { device::check(at, size, true); }           \
  DEVICE_EXPORT void __tsan_unaligned_read##size(void* at) { device::check(at, size, false); } \
  DEVICE_EXPORT void __tsan_unaligned_write##size(void* at) { device::check(at, size, true); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

DEVICE_EXPORT void __tsan_read_range(void* at, size_t size) { device::check(at, size, false); }
DEVICE_EXPORT void __tsan_write_range(void* at, size_t size) { device::check(at, size, true); }
DEVICE_EXPORT void __tsan_init() {}
DEVICE_EXPORT void __ubsan_handle_type_mismatch_v1_abort() { device::fail("misaligned address"); }
