// The formulas on a tile. The choice among them is a branch that all threads take alike, once a
// tile, so one kernel serves all thirty and builds in seconds.
#pragma once

#include "../cuda/math.cuh"
#include "../cuda/rows.cuh"
#include "formulas.h"

namespace fused {

using PairTiles = Tiles<2 * kPackLanes>;

// Replaces x by the activation's value, and grad by the gradient at its input.
template <UnaryKind unary = kScale, int n>
FUSED_INLINE void activate_all(const Args& args, Floats<n>& x, Floats<n>& grad) {
  if constexpr (unary != kGeluTanh) {
    if (args.unary != unary) return activate_all<UnaryKind(unary + 1)>(args, x, grad);
  }
  const float scale = args.scale;
  repeat<n>([&](int i) {
    const Activated f = activate<unary>(x[i], grad[i], scale);
    x[i] = f.value;
    grad[i] = f.grad;
  });
}

template <class T>
struct EvaluatedTile {
  typename T::Values value, grad_x, grad_y;
};

// Formula::evaluate, in three steps so that the forms share the activations' code.
template <class T, class Values = typename T::Values>
FUSED_INLINE EvaluatedTile<T> evaluate(const Args& args, const Values& x, const Values& y,
                                       const Values& grad) {
  Values f = y, slope = grad;
  if (args.form == kUnaryOfSum) f = T::map([&](int i) { return x[i] + y[i]; });
  if (args.form == kUnaryOfProduct) f = T::map([&](int i) { return x[i] * y[i]; });
  if (args.form == kUnaryAlone) f = x;
  if (args.form == kTimesUnary) slope = T::map([&](int i) { return grad[i] * x[i]; });
  activate_all(args, f, slope);
  auto times = [](const Values& a, const Values& b) {
    return T::map([&](int i) { return a[i] * b[i]; });
  };
  if (args.form == kUnaryOfProduct) return {f, times(slope, y), times(slope, x)};
  if (args.form == kPlusUnary) return {T::map([&](int i) { return x[i] + f[i]; }), grad, slope};
  if (args.form == kTimesUnary) return {times(x, f), times(grad, f), slope};
  return {f, slope, slope};
}

// One row of an operand: its elements, or the one value that is broadcast along it.
class OperandRow {
 public:
  FUSED_INLINE OperandRow(const Element* data, int64_t stride)
      : data_(stride ? data : nullptr), repeated_(data && !stride ? load_one(data) : 0.f) {}

  template <class T>
  FUSED_INLINE typename T::Values load(T tile) const {
    return tile.load(data_, 1, repeated_);
  }

 private:
  const Element* data_;
  float repeated_;
};

struct OperandRows {
  int64_t outer, middle;
  OperandRow x, y;

  FUSED_INLINE OperandRows(const Args& args, int64_t row)
      : outer(args.outer == 1 ? 0 : row / args.middle),
        middle(row - outer * args.middle),
        x(args.x + outer * args.x_outer + middle * args.x_middle, args.x_inner),
        y(shifted(args.y, outer * args.y_outer + middle * args.y_middle), args.y_inner) {}
};

inline bool operands_suit_packs(const Args& args) {
  return suits_packs(args.inner) &&
         (!args.x_inner || all_suit_packs(args.x, args.x_outer, args.x_middle)) &&
         (!args.y_inner || all_suit_packs(args.y, args.y_outer, args.y_middle));
}

template <class T>
RowGrid result_rows(const Args& args) {
  return RowGrid::in_pieces<T>(args.outer * args.middle, args.inner);
}

}  // namespace fused
