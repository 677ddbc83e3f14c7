// A linear layer whose weight is packed in the element type.
#include "product.h"

namespace fused::linear {

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  product<Plain<Element>>(*args, *context);
  return nullptr;
}

}  // namespace fused::linear
