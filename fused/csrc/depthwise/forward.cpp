// A depthwise convolution, with channels in the lanes. Neighbouring pixels share each load of a
// weight. Taps outside the image are skipped, so padding needs no copy.
#include "../cpu/parallel.h"
#include "sliding.h"

namespace fused::depthwise {
namespace {

constexpr int kMaxPixels = 6;
constexpr int64_t kSpan = 240;                   // pixels of a line that go to one thread
constexpr int64_t kParallelThreshold = 1 << 16;  // multiplications

// Any window, for pixels that all have the same taps inside the image.
template <int pixels, int vectors, class Lanes>
FUSED_INLINE void convolve(const Args& args, const Strip& strip, int64_t channel, Lanes lanes) {
  const int64_t channels = args.channels, next_pixel = args.step_x * channels;
  Vec sums[pixels][vectors];
#pragma GCC unroll 4
  for (int v = 0; v < vectors; ++v) {
    const Vec bias = args.bias ? load(args.bias + channel + v * kLanes, lanes) : Vec{};
#pragma GCC unroll 8
    for (int p = 0; p < pixels; ++p) sums[p][v] = bias;
  }
  const int64_t first_x = strip.x.start + strip.x.begin * args.dilation_x;
  for (int64_t i = strip.y.begin; i < strip.y.end; ++i) {
    const int64_t y = strip.y.start + i * args.dilation_y;
    const float* from = strip.image + (y * args.width + first_x) * channels + channel;
    const float* weight = args.weight + (i * args.size_x + strip.x.begin) * channels + channel;
#pragma GCC unroll 1
    for (int64_t j = strip.x.begin; j < strip.x.end; ++j) {
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) {
        const Vec factor = in_register(load(weight + v * kLanes, lanes));
#pragma GCC unroll 8
        for (int p = 0; p < pixels; ++p) {
          const Vec x = load(from + p * next_pixel + v * kLanes, lanes);
          sums[p][v] = multiply_add(x, factor, sums[p][v]);
        }
      }
      from += args.dilation_x * channels;
      weight += channels;
    }
  }
#pragma GCC unroll 8
  for (int p = 0; p < pixels; ++p) {
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) {
      const Vec sum = strip.ceiling > 0 ? between_zero_and(strip.ceiling, sums[p][v]) : sums[p][v];
      store(strip.out + p * channels + channel + v * kLanes, sum, lanes);
    }
  }
}

template <int pixels>
FUSED_HOT void convolve_strip(const Args& shared, const Strip& given) {
  constexpr int kVectors = pixels > 3 ? 2 : 4;
  const Args args = shared;
  const Strip strip = given;
  int64_t channel = 0;
  for (; channel + kVectors * kLanes <= args.channels; channel += kVectors * kLanes) {
    convolve<pixels, kVectors>(args, strip, channel, AllLanes{});
  }
  for_each_vector(args.channels - channel, [&](int64_t i, auto lanes) {
    convolve<pixels, 1>(args, strip, channel + i, lanes);
  });
}

constexpr decltype(&convolve_strip<1>) kStrips[kMaxPixels] = {convolve_strip<1>, convolve_strip<2>,
                                                              convolve_strip<3>, convolve_strip<4>,
                                                              convolve_strip<5>, convolve_strip<6>};

void convolve_line(const Args& args, int64_t line, int64_t begin, int64_t end) {
  const Epilogue epilogue(args.activation);
  const float* const image =
      args.x + line / args.out_height * args.height * args.width * args.channels;
  const Taps y(line % args.out_height * args.step_y - args.top, args.size_y, args.dilation_y,
               args.height);
  const auto run = [&](auto kernel, int64_t pixel, int64_t pixels) {
    const Taps x(pixel * args.step_x - args.left, args.size_x, args.dilation_x, args.width);
    float* const out = args.out + (line * args.out_width + pixel) * args.channels;
    kernel(args, {image, out, y, x, epilogue.ceiling});
    epilogue.after_storing(out, 1, pixels * args.channels, 0);
  };
  const auto fewer = sliding_for<kFewestSliding>(args), more = sliding_for<kMostSliding>(args);
  while (fewer && end - begin >= kFewestSliding) {
    const bool takes_more =
        (end - begin) % kFewestSliding != 0 || (end - begin) % kMostSliding == 0;
    const int64_t pixels = takes_more ? kMostSliding : kFewestSliding;
    run(takes_more ? more : fewer, begin, pixels);
    begin += pixels;
  }
  // The windows of the pixels before this one end inside the image.
  const int64_t room = args.width + args.left - (args.size_x - 1) * args.dilation_x;
  const int64_t inside = min(end, divide_up(room, args.step_x));
  for (int64_t pixel = begin, pixels; pixel < end; pixel += pixels) {
    pixels = pixel * args.step_x < args.left ? 1 : max(1, min(kMaxPixels, inside - pixel));
    run(kStrips[pixels - 1], pixel, pixels);
  }
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const int64_t spans = divide_up(args->out_width, kSpan);
  const int64_t work = min(args->out_width, kSpan) * args->channels * args->size_y * args->size_x;
  const Workers workers(*context, kParallelThreshold);
  workers.for_ranges(args->images * args->out_height * spans, work, [&](int64_t item, int64_t end) {
    for (; item < end; ++item) {
      const int64_t first = item % spans * kSpan;
      convolve_line(*args, item / spans, first, min(args->out_width, first + kSpan));
    }
  });
  return nullptr;
}

}  // namespace fused::depthwise
