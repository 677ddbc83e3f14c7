// An op's gradient as data. dispatching/gradient_plans.py writes it.
#pragma once

#include "python.h"

#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/variable.h>

#include <mutex>

#include "../shortcut/table.h"

namespace {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

// One of a backward pass's values, or a view of it. They are numbered: the incoming gradients, the
// saved tensors, and then the outputs of each step.
struct Source {
  int64_t value;  // negative for no tensor
  bool is_view;
  std::vector<int64_t> sizes, strides;
};

struct Step {
  std::shared_ptr<const Plan> plan;
  std::vector<Source> inputs;
};

struct BackwardPlan {
  std::vector<int64_t> key;  // the layouts of the gradients and saved tensors, and what is wanted
  bool is_regular;           // otherwise only Python can run it
  std::vector<Step> steps;
  std::vector<Source> results;  // one for each tensor that the op was given
};

// For every call with the same shapes, strides and scalars.
struct Gradient {
  std::string name;      // of the node
  std::string identity;  // equal where `in_python` computes the same
  std::shared_ptr<const Plan> forward;
  std::vector<int64_t> saved;  // slots of the forward call; negative for no tensor
  // (wanted as bits, the gradients and saved tensors, whether to plan) -> (results, plan or None)
  Reference in_python;
  std::mutex mutex;
  std::vector<std::shared_ptr<const BackwardPlan>> plans;
};

// What `in_python` returns. It needs the GIL.
inline PyObject* call_python(const Gradient& gradient, int64_t wanted, const variable_list& values,
                             bool plan) {
  const Reference wrapped{checked(PyTuple_New(values.size()))};
  for (size_t i = 0; i < values.size(); ++i) {
    PyTuple_SET_ITEM(wrapped.object, i, checked(THPVariable_Wrap(values[i])));
  }
  return checked(PyObject_CallFunction(gradient.in_python.object, "LOO", (long long)wanted,
                                       wrapped.object, plan ? Py_True : Py_False));
}

inline variable_list results_of(PyObject* answer) {
  PyObject* tensors = PyTuple_GET_ITEM(answer, 0);
  variable_list results(PyTuple_GET_SIZE(tensors));
  for (size_t i = 0; i < results.size(); ++i) {
    PyObject* item = PyTuple_GET_ITEM(tensors, i);
    if (item != Py_None) results[i] = at::Tensor(reinterpret_cast<THPVariable*>(item)->cdata);
  }
  return results;
}

// What compiled.cpp exports for a node.
struct CompiledAutograd {
  void (*collect)(const Gradient&, int64_t wanted, const std::vector<SavedVariable>& saved,
                  size_t inputs, torch::dynamo::autograd::CompiledNodeArgs&);
  variable_list (*trace)(torch::autograd::Node&, std::shared_ptr<const Gradient>, int64_t wanted,
                         std::vector<SavedVariable>& saved, const variable_list& grads,
                         torch::dynamo::autograd::SwapSavedVariables&);
};

}  // namespace
