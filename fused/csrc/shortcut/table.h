// One op's plans, and what it takes to run one. The autograd node shares these.
#pragma once

#include <unordered_map>

#include "call.h"
#include "plan.h"

namespace {

constexpr size_t kMaxPlans = 4096;  // for each op; the table is emptied when it is full

struct StringHash : std::hash<std::string_view> {
  using is_transparent = void;
};

template <class Value>
using ByKey = std::unordered_map<std::string, Value, StringHash, std::equal_to<>>;

struct Table {
  std::string name;
  bool follows_autocast;
  // A null plan stands for a call that is known to have kernels, but has only been differentiated.
  ByKey<std::shared_ptr<const Plan>> plans;
};

inline Table& table_of(PyObject* capsule) {
  return *static_cast<Table*>(PyCapsule_GetPointer(capsule, nullptr));
}

inline std::shared_ptr<const Plan> find_plan(PyObject* capsule, PyObject* args) {
  Call call;
  if (!call.read(args, Py_None)) return nullptr;
  const auto& plans = table_of(capsule).plans;
  const auto found = plans.find(call.key());
  return found == plans.end() ? nullptr : found->second;
}

// Whether a mode, a tracer, a functorch transform or autocast expects to see a call.
inline bool is_intercepted(bool follows_autocast) {
  constexpr DispatchKeySet kAutocast{DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA};
  const auto local = c10::impl::tls_local_dispatch_key_set();
  return (local.included_ | c10::default_included_set) != c10::default_included_set ||
         (follows_autocast && !local.excluded_.isSupersetOf(kAutocast)) ||
         at::impl::torch_function_mode_enabled();
}

using Owned = at::TensorBase[kMaxPointers];  // fresh outputs, and contiguous copies

struct Caller {
  bool holds_gil;
  bool is_profiled;  // false if the dispatcher has already told the profiler
  bool is_recorded;  // autograd's next node will be this call's
};

// Adds the outputs to the call's tensors. If it declines, Python's launcher will say why.
using Replay = bool(const Plan&, Call&, Owned&, Caller);

inline PyObject* wrap_outputs(const Plan& plan, const Call& call) {
  size_t slot = call.inputs;
  if (plan.outputs.size() == 1) return THPVariable_Wrap(*call.tensors[slot]);
  PyObject* tuple = PyTuple_New(plan.outputs.size());
  for (size_t i = 0; tuple && i < plan.outputs.size(); ++i) {
    PyObject* item =
        plan.outputs[i].wanted ? THPVariable_Wrap(*call.tensors[slot++]) : Py_NewRef(Py_None);
    if (item) PyTuple_SET_ITEM(tuple, i, item);
    if (!item) Py_CLEAR(tuple);
  }
  return tuple;
}

}  // namespace
