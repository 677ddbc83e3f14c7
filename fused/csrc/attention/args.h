#pragma once

#include "../abi.h"

namespace fused {

// out = softmax(query * key^T * scale + mask) * value, with zeros for a row that sees no key.
//
// Tensors are (batch, head, row, width) with any strides but the last, which is 1. `group`
// consecutive heads share a head of key and value. At most one of the masks is given.
struct Args {
  const float* query;
  const float* key;
  const float* value;
  const uint8_t* visible;
  const float* bias;
  float* out;
  int64_t batch;
  int64_t heads;
  int64_t group;
  int64_t queries;
  int64_t keys;
  int64_t width;
  int64_t query_batch;
  int64_t query_head;
  int64_t query_row;
  int64_t key_batch;
  int64_t key_head;
  int64_t key_row;
  int64_t value_batch;
  int64_t value_head;
  int64_t value_row;
  int64_t mask_batch;
  int64_t mask_head;
  int64_t mask_row;
  int64_t out_batch;
  int64_t out_head;
  int64_t out_row;
  int64_t causal;
  double scale;
};

}  // namespace fused
