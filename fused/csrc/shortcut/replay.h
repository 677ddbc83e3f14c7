// Runs a plan on the tensors of a call.
#pragma once

#include "torch.h"

#include <ATen/SequenceNumber.h>

#include "recycling.h"
#include "table.h"

namespace {

constexpr int64_t kBytesWorthReleasingGil = 1 << 16;

const fused::Context* settings;

at::TensorBase allocate(const Output& output, const std::optional<Accelerator>& accelerator) {
  if (accelerator) {
    return at::detail::empty_strided_generic(output.sizes, output.strides, accelerator->allocator,
                                             accelerator->keys, output.dtype);
  }
  return at::detail::empty_strided_generic(output.sizes, output.strides,
                                           fused::recycling::allocator,
                                           DispatchKeySet(DispatchKey::CPU), output.dtype);
}

bool outputs_overlap(const Plan& plan, const Call& call) {
  for (const Pointer& output : plan.pointers) {
    if (output.slot < call.inputs) continue;
    const auto written = uintptr_t(call.tensors[output.slot]->const_data_ptr());
    for (const Pointer& other : plan.pointers) {
      if (other.slot == output.slot || other.copy) continue;
      const auto used = uintptr_t(call.tensors[other.slot]->const_data_ptr());
      const bool in_place = other.may_be_output && used == written;
      if (!in_place && used < written + output.bytes && written < used + other.bytes) return true;
    }
  }
  return false;
}

bool launch(const Plan& plan, Call& call, Owned& owned, bool holds_gil) {
  // Allocations and launches go to the current device, which need not be the tensors'.
  c10::OptionalDeviceGuard guard;
  if (plan.accelerator) guard.reset_device(plan.accelerator->device);
  size_t owned_count = 0;
  const bool allocates = call.tensors.size() == call.inputs;
  if (allocates) {
    for (const Output& output : plan.outputs) {
      if (!output.wanted) continue;
      call.tensors.push_back(&(owned[owned_count++] = allocate(output, plan.accelerator)));
    }
  } else {
    if (outputs_overlap(plan, call)) return false;
    for (size_t slot = call.inputs; slot < call.tensors.size(); ++slot) {
      call.tensors[slot]->unsafeGetTensorImpl()->bump_version();
    }
  }

  int64_t args[kMaxArgsWords], bytes = 0;
  std::copy(plan.args.begin(), plan.args.end(), args);
  for (const Pointer& pointer : plan.pointers) {
    const at::TensorBase* tensor = call.tensors[pointer.slot];
    if (pointer.copy) tensor = &(owned[owned_count++] = tensor->contiguous());
    args[pointer.field] = intptr_t(pointer.slot < call.inputs ? tensor->const_data_ptr()
                                                              : tensor->mutable_data_ptr());
    if (!args[pointer.field]) return false;  // its storage has been freed
    bytes += pointer.bytes;
  }

  // An accelerator reuses freed memory only on the same stream, so nothing waits for the kernel.
  const auto& accelerator = plan.accelerator;
  c10::DataPtr workspace;
  if (plan.workspace) {
    c10::Allocator* allocator = accelerator ? accelerator->allocator : c10::GetCPUAllocator();
    workspace = allocator->allocate(plan.workspace);
  }
  fused::Context context = *settings;
  if (accelerator && accelerator->current_stream(accelerator->device.index(), &context.stream)) {
    return false;
  }
  context.threads = at::get_num_threads();
  context.bypass_cache = plan.bypass_cache && (!allocates || fused::recycling::was_recycled);
  context.workspace = workspace.get();
  const bool releases_gil = holds_gil && bytes >= kBytesWorthReleasingGil;
  PyThreadState* released = releases_gil ? PyEval_SaveThread() : nullptr;
  const char* error = plan.run(args, &context);
  if (released) PyEval_RestoreThread(released);
  return !error;
}

bool replay(const Plan& plan, Call& call, Owned& owned, Caller caller) try {
  if (caller.is_profiled && at::hasCallbacks()) {
    at::RecordFunction profiled(at::RecordScope::FUNCTION);
    const int64_t node = caller.is_recorded ? at::sequence_number::peek() : -1;
    if (profiled.isActive()) profiled.before(std::string_view(plan.name), node);
    return launch(plan, call, owned, caller.holds_gil);
  }
  return launch(plan, call, owned, caller.holds_gil);
} catch (const std::exception&) {
  return false;
}

}  // namespace
