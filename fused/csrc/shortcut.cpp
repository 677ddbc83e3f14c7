// A Python extension that replays launches which Python has already planned.
//
// A small op costs less than torch's dispatcher, so a call on plain tensors skips it: this looks up
// the call's shapes, strides and scalars, allocates the outputs and runs the kernel. It knows no
// op. Whatever it has not seen, or that torch might want to intercept, it declines.
#include <Python.h>

#include <ATen/EmptyTensor.h>
#include <ATen/core/TensorBase.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "abi.h"
#include "recycling.h"

// Declared here because torch's own headers for them take five times as long to compile as this
// file. `attach` checks the layout, and a symbol that has changed fails the import.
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

constexpr size_t kMaxPlans = 4096;  // for each op; the table is emptied when it is full
constexpr size_t kMaxArgsWords = 40;
constexpr int64_t kBytesWorthReleasingGil = 1 << 16;

PyTypeObject *tensor_type, *parameter_type;
const fused::Context* settings;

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

// A device that queues its work on streams. torch's generic interfaces reach it, so this file needs
// no CUDA header.
struct Accelerator {
  using StreamGetter = int32_t (*)(int32_t device_index, void** stream);  // 0 on success
  StreamGetter current_stream;
  c10::Device device;
  c10::Allocator* allocator;
  DispatchKeySet keys;
};

struct Plan {
  const char* (*run)(const void*, const fused::Context*);
  std::vector<int64_t> args;
  std::vector<Pointer> pointers;
  std::vector<Output> outputs;
  int64_t workspace;
  bool bypass_cache;
  std::optional<Accelerator> accelerator;
};

struct StringHash : std::hash<std::string_view> {
  using is_transparent = void;
};

struct Table {
  std::string name;
  bool follows_autocast;
  // A null plan stands for a call that is known to have kernels, but has only been differentiated.
  std::unordered_map<std::string, std::shared_ptr<const Plan>, StringHash, std::equal_to<>> plans;
};

// What decides a plan: everything about a call but its data.
struct Call {
  c10::SmallVector<int64_t, 96> words;
  c10::SmallVector<const at::TensorBase*, 12> tensors;
  size_t inputs = 0;
  bool requires_grad = false;

  bool read(PyObject* args, PyObject* out) {
    if (!PyTuple_CheckExact(args) || !add(args)) return false;
    inputs = tensors.size();
    return add(out);
  }

  std::string_view key() const {
    return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
  }

 private:
  enum Tag { kNone, kTensor, kNumber, kLargeInteger, kString, kSequence, kGpu };

  bool add(PyObject* value) {
    if (value == Py_None) {
      words.push_back(kNone);
    } else if (Py_TYPE(value) == tensor_type || Py_TYPE(value) == parameter_type) {
      return add_tensor(reinterpret_cast<THPVariable*>(value)->cdata);
    } else if (PyFloat_Check(value)) {
      words.append({kNumber, c10::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value))});
    } else if (PyLong_Check(value)) {
      // Plans are made after torch has converted the arguments, so 1 must find the plan for 1.0.
      int overflow;
      const int64_t n = PyLong_AsLongLongAndOverflow(value, &overflow);
      if (overflow) return false;
      const bool small = n == int32_t(n);
      words.append(
          {small ? kNumber : kLargeInteger, small ? c10::bit_cast<int64_t>(double(n)) : n});
    } else if (PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value)) {
      const size_t length = PyUnicode_GET_LENGTH(value);
      int64_t text[2] = {};
      if (length > sizeof(text)) return false;
      memcpy(text, PyUnicode_DATA(value), length);
      words.append({int64_t(kString + 8 * length), text[0], text[1]});
    } else if (PyTuple_Check(value) || PyList_CheckExact(value)) {
      const Py_ssize_t length = PySequence_Fast_GET_SIZE(value);
      if (words.size() > 1024) return false;  // also ends a list that contains itself
      words.push_back(kSequence + 8 * length);
      for (Py_ssize_t i = 0; i < length; ++i) {
        if (!add(PySequence_Fast_ITEMS(value)[i])) return false;
      }
    } else {
      return false;
    }
    return true;
  }

  bool add_tensor(const at::TensorBase& tensor) {
    static const DispatchKeySet kPlain{DispatchKey::CPU, DispatchKey::ADInplaceOrView,
                                       DispatchKey::AutogradCPU, DispatchKey::AutocastCPU};
    const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    if ((impl->key_set() | kPlain) != kPlain) {
      const DispatchKeySet plain_gpu{DispatchKey::CUDA, DispatchKey::ADInplaceOrView,
                                     DispatchKey::AutogradCUDA, DispatchKey::AutocastCUDA};
      if ((impl->key_set() | plain_gpu) != plain_gpu) return false;
      words.push_back(kGpu + 8 * impl->device().index());
    }
    if (!impl->has_storage()) return false;
    if (impl->autograd_meta()) {
      if (reinterpret_cast<const at::TensorBase&>(impl->_fw_grad(0, tensor)).defined())
        return false;
      requires_grad |= impl->requires_grad();
    }
    const auto sizes = impl->sizes(), strides = impl->strides();
    words.push_back(kTensor + 8 * (int64_t(tensor.scalar_type()) + 256 * sizes.size()));
    words.append(sizes.begin(), sizes.end());
    words.append(strides.begin(), strides.end());
    tensors.push_back(&tensor);
    return true;
  }
};

