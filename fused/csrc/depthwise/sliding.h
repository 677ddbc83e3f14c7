// Windows of a common size, which is then known to the compiler. Each input is loaded once for all
// the pixels of a strip whose windows hold it.
#pragma once

#include "../cpu/taps.h"
#include "../linear/activation.h"
#include "args.h"

namespace fused::depthwise {

// Neighbouring pixels of one line of the result.
struct Strip {
  const float* image;
  float* out;
  Taps y, x;  // of the first pixel
  float ceiling;
};

constexpr int kFewestSliding = 7, kMostSliding = 8;  // pixels

template <int size, int step, int pixels>
FUSED_HOT void slide(const Args& args, const Strip& given) {
  constexpr int kInputs = (pixels - 1) * step + size;
  const Strip strip = given;
  const int64_t channels = args.channels, taps = strip.y.count();
  const int64_t next_line = args.dilation_y * args.width * channels;
  const int64_t first = strip.x.begin, end = args.width - strip.x.start;  // of the inputs inside
  const int64_t y = strip.y.start + strip.y.begin * args.dilation_y;
  const int64_t corner = (y * args.width + strip.x.start) * channels;
  const float *const bias = args.bias, *const filter =
                                           args.weight + strip.y.begin * size * channels;
  for_each_vector(channels, [&](int64_t channel, auto lanes) {
    Vec sums[pixels];
#pragma GCC unroll 8
    for (Vec& sum : sums) sum = bias ? load(bias + channel, lanes) : Vec{};
    const float* weight = filter + channel;
#pragma GCC unroll 1
    for (int64_t line = 0; line < taps; ++line) {
      Vec factors[size];
#pragma GCC unroll 8
      for (int j = 0; j < size; ++j, weight += channels) factors[j] = load(weight, lanes);
      const float* from = strip.image + corner + line * next_line + channel;
#pragma GCC unroll 32
      for (int i = 0; i < kInputs; ++i, from += channels) {
        asm("" : "+r"(from));  // Or each input's offset would take a register.
        if ((i < size - 1 && i < first) || (i > kInputs - size && i >= end)) continue;
        const Vec x = in_register(load(from, lanes));
#pragma GCC unroll 8
        for (int p = 0; p < pixels; ++p) {
          const int j = i - p * step;
          if (j >= 0 && j < size) sums[p] = multiply_add(x, factors[j], sums[p]);
        }
      }
    }
    float* out = strip.out + channel;
#pragma GCC unroll 8
    for (int p = 0; p < pixels; ++p, out += channels) {
      asm("" : "+r"(out));
      store(out, strip.ceiling > 0 ? between_zero_and(strip.ceiling, sums[p]) : sums[p], lanes);
    }
  });
}

// Null for other windows, and if the padding is so wide that one could lie wholly outside a line.
template <int pixels>
auto sliding_for(const Args& args) -> decltype(&slide<3, 1, pixels>) {
  const int64_t last_start = (args.out_width - 1) * args.step_x - args.left;
  if (args.dilation_x != 1 || args.left >= args.size_x || last_start >= args.width) return nullptr;
  const auto is = [&](int size, int step) { return args.size_x == size && args.step_x == step; };
  return is(3, 1)   ? slide<3, 1, pixels>
         : is(3, 2) ? slide<3, 2, pixels>
         : is(5, 1) ? slide<5, 1, pixels>
         : is(7, 1) ? slide<7, 1, pixels>
                    : nullptr;
}

}  // namespace fused::depthwise
