// A warp takes one entry of the input, and its lanes share out the outputs.
#include "../cuda/partials.cuh"
#include "../cuda/scatter.cuh"
#include "place.cuh"

namespace fused {

// Writes the gradient of each value, and leaves each entry's part of that of the mixing weights.
__global__ void __launch_bounds__(kBlock)
    hashed_dots(hashed::Args args, CompressedRows input, float* mixing_parts) {
  for_each_warp_item(args.entries, [&](int64_t entry) {
    const Element* grad = args.grad + row_of(input, entry) * args.grad_stride;
    const uint64_t of_key = hash_entry(args, input, entry);
    const float value = load_one(args.values + entry);
    float grad_value = 0.f;
    for (int64_t term = 0; term < args.terms; ++term) {
      const hashed::Sequence sequence(of_key, term);
      const auto add = [&](int64_t output, Floats<1>& sum) {
        const float weight = hashed::Place(args, sequence, output).signed_weight(args);
        sum[0] = fmaf(load_one(grad + output), weight, sum[0]);
      };
      const float dot =
          across_team(sum_in_turn<1>(threadIdx.x, args.outputs, kWarp, add), Plus{})[0];
      grad_value = fmaf(mixing_of(args, term), dot, grad_value);
      if (args.grad_mixing && leads_team()) mixing_parts[entry * args.terms + term] = value * dot;
    }
    if (args.grad_values && leads_team()) store_one(args.grad_values + entry, grad_value);
  });
}

struct SharesOfWeight {
  hashed::Args args;
  CompressedRows input;

  // Calls body(position, bucket, share) for each (entry, term, output).
  template <class Body>
  FUSED_INLINE void each_numbered(Body body) const {
    for_each_warp_item(args.entries, [&](int64_t entry) {
      const Element* grad = args.grad + row_of(input, entry) * args.grad_stride;
      const uint64_t of_key = hash_entry(args, input, entry);
      for (int64_t term = 0; term < args.terms; ++term) {
        const hashed::Sequence sequence(of_key, term);
        const float factor = load_one(args.values + entry) * mixing_of(args, term);
        for (int64_t output = threadIdx.x; output < args.outputs; output += kWarp) {
          const hashed::Place place(args, sequence, output);
          body((entry * args.terms + term) * args.outputs + output, place.bucket,
               factor * place.sign * load_one(grad + output));
        }
      }
    });
  }

  template <class Add>
  FUSED_INLINE void each(Add add) const {
    each_numbered([&](int64_t, int64_t bucket, float share) { add(bucket, share); });
  }
};

__global__ void __launch_bounds__(kBlock) hashed_shares(SharesOfWeight shares) {
  shares.each_numbered([&](int64_t position, int64_t bucket, float share) {
    shares.args.share_buckets[position] = bucket;
    shares.args.shares[position] = share;
  });
}

inline Partials<> mixing_partials(const hashed::Args& args) {
  return {1, args.entries, args.terms};
}

// The two sums come one after the other, so they use the same memory.
FUSED_EXPORT int64_t fused_workspace(const hashed::Args* args) {
  return at_least(args->grad_mixing ? mixing_partials(*args).bytes() : 0,
                  args->grad_weight ? scatter_workspace_bytes(args->buckets) : 0);
}

FUSED_EXPORT const char* fused_run(const hashed::Args* args, const Context* context) {
  const CompressedRows input = input_of(*args);
  const SharesOfWeight shares{*args, input};
  const Geometry geometry = warp_for_each(args->entries);
  const char* error = launch(check_offsets<>, thread_for_each(input.rows), *context, input);
  if (!error && (args->grad_values || args->grad_mixing)) {
    float* parts = static_cast<float*>(context->workspace);
    error = launch(hashed_dots, geometry, *context, *args, input, parts);
  }
  if (!error && args->grad_mixing) {
    error = mixing_partials(*args).finish(*context, StoreSums{args->grad_mixing, args->terms, 1.f});
  }
  if (!error && args->shares) error = launch(hashed_shares, geometry, *context, shares);
  if (error || !args->grad_weight) return error;
  return scatter_sums(shares, geometry, args->entries * args->terms * args->outputs,
                      args->grad_weight, args->buckets, *context);
}

}  // namespace fused
