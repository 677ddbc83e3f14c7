// The parts of Python and torch that the shortcut uses.
#pragma once

#include <Python.h>

#include <ATen/EmptyTensor.h>
#include <ATen/core/TensorBase.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

// Declared here because torch's own headers for them take five times as long to compile as the
// shortcut. `attach` checks the layout, and a symbol that has changed fails the import.
struct THPVariable {
  PyObject_HEAD at::TensorBase cdata;
};
PyObject* THPVariable_Wrap(const at::TensorBase&);
namespace at {
int get_num_threads();
namespace impl {
bool torch_function_mode_enabled();
}
}  // namespace at

namespace {
using c10::DispatchKey;
using c10::DispatchKeySet;
}  // namespace
