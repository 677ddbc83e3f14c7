// What a row's target gives each class: see args.h.
#pragma once

#include <assert.h>

#include "../softmax/normaliser.cuh"
#include "args.h"

namespace fused {

// A row's label and its weight. Without a class it is -1, and weighs what the mean counts it as.
struct Label {
  int64_t index = -1;
  float weight = 1.f;
  bool ignored = false;

  FUSED_INLINE Label(const Args& args, int64_t row) {
    if (!args.labels) return;
    const int64_t label = args.labels[row];
    ignored = label == args.ignore_index;
    // Asking the host would synchronise, so as in torch this is a device-side assertion.
    assert((ignored || (label >= 0 && label < args.classes)) &&
           "cross_entropy: a label is neither a class index nor ignore_index");
    index = ignored ? -1 : label;
    weight = ignored ? 0.f : args.weight ? load_one(args.weight + label) : 1.f;
  }
};

// A share is a dense part, from probabilities and smoothing, plus a part that only the label has.
struct Shares {
  Label label;
  const Element *probabilities, *weight;
  float kept, spread, label_share;

  FUSED_INLINE Shares(const Args& args, int64_t row, float spread)
      : label(args, row),
        probabilities(shifted(args.probabilities, row * args.classes)),
        weight(args.weight),
        kept(1 - args.smoothing),
        spread(spread),
        label_share(label.index < 0 ? 0.f : kept * label.weight) {}

  FUSED_INLINE bool has_dense_part() const { return probabilities || spread != 0.f; }

  template <class T>
  FUSED_INLINE typename T::Values dense(T tile) const {
    const auto target = tile.load(probabilities), weights = tile.load(weight, 1, 1.f);
    return T::map([&](int i) { return fmaf(target[i], kept, spread) * weights[i]; });
  }
};

// What smoothing gives to every class.
inline float spread_of(const Args& args) { return args.smoothing / args.classes; }

inline bool logits_suit_packs(const Args& args) {
  return all_suit_packs(args.x, args.probabilities, args.weight, args.grad_x, args.classes,
                        args.x_stride);
}

}  // namespace fused
