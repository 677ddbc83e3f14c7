// Calls into Python from autograd's engine, which holds no GIL.
#pragma once

#include "../shortcut/torch.h"

#include <exception>
#include <string>
#include <utility>

namespace {

struct Gil {
  const PyGILState_STATE state = PyGILState_Ensure();
  ~Gil() { PyGILState_Release(state); }
};

// An owned reference, which any thread may drop.
struct Reference {
  PyObject* object = nullptr;

  Reference(PyObject* owned = nullptr) : object(owned) {}
  Reference(const Reference& other) : object(other.object) {
    Gil gil;
    Py_XINCREF(object);
  }
  Reference& operator=(const Reference&) = delete;
  ~Reference() {
    if (!object || !Py_IsInitialized()) return;
    Gil gil;
    Py_DECREF(object);
  }
  PyObject* release() { return std::exchange(object, nullptr); }
};

}  // namespace

// How torch carries a Python exception between threads. Its own declaration brings in pybind11,
// which would add more than half to the build. `attach` checks that torch reads this one alike.
struct python_error : std::exception {
  Reference type, value, traceback;
  std::string message = "python_error";

  python_error() { PyErr_Fetch(&type.object, &value.object, &traceback.object); }
  const char* what() const noexcept override { return message.c_str(); }
};

namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
}

namespace {

PyObject* checked(PyObject* result) {
  if (!result) throw python_error();
  return result;
}

PyObject* raise_current_exception() {
  torch::translate_exception_to_python(std::current_exception());
  return nullptr;
}

}  // namespace
