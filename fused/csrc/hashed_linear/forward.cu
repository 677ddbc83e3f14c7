// A thread sums a few outputs of one row, which share the 64-bit part of each hash. They lie
// `groups` apart, so that a warp's writes are coalesced.
#include "place.cuh"

namespace fused {

constexpr int kOutputsAtOnce = 4;

// Asking for few blocks stops ptxas from trading a spill for occupancy.
__global__ void __launch_bounds__(kBlock, 2)
    hashed_forward(hashed::Args args, CompressedRows input, int64_t groups) {
  for_each_item(args.rows * groups, [&](int64_t item) {
    const int64_t row = item / groups, first = item % groups;
    const Entries entries = checked_entries(input, row);
    const auto add = [&](int64_t entry, Floats<kOutputsAtOnce>& sums) {
      const uint64_t of_key = hash_entry(args, input, entry);
      const float value = load_one(args.values + entry);
      for (int64_t term = 0; term < args.terms; ++term) {
        const hashed::Sequence sequence(of_key, term);
        const float factor = value * mixing_of(args, term);
        // An output past the last has a valid bucket too, and computing is cheaper than asking.
        repeat<kOutputsAtOnce>([&](int k) {
          const hashed::Place place(args, sequence, first + k * groups);
          sums[k] = fmaf(factor, place.signed_weight(args), sums[k]);
        });
      }
    };
    const auto sums = sum_in_turn<kOutputsAtOnce>(entries.begin, entries.end, 1, add);
    repeat<kOutputsAtOnce>([&](int k) {
      const int64_t output = first + k * groups;
      if (output < args.outputs) store_one(args.out + row * args.outputs + output, sums[k]);
    });
  });
}

FUSED_EXPORT const char* fused_run(const hashed::Args* args, const Context* context) {
  const int64_t groups = divide_up(args->outputs, kOutputsAtOnce);
  return launch(hashed_forward, thread_for_each(args->rows * groups), *context, *args,
                input_of(*args), groups);
}

}  // namespace fused
