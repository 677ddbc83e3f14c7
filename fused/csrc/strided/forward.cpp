// The copies and the plain arithmetic between a model's larger ops. These are no faster than
// torch's; they are here so that the executor need not return to Python for them.
#include "../cpu/parallel.h"
#include "../linear/activation.h"
#include "args.h"

namespace fused::strided {
namespace {

constexpr int64_t kParallelThreshold = 65536;

// The part of one row that a thread has, as offsets in elements.
struct Run {
  int64_t x, y, out, length;
};

template <class In, class Out, class Function>
FUSED_INLINE void apply(const Args& args, Run run, Function function) {
  const In* const x = static_cast<const In*>(args.x) + run.x;
  const In* const y = static_cast<const In*>(args.y) + run.y;
  Out* const out = static_cast<Out*>(args.out) + run.out;
  const int64_t x_step = args.x3, y_step = args.y3, out_step = args.out3;
  if constexpr (std::is_same_v<In, float>) {
    if (x_step <= 1 && y_step <= 1 && out_step == 1) {
      const Vec x_first = splat(*x), y_first = splat(*y);
      return for_each_vector(run.length, [&](int64_t i, auto lanes) {
        const Vec a = x_step ? load(x + i, lanes) : x_first;
        store(out + i, function(a, y_step ? load(y + i, lanes) : y_first), lanes);
      });
    }
  } else if constexpr (sizeof(In) == 1) {
    if (x_step == 1 && y_step == 1 && out_step == 1) {
      for (int64_t i = 0; i < run.length; ++i) out[i] = function(x[i], y[i]);
      return;
    }
  }
  for (int64_t i = 0; i < run.length; ++i)
    out[i * out_step] = function(x[i * x_step], y[i * y_step]);
}

template <class T>
FUSED_INLINE void copy(const Args& args, Run run) {
  if (args.x3 != 1 || args.out3 != 1) return apply<T, T>(args, run, [](auto x, auto) { return x; });
  __builtin_memmove((T*)args.out + run.out, (const T*)args.x + run.x, run.length * sizeof(T));
}

template <class In, class Out>
FUSED_INLINE void convert(const Args& args, Run run) {
  const In* const x = static_cast<const In*>(args.x) + run.x;
  Out* const out = static_cast<Out*>(args.out) + run.out;
  if (args.x3 == 1 && args.out3 == 1) {
    return for_each_vector(
        run.length, [&](int64_t i, auto lanes) { store(out + i, load(x + i, lanes), lanes); });
  }
  for (int64_t i = 0; i < run.length; ++i)
    store_one(out + i * args.out3, load_one(x + i * args.x3));
}

FUSED_INLINE void choose(const Args& args, Run run) {
  const float* const x = static_cast<const float*>(args.x) + run.x;
  const uint8_t* const chosen = static_cast<const uint8_t*>(args.y) + run.y;
  float* const out = static_cast<float*>(args.out) + run.out;
  const float otherwise = args.low;
  for (int64_t i = 0; i < run.length; ++i) {
    const float value = x[i * args.x3];
    out[i * args.out3] = chosen[i * args.y3] ? value : otherwise;
  }
}

FUSED_INLINE void compute(const Args& args, Run run) {
  const auto on_floats = [&](auto function) { apply<float, float>(args, run, function); };
  const auto on_bools = [&](auto function) { apply<uint8_t, uint8_t>(args, run, function); };
  switch (args.operation) {
    case kCopy1: return copy<uint8_t>(args, run);
    case kCopy2: return copy<uint16_t>(args, run);
    case kCopy4: return copy<float>(args, run);
    case kCopy8: return copy<int64_t>(args, run);
    case kAdd: return on_floats([](auto x, auto y) { return x + y; });
    case kSubtract: return on_floats([](auto x, auto y) { return x - y; });
    case kMultiply: return on_floats([](auto x, auto y) { return x * y; });
    case kDivide: return on_floats([](auto x, auto y) { return x / y; });
    case kClamp:
      return on_floats([low = float(args.low), high = float(args.high)](auto x, auto) {
        x = x < low ? decltype(x){} + low : x;
        return x > high ? decltype(x){} + high : x;
      });
    case kAnd: return on_bools([](uint8_t x, uint8_t y) { return x & y; });
    case kOr: return on_bools([](uint8_t x, uint8_t y) { return x | y; });
    case kInt64ToBool: return apply<int64_t, bool>(args, run, [](auto x, auto) { return x != 0; });
    case kInt64ToFloat: return apply<int64_t, float>(args, run, [](auto x, auto) { return x; });
    case kBFloat16ToFloat: return convert<BFloat16, float>(args, run);
    case kFloat16ToFloat: return convert<Float16, float>(args, run);
    case kFloatToBFloat16: return convert<float, BFloat16>(args, run);
    case kFloatToFloat16: return convert<float, Float16>(args, run);
    case kChoose: return choose(args, run);
    default:
      return kActivations[args.operation - kActivate]((const float*)args.x + run.x,
                                                      (float*)args.out + run.out, 1, run.length, 0);
  }
}

// Elements [begin, end) of the result, counted in the order of the axes.
FUSED_HOT void compute_range(const Args& shared, int64_t begin, int64_t end) {
  const Args a = shared;
  const int64_t row = begin / a.size3, plane = row / a.size2;
  int64_t i0 = plane / a.size1, i1 = plane % a.size1, i2 = row % a.size2, i3 = begin % a.size3;
  while (begin < end) {
    const int64_t length = min(a.size3 - i3, end - begin);
    compute(a, {i0 * a.x0 + i1 * a.x1 + i2 * a.x2 + i3 * a.x3,
                i0 * a.y0 + i1 * a.y1 + i2 * a.y2 + i3 * a.y3,
                i0 * a.out0 + i1 * a.out1 + i2 * a.out2 + i3 * a.out3, length});
    begin += length;
    i3 = 0;
    if (++i2 == a.size2) i2 = 0, ++i1;
    if (i1 == a.size1) i1 = 0, ++i0;
  }
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const int64_t size = args->size0 * args->size1 * args->size2 * args->size3;
  Workers(*context, kParallelThreshold).for_ranges(size, 1, [&](int64_t begin, int64_t end) {
    compute_range(*args, begin, end);
  });
  return nullptr;
}

}  // namespace fused::strided
