// Group norm with channels in the lanes. Sums are taken for each channel, and only then for each
// group, so narrow groups fill the vectors too. The variance is a second pass around the mean.
#include "../cpu/parallel.h"
#include "../linear/activation.h"
#include "args.h"

namespace fused::group_norm {
namespace {

constexpr int64_t kMaxChannels = 4096;  // of a group; mirrored in runtime/kernels/group_norm.py
constexpr int64_t kBlockChannels = 64;  // that a thread takes at once, if the groups are narrower
constexpr int64_t kRun = 32;            // pixels that are summed in float
constexpr int64_t kParallelThreshold = 1 << 15;

// Sets means[c] to the mean of term(x, c, lanes) over the group of each channel c.
template <class Term>
FUSED_INLINE void group_means(const Args& args, const float* x, int64_t channels, Term term,
                              float* means) {
  double totals[kMaxChannels];
  for (int64_t c = 0; c < channels; ++c) totals[c] = 0;
  for (int64_t first = 0; first < args.pixels; first += kRun) {
    const int64_t end = min(args.pixels, first + kRun);
    for_each_vector(channels, [&](int64_t c, auto lanes) {
      Vec sum{};
      for (int64_t i = first; i < end; ++i) {
        sum += term(load(x + i * args.channels + c, lanes), c, lanes);
      }
      store(means + c, sum, lanes);
    });
    for (int64_t c = 0; c < channels; ++c) totals[c] += means[c];
  }
  const int64_t width = args.channels / args.groups;
  for (int64_t first = 0; first < channels; first += width) {
    double total = 0;
    for (int64_t c = first; c < first + width; ++c) total += totals[c];
    for (int64_t c = first; c < first + width; ++c) means[c] = total / (width * args.pixels);
  }
}

FUSED_HOT void normalise(const Args& args, int64_t image, int64_t first, int64_t channels) {
  const int64_t start = image * args.pixels * args.channels + first;
  float means[kMaxChannels], gains[kMaxChannels];
  const auto itself = [](Vec x, int64_t, auto) { return x; };
  const auto squared = [&](Vec x, int64_t c, auto lanes) {
    const Vec centred = x - load(means + c, lanes);
    return centred * centred;
  };
  group_means(args, args.x + start, channels, itself, means);
  group_means(args, args.x + start, channels, squared, gains);
  for (int64_t c = 0; c < channels; ++c) {
    gains[c] = (args.weight ? args.weight[first + c] : 1) / __builtin_sqrt(gains[c] + args.eps);
  }
  const Epilogue epilogue(args.activation);
  for (int64_t pixel = 0; pixel < args.pixels; ++pixel) {
    const float* const x = args.x + start + pixel * args.channels;
    float* const out = args.out + start + pixel * args.channels;
    for_each_vector(channels, [&](int64_t c, auto lanes) {
      const Vec centred = load(x + c, lanes) - load(means + c, lanes);
      const Vec bias = args.bias ? load(args.bias + first + c, lanes) : Vec{};
      const Vec y = multiply_add(centred, load(gains + c, lanes), bias);
      store(out + c, epilogue.ceiling > 0 ? between_zero_and(epilogue.ceiling, y) : y, lanes);
    });
    epilogue.after_storing(out, 1, channels, 0);
  }
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* shared, const Context* context) {
  const Args args = *shared;
  const int64_t width = args.channels / args.groups;
  const int64_t block = max(1, kBlockChannels / width) * width;
  const int64_t blocks = divide_up(args.channels, block);
  const Workers workers(*context, kParallelThreshold);
  workers.for_ranges(args.images * blocks, args.pixels * block, [&](int64_t item, int64_t end) {
    for (; item < end; ++item) {
      const int64_t first = item % blocks * block;
      normalise(args, item / blocks, first, min(block, args.channels - first));
    }
  });
  return nullptr;
}

}  // namespace fused::group_norm
