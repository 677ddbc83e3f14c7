#pragma once

#include "../csr/rows.h"

namespace fused::sparse {

// out = activation(x * weight^T + bias), a contiguous (rows, outputs).
// x is (rows, inputs), and the weight is (outputs, inputs) in compressed rows.
struct Args {
  const Element* x;
  const void* offsets;
  const void* columns;
  const Element* values;
  const Element* bias;
  Element* out;
  int64_t x_stride;
  int64_t rows;
  int64_t inputs;  // below 2^31
  int64_t outputs;
  int64_t entries;
  int64_t wide_indices;
  int64_t activation;  // a UnaryKind, where kScale stands for none
  // Backward only, with no activation. A gradient that is null is not wanted.
  const Element* grad;
  Element* grad_x;
  Element* grad_values;
  int64_t grad_stride;
};

inline CompressedRows weight_of(const Args& args) {
  return {args.offsets, args.columns, args.outputs, args.entries, args.wide_indices != 0};
}

}  // namespace fused::sparse
