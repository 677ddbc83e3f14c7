// Takes a call of a fused module straight to what answered such a call before, if all its signs
// hold. graph/following/entrance.py fills the table, and gets every other call.
#pragma once

#include "signs.h"

namespace {

// All of a call but its tensors' memory. Unlike a kernel's, it tells 1 from 1.0 and True.
class CallKey : public Description {
 public:
  // False unless the arguments are plain tensors, numbers, strings and built-in containers.
  bool read(PyObject* args, PyObject* kwargs) try {
    const auto modes = c10::impl::tls_local_dispatch_key_set();
    words.append({int64_t(modes.included_.raw_repr()), int64_t(modes.excluded_.raw_repr()),
                  c10::GradMode::is_enabled(), at::impl::torch_function_mode_enabled()});
    return add(args) && (!kwargs || !PyDict_GET_SIZE(kwargs) || add(kwargs));
  } catch (const std::exception&) {
    return false;
  }

 private:
  static constexpr size_t kMostWords = 4096;  // also ends a list that contains itself
  c10::SmallVector<PyObject*, 8> tensors_;

  bool add(PyObject* value) {
    const PyTypeObject* type = Py_TYPE(value);
    words.push_back(intptr_t(type));
    if (words.size() > kMostWords) return false;
    if (type == tensor_type || type == parameter_type) return add_tensor(value);
    if (type == &PyTuple_Type || type == &PyList_Type) {
      words.push_back(PySequence_Fast_GET_SIZE(value));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
        if (!add(PySequence_Fast_ITEMS(value)[i])) return false;
      }
      return true;
    }
    if (type == &PyDict_Type) {
      words.push_back(PyDict_GET_SIZE(value));
      PyObject *name, *held;
      for (Py_ssize_t place = 0; PyDict_Next(value, &place, &name, &held);) {
        if (!PyUnicode_CheckExact(name) || !add(name) || !add(held)) return false;
      }
      return true;
    }
    if (type == &PyUnicode_Type && PyUnicode_IS_ASCII(value)) {
      const size_t length = PyUnicode_GET_LENGTH(value), start = words.size() + 1;
      if (length > kMostWords) return false;
      words.push_back(length);
      words.resize(start + (length + 7) / 8);
      memcpy(words.data() + start, PyUnicode_DATA(value), length);
      return true;
    }
    int overflow = 0;
    if (type == &PyFloat_Type) {
      words.push_back(c10::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value)));
    } else if (type == &PyLong_Type || type == &PyBool_Type) {
      words.push_back(PyLong_AsLongLongAndOverflow(value, &overflow));
    } else {
      return value == Py_None;
    }
    return !overflow;
  }

  bool add_tensor(PyObject* given) {
    const c10::TensorImpl& tensor = implementation_of(given);
    if (!tensor.has_storage() || tensor.is_nested()) return false;
    // Where it stood first, since it matters which arguments are one tensor.
    words.push_back(std::find(tensors_.begin(), tensors_.end(), given) - tensors_.begin());
    words.push_back(tensor.requires_grad());
    tensors_.push_back(given);
    add_layout(tensor);
    return true;
  }
};

// An entrance is a list, and an entry a tuple.
enum { kOwner, kLatest, kTable };
enum { kKey, kSigns, kAnswerer, kRecover };

PyObject* entrance_name;
ternaryfunc call_by_name;  // Python's own slot, which looks `__call__` up

// A new reference, or null.
PyObject* find_entry(PyObject* module, PyObject* args, PyObject* kwargs) {
  PyObject* entrance = PyDict_GetItemWithError(Py_TYPE(module)->tp_dict, entrance_name);
  CallKey key;
  if (!entrance || PyList_GET_ITEM(entrance, kOwner) != module || !key.read(args, kwargs)) {
    return nullptr;
  }
  PyObject* entry = PyList_GET_ITEM(entrance, kLatest);
  if (entry != Py_None && key.equals(PyTuple_GET_ITEM(entry, kKey))) return Py_NewRef(entry);
  PyObject* bytes = key.bytes();
  if (!bytes) return nullptr;
  entry = Py_XNewRef(PyDict_GetItemWithError(PyList_GET_ITEM(entrance, kTable), bytes));
  Py_DECREF(bytes);
  if (entry) PyList_SetItem(entrance, kLatest, Py_NewRef(entry));
  return entry;
}

// recover(error, args, kwargs or None)
PyObject* recover(PyObject* entry, PyObject* args, PyObject* kwargs) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback) PyException_SetTraceback(error, traceback);
  PyObject* result = PyObject_CallFunctionObjArgs(PyTuple_GET_ITEM(entry, kRecover), error, args,
                                                  kwargs ? kwargs : Py_None, nullptr);
  for (PyObject* held : {type, error, traceback}) Py_XDECREF(held);
  return result;
}

PyObject* enter(PyObject* module, PyObject* args, PyObject* kwargs) {
  PyObject* entry = find_entry(module, args, kwargs);
  if (!entry || !signs_hold(PyTuple_GET_ITEM(entry, kSigns))) {
    Py_XDECREF(entry);
    return forget_error() ? call_by_name(module, args, kwargs) : nullptr;
  }
  PyObject* result = PyObject_Call(PyTuple_GET_ITEM(entry, kAnswerer), args, kwargs);
  const bool may_recover = PyTuple_GET_ITEM(entry, kRecover) != Py_None;
  if (!result && may_recover && PyErr_ExceptionMatches(PyExc_Exception)) {
    result = recover(entry, args, kwargs);
  }
  Py_DECREF(entry);
  return result;
}

// key_of(args, kwargs): bytes, or None.
PyObject* key_of(PyObject*, PyObject* call) {
  PyObject *args, *kwargs;
  if (!PyArg_ParseTuple(call, "O!O!", &PyTuple_Type, &args, &PyDict_Type, &kwargs)) return nullptr;
  CallKey key;
  return key.read(args, kwargs) ? key.bytes() : Py_NewRef(Py_None);
}

// open_entrance(the module's own class, entrance)
//
// It takes the class's slot, and leaves its `__call__` for tracers to read. Assigning to that, as
// `recompile` does, has Python set the slot back.
PyObject* open_entrance(PyObject*, PyObject* args) {
  PyObject *kind, *entrance;
  if (!PyArg_ParseTuple(args, "O!O!", &PyType_Type, &kind, &PyList_Type, &entrance)) return nullptr;
  if (!entrance_name) entrance_name = PyUnicode_InternFromString("_fused_entrance");
  if (!entrance_name || PyObject_SetAttr(kind, entrance_name, entrance)) return nullptr;
  ternaryfunc& slot = reinterpret_cast<PyTypeObject*>(kind)->tp_call;
  if (!call_by_name) call_by_name = slot;
  if (slot == call_by_name) slot = enter;
  Py_RETURN_NONE;
}

}  // namespace
