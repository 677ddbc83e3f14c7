// A Python extension that replays launches which Python has already planned.
//
// A small op costs less than torch's dispatcher, so a call on plain tensors skips it: this looks up
// the call's shapes, strides and scalars, allocates the outputs and runs the kernel. It knows no
// op. Whatever it has not seen, or that torch might want to intercept, it declines.
// It also holds the checks that come before a fused model's ops.
#include "entrance.h"
#include "replay.h"

namespace {

// call(args, out, outermost): the result; True if the call needs gradients; None if declined.
PyObject* call_op(PyObject* self, PyObject* const* argv, Py_ssize_t) try {
  const Table& table = table_of(self);
  Call call;
  if (is_intercepted(table.follows_autocast) || !call.read(argv[0], argv[1])) Py_RETURN_NONE;
  const auto found = table.plans.find(call.key());
  if (found == table.plans.end()) Py_RETURN_NONE;
  if (call.requires_grad && c10::GradMode::is_enabled()) {
    return Py_NewRef(argv[1] == Py_None ? Py_True : Py_None);
  }
  // Another thread may empty the table while the kernel runs.
  const std::shared_ptr<const Plan> plan = found->second;
  Owned owned;
  const Caller caller{.holds_gil = true, .is_profiled = argv[2] == Py_True};
  if (!plan || !replay(*plan, call, owned, caller)) Py_RETURN_NONE;
  return wrap_outputs(*plan, call);
} catch (const std::exception&) {
  // The slow path fails in the same way, and raises what torch would.
  Py_RETURN_NONE;
}

// remember(args, out, plan or None)
PyObject* remember(PyObject* self, PyObject* const* argv, Py_ssize_t) try {
  Table& table = table_of(self);
  Call call;
  if (!call.read(argv[0], argv[1])) Py_RETURN_NONE;
  if (table.plans.size() >= kMaxPlans) table.plans.clear();
  auto& plan = table.plans[std::string(call.key())];
  if (argv[2] != Py_None) plan = read_plan(table.name, {argv[2]});
  Py_RETURN_NONE;
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

PyMethodDef kCall{"call", PyCFunction(call_op), METH_FASTCALL, nullptr};
PyMethodDef kRemember{"remember", PyCFunction(remember), METH_FASTCALL, nullptr};

// table(name, follows_autocast): the call and remember functions of a new, empty table.
PyObject* new_table(PyObject*, PyObject* args) {
  const char* name;
  int follows_autocast;
  if (!PyArg_ParseTuple(args, "sp", &name, &follows_autocast)) return nullptr;
  PyObject* self = PyCapsule_New(new Table{name, follows_autocast != 0, {}}, nullptr,
                                 [](PyObject* capsule) { delete &table_of(capsule); });
  if (!self) return nullptr;
  PyObject* functions =
      Py_BuildValue("NN", PyCFunction_New(&kCall, self), PyCFunction_New(&kRemember, self));
  Py_DECREF(self);
  return functions;
}

// attach(Parameter, a tensor, its _cdata, the settings' address): whether tensors are laid out as
// torch.h assumes.
PyObject* attach(PyObject*, PyObject* args) {
  PyObject *parameter, *tensor;
  unsigned long long impl, context;
  if (!PyArg_ParseTuple(args, "OOKK", &parameter, &tensor, &impl, &context)) return nullptr;
  tensor_type = Py_TYPE(tensor);
  parameter_type = reinterpret_cast<PyTypeObject*>(parameter);
  settings = reinterpret_cast<const fused::Context*>(context);
  const at::TensorBase& unpacked = reinterpret_cast<THPVariable*>(tensor)->cdata;
  return PyBool_FromLong(uintptr_t(unpacked.unsafeGetTensorImpl()) == impl);
}

// recycle(the most bytes to keep): how many are kept.
PyObject* recycle(PyObject*, PyObject* limit) {
  const size_t bytes = PyLong_AsSize_t(limit);
  return PyErr_Occurred() ? nullptr : PyLong_FromSize_t(fused::recycling::shelf.limit(bytes));
}

// empty(an output's words): a CPU tensor in recycled memory.
PyObject* empty(PyObject*, PyObject* words) try {
  return THPVariable_Wrap(allocate(Words{words}.next_output(), std::nullopt));
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

PyObject* replay_address(PyObject*, PyObject*) {
  return PyLong_FromVoidPtr(reinterpret_cast<void*>(static_cast<Replay*>(replay)));
}

PyMethodDef kMethods[] = {{"recycle", recycle, METH_O, nullptr},
                          {"replay_address", replay_address, METH_NOARGS, nullptr},
                          {"empty", empty, METH_O, nullptr},
                          {"table", new_table, METH_VARARGS, nullptr},
                          {"hold", hold, METH_O, nullptr},
                          {"layout_of", layout_of, METH_VARARGS, nullptr},
                          {"key_of", key_of, METH_VARARGS, nullptr},
                          {"open_entrance", open_entrance, METH_VARARGS, nullptr},
                          {"attach", attach, METH_VARARGS, nullptr},
                          {}};
PyModuleDef kModule{PyModuleDef_HEAD_INIT, "shortcut", nullptr, -1, kMethods};

}  // namespace

PyMODINIT_FUNC PyInit_shortcut() { return PyModule_Create(&kModule); }
