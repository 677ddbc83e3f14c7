// A Python extension that records calls for autograd, and replays their backward passes.
//
// A node written in Python costs more than a small op's whole gradient. Like the shortcut, whose
// plans it runs, this knows no op, and declines what it has not seen.
#include "node.h"

namespace {

using Gradients = ByKey<std::shared_ptr<Gradient>>;

Gradients& gradients_of(PyObject* capsule) {
  return *static_cast<Gradients*>(PyCapsule_GetPointer(capsule, nullptr));
}

// apply(args): the result, with its history; None if declined.
PyObject* apply(PyObject* self, PyObject* args) try {
  Call call;
  if (is_intercepted(false) || !call.read(args, Py_None)) Py_RETURN_NONE;
  if (!call.requires_grad || !c10::GradMode::is_enabled() || c10::InferenceMode::is_enabled()) {
    Py_RETURN_NONE;
  }
  const Gradients& gradients = gradients_of(self);
  const auto found = gradients.find(call.key());
  if (found == gradients.end()) Py_RETURN_NONE;
  const std::shared_ptr<Gradient> gradient = found->second;
  Owned owned;
  const Caller caller{.holds_gil = true, .is_profiled = true, .is_recorded = true};
  if (!replay(*gradient->forward, call, owned, caller)) Py_RETURN_NONE;
  torch::autograd::edge_list edges;
  edges.reserve(call.inputs);
  for (size_t slot = 0; slot < call.inputs; ++slot) {
    const auto& input = static_cast<const at::Tensor&>(*call.tensors[slot]);
    edges.push_back(torch::autograd::impl::gradient_edge(input));
  }
  c10::make_intrusive<FusedNode>(gradient, std::move(edges))->record(call);
  return wrap_outputs(*gradient->forward, call);
} catch (const std::exception&) {
  return raise_current_exception();
}

// remember(the shortcut's table, args, name, identity, saved slots, the backward pass in Python)
PyObject* remember(PyObject* self, PyObject* described) try {
  PyObject *table, *args, *saved, *in_python;
  const char *name, *identity;
  if (!PyArg_ParseTuple(described, "OOssOO", &table, &args, &name, &identity, &saved, &in_python)) {
    return nullptr;
  }
  Call call;
  const auto forward = find_plan(table, args);
  if (!forward || !call.read(args, Py_None)) Py_RETURN_NONE;
  const std::shared_ptr<Gradient> gradient(
      new Gradient{name, identity, forward, Words{saved}.next_list(), Py_NewRef(in_python)});
  Gradients& gradients = gradients_of(self);
  if (gradients.size() >= kMaxPlans) gradients.clear();
  gradients.emplace(call.key(), gradient);
  Py_RETURN_NONE;
} catch (const std::exception&) {
  return raise_current_exception();
}

PyMethodDef kApply{"apply", apply, METH_O, nullptr};
PyMethodDef kRemember{"remember", remember, METH_VARARGS, nullptr};

// table(): the apply and remember functions of a new, empty table.
PyObject* new_table(PyObject*, PyObject*) {
  const Reference self{PyCapsule_New(new Gradients, nullptr,
                                     [](PyObject* capsule) { delete &gradients_of(capsule); })};
  if (!self.object) return nullptr;
  return Py_BuildValue("NN", PyCFunction_New(&kApply, self.object),
                       PyCFunction_New(&kRemember, self.object));
}

bool torch_reads_our_errors() try {
  PyErr_SetNone(PyExc_LookupError);
  throw python_error();
} catch (const std::exception&) {
  raise_current_exception();
  const bool is_ours = PyErr_ExceptionMatches(PyExc_LookupError);
  PyErr_Clear();
  return is_ours;
}

// attach(Tensor, Parameter, the shortcut's Replay, load_compiled_autograd): whether it can work.
PyObject* attach(PyObject*, PyObject* args) {
  unsigned long long address;
  if (!PyArg_ParseTuple(args, "OOKO", &tensor_type, &parameter_type, &address,
                        &load_compiled_autograd)) {
    return nullptr;
  }
  Py_INCREF(load_compiled_autograd);
  replay = reinterpret_cast<Replay*>(address);
  return PyBool_FromLong(torch_reads_our_errors());
}

PyMethodDef kMethods[] = {
    {"table", new_table, METH_NOARGS, nullptr}, {"attach", attach, METH_VARARGS, nullptr}, {}};
PyModuleDef kModule{PyModuleDef_HEAD_INIT, "autograd", nullptr, -1, kMethods};

}  // namespace

PyMODINIT_FUNC PyInit_autograd() { return PyModule_Create(&kModule); }
