// A launch as Python planned it, and how it is read.
#pragma once

#include "torch.h"

#include <memory>
#include <optional>
#include <vector>

#include "../abi.h"

namespace {

constexpr size_t kMaxArgsWords = 160, kMaxPointers = 24;

// A tensor that a kernel uses. Slots number the call's tensors, then its outputs.
struct Pointer {
  size_t field, slot;
  int64_t bytes;       // from its first element to its last
  bool copy;           // the kernel needs it contiguous
  bool may_be_output;  // an output at the same address is computed in place
};

struct Output {
  bool wanted;
  std::vector<int64_t> sizes, strides;
  c10::ScalarType dtype;
};

// A device that queues its work on streams. torch's generic interfaces reach it, so the shortcut
// needs no CUDA header.
struct Accelerator {
  using StreamGetter = int32_t (*)(int32_t device_index, void** stream);  // 0 on success
  StreamGetter current_stream;
  c10::Device device;
  c10::Allocator* allocator;
  DispatchKeySet keys;
};

struct Plan {
  std::string name;  // for the profiler
  const char* (*run)(const void*, const fused::Context*);
  std::vector<int64_t> args;
  std::vector<Pointer> pointers;
  std::vector<Output> outputs;
  int64_t workspace;
  bool bypass_cache;
  std::optional<Accelerator> accelerator;
};

// Reads the flat lists of integers that shortcut.py describes things with.
struct Words {
  PyObject* list;
  Py_ssize_t position = 0;

  int64_t next() { return PyLong_AsLongLong(PyList_GetItem(list, position++)); }

  std::vector<int64_t> next_list() {
    std::vector<int64_t> items(next());
    for (int64_t& item : items) item = next();
    return items;
  }

  Output next_output() { return {next() != 0, next_list(), next_list(), c10::ScalarType(next())}; }
};

inline std::shared_ptr<const Plan> read_plan(const std::string& name, Words words) {
  auto next = [&] { return words.next(); };
  auto plan = std::make_shared<Plan>();
  plan->name = name;
  plan->run = reinterpret_cast<decltype(plan->run)>(next());
  plan->workspace = next();
  plan->bypass_cache = next();
  plan->args = words.next_list();
  if (const auto getter = reinterpret_cast<Accelerator::StreamGetter>(next())) {
    const auto* sample = reinterpret_cast<const c10::TensorImpl*>(next());
    const c10::Device device = sample->device();
    const DispatchKeySet keys(c10::computeDispatchKey({}, c10::kStrided, device));
    plan->accelerator = {getter, device, sample->storage().allocator(), keys};
    if (!plan->accelerator->allocator) return nullptr;
  }
  for (int64_t count = next(); count > 0; --count) {
    plan->pointers.push_back({size_t(next()), size_t(next()), next(), next() != 0, next() != 0});
  }
  for (int64_t count = next(); count > 0; --count) {
    plan->outputs.push_back(words.next_output());
  }
  const bool fits = plan->args.size() <= kMaxArgsWords && plan->pointers.size() <= kMaxPointers;
  return fits ? plan : nullptr;
}

}  // namespace
