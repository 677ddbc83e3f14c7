// Runs a backward pass: from its plan if there is one, and otherwise in Python, which plans it.
#pragma once

#include "gradient.h"

namespace {

// A gradient that keeps arriving in new layouts is left to Python.
constexpr size_t kMaxBackwardPlans = 16;

// The shortcut's, so that outputs share its recycled memory.
Replay* replay;

std::vector<Source> read_sources(PyObject* list) {
  Words words{list};
  std::vector<Source> sources(words.next());
  for (Source& source : sources) {
    source = {words.next(), words.next() != 0, words.next_list(), words.next_list()};
  }
  return sources;
}

// From ([(table, arguments, sources)], sources). False if a step is no kernel's launch.
bool read_backward_plan(PyObject* description, BackwardPlan& plan) {
  PyObject* steps = PyTuple_GET_ITEM(description, 0);
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(steps); ++i) {
    PyObject* step = PyList_GET_ITEM(steps, i);
    const auto launch = find_plan(PyTuple_GET_ITEM(step, 0), PyTuple_GET_ITEM(step, 1));
    if (!launch) return false;
    plan.steps.push_back({launch, read_sources(PyTuple_GET_ITEM(step, 2))});
    if (plan.steps.back().inputs.size() > kMaxPointers) return false;
  }
  plan.results = read_sources(PyTuple_GET_ITEM(description, 1));
  return true;
}

at::Tensor tensor_of(const Source& source, const variable_list& values) {
  if (source.value < 0) return {};
  const at::Tensor& value = values[source.value];
  return source.is_view ? value.as_strided(source.sizes, source.strides) : value;
}

// False if a kernel refused its data, which Python then meets too, and words.
bool replay_backward(const BackwardPlan& plan, variable_list& values, variable_list& results) {
  for (const Step& step : plan.steps) {
    at::Tensor inputs[kMaxPointers];
    Call call;
    for (const Source& source : step.inputs) {
      call.tensors.push_back(&(inputs[call.inputs++] = tensor_of(source, values)));
    }
    Owned owned;
    if (!replay(*step.plan, call, owned, {.holds_gil = false, .is_profiled = true})) return false;
    for (size_t slot = call.inputs; slot < call.tensors.size(); ++slot) {
      values.emplace_back(*call.tensors[slot]);
    }
  }
  results.reserve(plan.results.size());
  for (const Source& source : plan.results) results.push_back(tensor_of(source, values));
  return true;
}

variable_list differentiate(Gradient& gradient, int64_t wanted, variable_list values) {
  Call call;
  call.words.push_back(wanted);
  // With gradients enabled, this pass is itself being recorded for a double backward.
  bool may_plan = !c10::GradMode::is_enabled() && !is_intercepted(false);
  for (const at::Tensor& value : values) may_plan = may_plan && call.add_optional(value);
  if (may_plan) {
    const BackwardPlan* known = nullptr;
    {
      const std::lock_guard lock(gradient.mutex);
      for (const auto& plan : gradient.plans) {
        if (c10::IntArrayRef(plan->key) == c10::IntArrayRef(call.words)) known = plan.get();
      }
      may_plan = !known && gradient.plans.size() < kMaxBackwardPlans;
    }
    if (known && known->is_regular) {
      const size_t given = values.size();
      variable_list results;
      if (replay_backward(*known, values, results)) return results;
      values.resize(given);
    }
  }
  Gil gil;
  const Reference answer{call_python(gradient, wanted, values, may_plan)};
  if (may_plan) {
    auto plan = std::make_shared<BackwardPlan>();
    plan->key.assign(call.words.begin(), call.words.end());
    PyObject* description = PyTuple_GET_ITEM(answer.object, 1);
    plan->is_regular = description != Py_None && read_backward_plan(description, *plan);
    const std::lock_guard lock(gradient.mutex);
    gradient.plans.push_back(std::move(plan));
  }
  return results_of(answer.object);
}

}  // namespace
