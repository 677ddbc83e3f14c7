// Reads a call's arguments into the key that finds its plan.
#pragma once

#include "torch.h"

#include <string_view>

namespace {

PyTypeObject *tensor_type, *parameter_type;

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

  bool add_optional(const at::TensorBase& tensor) {
    if (!tensor.defined()) words.push_back(kNone);
    return !tensor.defined() || add_tensor(tensor);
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

}  // namespace
