// What a row's target gives each class: see args.h.
#pragma once

#include "../softmax/rows.h"
#include "args.h"

namespace fused {

constexpr int64_t kParallelThreshold = 16384;
constexpr const char* kBadLabel = "a label is neither a class index nor ignore_index";

FUSED_INLINE bool is_ignored(const Args& args, int64_t row) {
  return args.labels && args.labels[row] == args.ignore_index;
}

FUSED_INLINE float class_weight(const Args& args, int64_t label) {
  return args.weight ? load_one(args.weight + label) : 1.f;
}

// Checks every label, and gives what the loss is divided by.
inline bool find_divisor(const Args& args, double& divisor) {
  double total = args.labels ? 0 : args.rows;
  for (int64_t row = 0; args.labels && row < args.rows; ++row) {
    if (is_ignored(args, row)) continue;
    if (args.labels[row] < 0 || args.labels[row] >= args.classes) return false;
    total += class_weight(args, args.labels[row]);
  }
  divisor = args.reduction == kMean ? total : 1;
  return true;
}

// A share is a dense part, from probabilities and smoothing, plus a part that only the label has.
struct Shares {
  const Element *probabilities, *weight;
  float kept, spread;
  int64_t label;
  float label_share;

  FUSED_INLINE Shares(const Args& args, int64_t row)
      : probabilities(args.probabilities ? args.probabilities + row * args.classes : nullptr),
        weight(args.weight),
        kept(1 - args.smoothing),
        spread(args.smoothing == 0 ? 0 : args.smoothing / args.classes),
        label(args.labels && !is_ignored(args, row) ? args.labels[row] : -1),
        label_share(label < 0 ? 0 : kept * class_weight(args, label)) {}

  FUSED_INLINE bool has_dense_part() const { return probabilities || spread != 0; }

  template <class Lanes>
  FUSED_INLINE Vec dense(int64_t i, Lanes lanes) const {
    Vec share = splat(spread);
    if (probabilities) share = multiply_add(load(probabilities + i, lanes), splat(kept), share);
    return weight ? share * load(weight + i, lanes) : share;
  }
};

}  // namespace fused
