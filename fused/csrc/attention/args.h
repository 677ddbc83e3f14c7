#pragma once

#include "../abi.h"

namespace fused {

// out = softmax(query * key^T * scale + mask) * value, with zeros for a row that sees no key.
//
// Tensors are (batch, head, row, width) with any strides but the last, which is 1. `group`
// consecutive heads share a head of key and value. At most one of the masks is given.
//
// The last `new_keys` of the `keys` lie apart, in `new_key` and `new_value`. So a cache is read
// where it is, in its own element type, and need not be joined to a step's rows.
//
// Attention that a model spells out may then, in this order, take cap * tanh of the scores, add
// `late_bias`, and put `fill` where `hidden` is set.
struct Args {
  const float* query;
  const Element* key;
  const Element* value;
  const float* new_key;
  const float* new_value;
  const uint8_t* visible;
  const float* bias;
  const float* late_bias;
  const uint8_t* hidden;
  float* out;
  int64_t batch;
  int64_t heads;
  int64_t group;
  int64_t queries;
  int64_t keys;
  int64_t new_keys;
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
  int64_t new_key_batch;
  int64_t new_key_head;
  int64_t new_key_row;
  int64_t new_value_batch;
  int64_t new_value_head;
  int64_t new_value_row;
  int64_t mask_batch;
  int64_t mask_head;
  int64_t mask_row;
  int64_t late_batch;
  int64_t late_head;
  int64_t late_row;
  int64_t hidden_batch;
  int64_t hidden_head;
  int64_t hidden_row;
  int64_t out_batch;
  int64_t out_head;
  int64_t out_row;
  int64_t causal;
  int64_t blind_is_nan;  // a row that sees no key is NaN, as a plain softmax has it
  double scale;
  double cap;  // 0 for none
  double fill;
};

}  // namespace fused
