// Checks in bulk that Python objects and tensors are as they were noted.
// graph/following/signs.py says what each sign means, and has the same check in Python.
#pragma once

#include "call.h"

#include <string_view>

namespace {

struct Description {
  c10::SmallVector<int64_t, 64> words;

  // All of a strided tensor but its memory.
  void add_layout(const c10::TensorImpl& tensor) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    words.push_back(tensor.key_set().raw_repr());
    words.push_back(int64_t(tensor.dtype().toScalarType()) << 48 |
                    int64_t(uint8_t(tensor.device().index())) << 32 | sizes.size());
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      words.push_back(sizes[axis]);
      words.push_back(strides[axis]);
    }
  }

  std::string_view view() const {
    return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
  }
  PyObject* bytes() const { return PyBytes_FromStringAndSize(view().data(), view().size()); }
  bool equals(PyObject* noted) const {
    return PyBytes_Check(noted) &&
           view() == std::string_view(PyBytes_AS_STRING(noted), PyBytes_GET_SIZE(noted));
  }
};

const c10::TensorImpl& implementation_of(PyObject* tensor) {
  return *reinterpret_cast<THPVariable*>(tensor)->cdata.unsafeGetTensorImpl();
}

// False if torch will not tell, as of a sparse tensor.
bool describe_weight(Description& description, PyObject* weight, PyObject* with_address) try {
  const c10::TensorImpl& tensor = implementation_of(weight);
  if (!tensor.has_storage() || tensor.key_set().has(DispatchKey::Python)) return false;
  description.add_layout(tensor);
  if (with_address == Py_True) description.words.push_back(intptr_t(tensor.data()));
  return true;
} catch (const std::exception&) {
  return false;
}

// Takes over a new reference, which is null after an error.
bool is_object(PyObject* found, PyObject* wanted) {
  Py_XDECREF(found);
  return found == wanted;
}

bool has_items(PyObject* container, PyObject* items) {
  const Py_ssize_t count = PyTuple_GET_SIZE(items);
  const bool is_dict = PyDict_Check(container);
  if ((is_dict ? PyDict_GET_SIZE(container) : PyObject_Length(container)) != count) return false;
  if (!count) return true;
  PyObject* iterator = PyObject_GetIter(container);
  bool is_same = iterator;
  for (Py_ssize_t i = 0; is_same && i < count; ++i) {
    is_same = is_object(PyIter_Next(iterator), PyTuple_GET_ITEM(items, i));
  }
  Py_XDECREF(iterator);
  return is_same;
}

enum Sign { kVersion, kClass, kItems, kEntry, kNoEntry, kField, kAnswer, kLayout };
constexpr Py_ssize_t kSignLength = 4;

// It may leave an error set.
bool sign_holds(char kind, PyObject* subject, PyObject* detail, PyObject* noted) {
  switch (kind) {
#if PY_VERSION_HEX < 0x030C0000
    case kVersion:
      return !memcmp(&reinterpret_cast<PyDictObject*>(subject)->ma_version_tag,
                     PyBytes_AS_STRING(noted), sizeof(uint64_t));
#endif
    case kClass:
      return reinterpret_cast<PyObject*>(Py_TYPE(subject)) == noted;
    case kItems:
      return has_items(subject, noted);
    case kEntry:
      return PyDict_GetItemWithError(subject, detail) == noted;
    case kNoEntry:
      return PyDict_Contains(subject, detail) == 0;
    case kField:
      return is_object(PyObject_GetAttr(subject, detail), noted);
    case kAnswer: {
      PyObject* found = PyObject_CallNoArgs(subject);
      const bool is_equal = found && PyObject_RichCompareBool(found, noted, Py_EQ) == 1;
      Py_XDECREF(found);
      return is_equal;
    }
    case kLayout: {
      Description description;
      return describe_weight(description, subject, detail) && description.equals(noted);
    }
  }
  return false;
}

// A tuple of signs end to end, or a list of such tuples and lists. It may leave an error set.
bool signs_hold(PyObject* signs) {
  if (PyTuple_CheckExact(signs)) {
    for (Py_ssize_t i = 0; i + kSignLength <= PyTuple_GET_SIZE(signs); i += kSignLength) {
      PyObject* const* sign = &PyTuple_GET_ITEM(signs, i);
      if (!sign_holds(*PyBytes_AS_STRING(sign[0]), sign[1], sign[2], sign[3])) return false;
    }
    return true;
  }
  bool holds = PyList_CheckExact(signs);
  for (Py_ssize_t i = 0; holds && i < PyList_GET_SIZE(signs); ++i) {
    // A sign may run Python code, during which another thread may refill the list.
    PyObject* part = Py_NewRef(PyList_GET_ITEM(signs, i));
    holds = signs_hold(part);
    Py_DECREF(part);
  }
  return holds;
}

// A sign that raises an error does not hold. False after an interruption, which must go on.
bool forget_error() {
  if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
  return !PyErr_Occurred();
}

// hold(signs)
PyObject* hold(PyObject*, PyObject* signs) {
  if (signs_hold(signs)) Py_RETURN_TRUE;
  return forget_error() ? Py_NewRef(Py_False) : nullptr;
}

// layout_of(tensor, with_address): what a sign of its layout notes.
PyObject* layout_of(PyObject*, PyObject* args) {
  PyObject *tensor, *with_address;
  if (!PyArg_ParseTuple(args, "O!O", tensor_type, &tensor, &with_address)) return nullptr;
  Description description;
  return describe_weight(description, tensor, with_address) ? description.bytes()
                                                            : Py_NewRef(Py_None);
}

}  // namespace
