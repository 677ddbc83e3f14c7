// Each weight is hashed, gathered and added in registers, so no part of the matrix is ever stored.
#include "walk.h"

namespace fused::hashed {
namespace {

// The outputs whose sums are kept together, and the terms that are added before the sums move on
// to the totals, which keeps a long row accurate.
constexpr int64_t kStrip = 512, kPeriod = 64;

FUSED_HOT void compute_strip(const Args& shared, int64_t row, int64_t first) {
  const Args args = shared;
  const CompressedRows input = input_of(args);
  const uint64_t of_seed = hash_seed(args.seed);
  const int64_t count = min(kStrip, args.outputs - first), vectors = divide_up(count, kLanes);
  Vec sums[kStrip / kLanes], totals[kStrip / kLanes];
  for (int64_t v = 0; v < vectors; ++v) sums[v] = totals[v] = Vec{};
  int64_t added = 0;
  for (int64_t entry = input.offset(row), end = input.offset(row + 1); entry < end; ++entry) {
    const uint64_t of_key = hash_key(of_seed, input.column(entry));
    const float value = load_one(args.values + entry);
    for (int64_t term = 0; term < args.terms; ++term) {
      const Vec factor = splat(value * mixing_of(args, term));
      Walk walk(Sequence(of_key, term), first, args.buckets);
      for (int64_t v = 0; v < vectors; ++v) {
        sums[v] = multiply_add(factor, walk.next().signed_weights(args), sums[v]);
      }
      if (++added % kPeriod) continue;
      for (int64_t v = 0; v < vectors; ++v) {
        totals[v] += sums[v];
        sums[v] = Vec{};
      }
    }
  }
  for_each_vector(count, [&](int64_t i, auto lanes) {
    store(args.out + row * args.outputs + first + i, totals[i / kLanes] + sums[i / kLanes], lanes);
  });
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* shared, const Context* context) {
  const Args& args = *shared;
  if (const char* complaint = complaint_about(args)) return complaint;
  const CompressedRows input = input_of(args);
  // An item is one strip of one row. It costs its row's entries, and one more for being written.
  const int64_t strips = divide_up(args.outputs, kStrip);
  const auto work_before = [&](int64_t item) {
    const int64_t row = item / strips, done = item % strips, start = input.offset(row);
    return (start + row) * strips + (done ? done * (input.offset(row + 1) - start + 1) : 0);
  };
  const int64_t hashes = args.terms * min(kStrip, round_up(args.outputs, 16));
  for_equal_work(Workers(*context, kParallelThreshold), args.rows * strips, hashes, work_before,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t item = begin; item < end; ++item) {
                     compute_strip(args, item / strips, item % strips * kStrip);
                   }
                 });
  return nullptr;
}

}  // namespace fused::hashed
