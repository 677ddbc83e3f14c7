// A linear layer whose weight is packed as scaled bytes.
#include "product.h"

namespace fused::linear {

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  product<Int8>(*args, *context);
  return nullptr;
}

}  // namespace fused::linear
