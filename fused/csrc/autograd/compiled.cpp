// What compiled autograd asks of the node. Its header doubles the build, so this is built apart,
// and only when it is used.
#include "gradient.h"

#include <torch/csrc/dynamo/compiled_autograd.h>

namespace {

namespace dynamo = torch::dynamo::autograd;

void collect(const Gradient& gradient, int64_t wanted, const std::vector<SavedVariable>& saved,
             size_t inputs, dynamo::CompiledNodeArgs& args) {
  args.collect(gradient.identity);
  args.collect(wanted);
  for (size_t i = 0; i < saved.size(); ++i) {
    args.collect(saved[i], /*is_output=*/gradient.saved[i] >= int64_t(inputs));
  }
}

// Puts a call of the backward pass in Python into the graph, which the compiler then traces.
variable_list trace(torch::autograd::Node& node, std::shared_ptr<const Gradient> gradient,
                    int64_t wanted, std::vector<SavedVariable>& saved, const variable_list& grads,
                    dynamo::SwapSavedVariables& swap) {
  const auto backward = [gradient, wanted](variable_list values,
                                           const std::vector<c10::IValue>& packed) {
    for (at::Tensor& tensor : dynamo::PackedArgs(packed).unpack<variable_list>()) {
      values.push_back(std::move(tensor));
    }
    Gil gil;
    return results_of(Reference{call_python(*gradient, wanted, values, false)}.object);
  };
  swap.before(saved);
  variable_list proxies;
  for (const SavedVariable& variable : saved) proxies.push_back(variable.unpack(node.getptr()));
  dynamo::PackedArgs packed;
  packed.pack(proxies);
  const auto arguments = std::move(packed).vec();
  const auto metadata =
      dynamo::IValuePacker<std::vector<std::optional<torch::autograd::InputMetadata>>>::pack(
          dynamo::get_input_metadata(node.next_edges()));
  const auto& compiler = dynamo::getPyCompilerInterface();
  const std::string name = compiler->bind_function(swap.get_py_compiler(), gradient->name, backward,
                                                   {arguments[0].type()},
                                                   /*is_custom_function=*/true);
  variable_list results = compiler->call_function(swap.get_py_compiler(), "apply_functional", name,
                                                  grads, arguments, metadata);
  swap.after(saved);
  return results;
}

const CompiledAutograd kFunctions{collect, trace};

}  // namespace

FUSED_EXPORT const void* fused_compiled_autograd() { return &kFunctions; }
