#pragma once

#include "../csr/rows.h"

namespace fused::hashed {

// out = input * W, a contiguous (rows, outputs). The input is in compressed rows, and its columns
// are keys. W[key, output] is the sum over terms of mixing[term] * sign * weight[bucket]: see
// hash.h.
struct Args {
  const void* offsets;
  const void* columns;
  const Element* values;
  const Element* weight;
  const Element* mixing;  // null for one term with a factor of 1
  Element* out;
  int64_t rows;
  int64_t entries;
  int64_t wide_indices;
  int64_t inputs;   // keys lie below this; if it is negative, any key is valid
  int64_t outputs;  // below 2^31
  int64_t buckets;  // below 2^31
  int64_t terms;
  int64_t seed;
  // Backward only. A gradient that is null is not wanted.
  const Element* grad;
  Element* grad_values;
  Element* grad_weight;
  Element* grad_mixing;
  // The weight's gradient before it is summed: what each (entry, term, output) adds, and where.
  int64_t* share_buckets;
  float* shares;
  int64_t grad_stride;
};

inline CompressedRows input_of(const Args& args) {
  return {args.offsets, args.columns, args.rows, args.entries, args.wide_indices != 0};
}

}  // namespace fused::hashed