// Whether a mode, a tracer, a functorch transform or autocast expects to see this call.
bool is_intercepted(const Table& table) {
  constexpr DispatchKeySet kAutocast{DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA};
  const auto local = c10::impl::tls_local_dispatch_key_set();
  return (local.included_ | c10::default_included_set) != c10::default_included_set ||
         (table.follows_autocast && !local.excluded_.isSupersetOf(kAutocast)) ||
         at::impl::torch_function_mode_enabled();
}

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

PyObject* wrap_outputs(const Plan& plan, const Call& call) {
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

PyObject* launch(const Plan& plan, Call& call) {
  // Allocations and launches go to the current device, which need not be the tensors'.
  c10::OptionalDeviceGuard guard;
  if (plan.accelerator) guard.reset_device(plan.accelerator->device);
  at::TensorBase owned[kMaxArgsWords / 2];  // fresh outputs, and contiguous copies
  size_t owned_count = 0;
  const bool allocates = call.tensors.size() == call.inputs;
  if (allocates) {
    for (const Output& output : plan.outputs) {
      if (!output.wanted) continue;
      call.tensors.push_back(&(owned[owned_count++] = allocate(output, plan.accelerator)));
    }
  } else {
    if (outputs_overlap(plan, call)) Py_RETURN_NONE;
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
    if (!args[pointer.field]) Py_RETURN_NONE;  // its storage has been freed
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
    Py_RETURN_NONE;
  }
  context.threads = at::get_num_threads();
  context.bypass_cache = plan.bypass_cache && (!allocates || fused::recycling::was_recycled);
  context.workspace = workspace.get();
  PyThreadState* released = bytes >= kBytesWorthReleasingGil ? PyEval_SaveThread() : nullptr;
  const char* error = plan.run(args, &context);
  if (released) PyEval_RestoreThread(released);
  // Python's own launcher meets the same error, and words it.
  if (error) Py_RETURN_NONE;
  return wrap_outputs(plan, call);
}

Table& table_of(PyObject* capsule) {
  return *static_cast<Table*>(PyCapsule_GetPointer(capsule, nullptr));
}

// call(args, out, outermost): the result; True if the call needs gradients; None if declined.
PyObject* call_op(PyObject* self, PyObject* const* argv, Py_ssize_t) try {
  const Table& table = table_of(self);
  Call call;
  if (is_intercepted(table) || !call.read(argv[0], argv[1])) Py_RETURN_NONE;
  const auto found = table.plans.find(call.key());
  if (found == table.plans.end()) Py_RETURN_NONE;
  if (call.requires_grad && c10::GradMode::is_enabled()) {
    return Py_NewRef(argv[1] == Py_None ? Py_True : Py_None);
  }
  // Another thread may empty the table while the kernel runs.
  const std::shared_ptr<const Plan> plan = found->second;
  if (!plan) Py_RETURN_NONE;
  if (argv[2] == Py_True && at::hasCallbacks()) {
    at::RecordFunction profiled(at::RecordScope::FUNCTION);
    if (profiled.isActive()) profiled.before(std::string_view(table.name));
    return launch(*plan, call);
  }
  return launch(*plan, call);
} catch (const std::exception&) {
  // The slow path fails in the same way, and raises what torch would.
  Py_RETURN_NONE;
}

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

std::shared_ptr<const Plan> read_plan(Words words) {
  auto next = [&] { return words.next(); };
  auto plan = std::make_shared<Plan>();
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
  const bool fits =
      plan->args.size() <= kMaxArgsWords && plan->pointers.size() <= kMaxArgsWords / 2;
  return fits ? plan : nullptr;
}

// remember(args, out, plan or None)
PyObject* remember(PyObject* self, PyObject* const* argv, Py_ssize_t) try {
  Table& table = table_of(self);
  Call call;
  if (!call.read(argv[0], argv[1])) Py_RETURN_NONE;
  if (table.plans.size() >= kMaxPlans) table.plans.clear();
  auto& plan = table.plans[std::string(call.key())];
  if (argv[2] != Py_None) plan = read_plan({argv[2]});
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
// this file assumes.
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

PyMethodDef kMethods[] = {{"recycle", recycle, METH_O, nullptr},
                          {"empty", empty, METH_O, nullptr},
                          {"table", new_table, METH_VARARGS, nullptr},
                          {"attach", attach, METH_VARARGS, nullptr},
                          {}};
PyModuleDef kModule{PyModuleDef_HEAD_INIT, "shortcut", nullptr, -1, kMethods};

}  // namespace

PyMODINIT_FUNC PyInit_shortcut() { return PyModule_Create(&kModule); }
