// The autograd node of every op.
#pragma once

#include "backward.h"

namespace {

// A Python function that builds compiled.cpp, and gives the address of its CompiledAutograd.
PyObject* load_compiled_autograd;

const CompiledAutograd& compiled_autograd() {
  Gil gil;
  const Reference address{checked(PyObject_CallNoArgs(load_compiled_autograd))};
  return *static_cast<const CompiledAutograd*>(PyLong_AsVoidPtr(address.object));
}

class FusedNode final : public torch::autograd::Node {
 public:
  FusedNode(std::shared_ptr<Gradient> gradient, torch::autograd::edge_list&& edges)
      : Node(std::move(edges)), gradient_(std::move(gradient)) {}

  // Makes this the history of a finished call's outputs.
  void record(const Call& call) {
    const auto at = [&](size_t slot) -> const at::Tensor& {
      return static_cast<const at::Tensor&>(*call.tensors[slot]);
    };
    for (size_t slot = call.inputs; slot < call.tensors.size(); ++slot) {
      const uint32_t number = add_input_metadata(at(slot));
      if (at(slot).is_floating_point()) {
        torch::autograd::impl::set_gradient_edge(at(slot), {getptr(), number});
      }
    }
    saved_.reserve(gradient_->saved.size());
    for (const int64_t slot : gradient_->saved) {
      if (slot < 0) {
        saved_.emplace_back();
      } else {
        saved_.emplace_back(at(slot), size_t(slot) >= call.inputs);
      }
    }
  }

  std::string name() const override { return gradient_->name; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (SavedVariable& variable : saved_) variable.reset_data();
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
    compiled_autograd().collect(*gradient_, wanted(), saved_, num_outputs(), args);
  }

  variable_list apply_with_saved(const variable_list& grads,
                                 torch::dynamo::autograd::SwapSavedVariables& swap) override {
    return compiled_autograd().trace(*this, gradient_, wanted(), saved_, grads, swap);
  }

 private:
  // A bit for each input whose gradient this backward pass needs.
  int64_t wanted() const {
    int64_t bits = 0;
    for (size_t i = 0; i < num_outputs(); ++i) bits |= int64_t(task_should_compute_output(i)) << i;
    return bits;
  }

  variable_list apply(variable_list&& grads) override {
    const int64_t bits = wanted();
    bool has_grad = false;
    for (const at::Tensor& grad : grads) has_grad |= grad.defined();
    if (!bits || !has_grad) return variable_list(num_outputs());
    variable_list values = std::move(grads);
    values.reserve(values.size() + saved_.size() + 4);
    {
      const std::lock_guard lock(mutex_);
      for (const SavedVariable& variable : saved_) values.push_back(variable.unpack(getptr()));
    }
    return differentiate(*gradient_, bits, std::move(values));
  }

  const std::shared_ptr<Gradient> gradient_;
  std::vector<SavedVariable> saved_;
};

}  // namespace
