// The largest or the mean of each window, with channels in the lanes.
#include "../cpu/parallel.h"
#include "../cpu/taps.h"
#include "args.h"

namespace fused::pool {
namespace {

constexpr int64_t kParallelThreshold = 1 << 16;
constexpr int64_t kRun = 64;  // terms that are summed apart, so that long windows stay accurate

// A window along one axis.
struct Reach {
  int64_t first, count, divisor;
};

Reach reach(int64_t pooling, int64_t index, int64_t extent, int64_t results, int64_t size,
            int64_t step, int64_t dilation, int64_t padding) {
  if (pooling == kAdaptiveMean) {
    const int64_t first = index * extent / results;
    const int64_t count = divide_up((index + 1) * extent, results) - first;
    return {first, count, count};
  }
  const Taps taps(index * step - padding, size, dilation, extent);
  const int64_t padded = min(size, extent + padding - taps.start);
  return {taps.start + taps.begin * dilation, taps.count(),
          pooling == kPaddedMean ? padded : taps.count()};
}

FUSED_HOT void pool_pixel(const Args& args, const float* image, Reach y, Reach x, float* out) {
  const int64_t channels = args.channels, next = args.dilation_x * channels;
  const int64_t next_line = args.dilation_y * args.width * channels;
  const float* const corner = image + (y.first * args.width + x.first) * channels;
  if (args.pooling == kLargest) {
    return for_each_vector(channels, [&](int64_t channel, auto lanes) {
      Vec largest = splat(-kInfinity), nan{};
      for (int64_t i = 0; i < y.count; ++i) {
        for (int64_t j = 0; j < x.count; ++j) {
          const Vec value = load(corner + i * next_line + j * next + channel, lanes);
          largest = larger(value, largest);
          nan = value == value ? nan : value;
        }
      }
      store(out + channel, nan == nan ? largest : nan, lanes);
    });
  }
  for_each_vector(channels, [&](int64_t channel, auto lanes) {
    Vec total{};
    for (int64_t i = 0; i < y.count; ++i) {
      Vec line{};
      for (int64_t start = 0; start < x.count; start += kRun) {
        Vec run{};
        for (int64_t j = start; j < min(x.count, start + kRun); ++j) {
          run += load(corner + i * next_line + j * next + channel, lanes);
        }
        line += run;
      }
      total += line;
    }
    store(out + channel, total / float(y.divisor * x.divisor), lanes);
  });
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* shared, const Context* context) {
  const Args a = *shared;
  const int64_t image_size = a.height * a.width * a.channels;
  const Workers workers(*context, kParallelThreshold);
  const int64_t work = divide_up(image_size, a.out_height);
  workers.for_ranges(a.images * a.out_height, work, [&](int64_t line, int64_t end) {
    for (; line < end; ++line) {
      const float* const image = a.x + line / a.out_height * image_size;
      const Reach y = reach(a.pooling, line % a.out_height, a.height, a.out_height, a.size_y,
                            a.step_y, a.dilation_y, a.top);
      for (int64_t i = 0; i < a.out_width; ++i) {
        const Reach x =
            reach(a.pooling, i, a.width, a.out_width, a.size_x, a.step_x, a.dilation_x, a.left);
        pool_pixel(a, image, y, x, a.out + (line * a.out_width + i) * a.channels);
      }
    }
  });
  return nullptr;
}

}  // namespace fused::pool
