// A warp takes one entry of the input, and its lanes share out the outputs.
#include "../cuda/partials.cuh"
#include "../cuda/scatter.cuh"
#include "place.cuh"

namespace fused {

// Writes the gradient of each value and the weight's unsummed shares, and leaves each entry's part
// of the gradient of the mixing weights.
__global__ void __launch_bounds__(kBlock, 2)
    hashed_entries(hashed::Args args, CompressedRows input, float* mixing_parts) {
  for_each_warp_item(args.entries, [&](int64_t entry) {
    const Element* grad = args.grad + row_of(input, entry) * args.grad_stride;
    const uint64_t of_key = hash_entry(args, input, entry);
    const float value = load_one(args.values + entry);
    float grad_value = 0.f;
    for (int64_t term = 0; term < args.terms; ++term) {
      const hashed::Sequence sequence(of_key, term);
      const float mixing = mixing_of(args, term);
      const int64_t part = entry * args.terms + term;
      const auto add = [&](int64_t output, Floats<1>& sum) {
        const hashed::Place place(args, sequence, output);
        const float upstream = load_one(grad + output);
        if (args.grad_values || args.grad_mixing) {
          sum[0] = fmaf(upstream, place.signed_weight(args), sum[0]);
        }
        if (!args.shares) return;
        args.share_buckets[part * args.outputs + output] = place.bucket;
        args.shares[part * args.outputs + output] = value * mixing * place.sign * upstream;
      };
      const float dot =
          across_team(sum_in_turn<1>(threadIdx.x, args.outputs, kWarp, add), Plus{})[0];
      grad_value = fmaf(mixing, dot, grad_value);
      if (args.grad_mixing && leads_team()) mixing_parts[part] = value * dot;
    }
    if (args.grad_values && leads_team()) store_one(args.grad_values + entry, grad_value);
  });
}

struct SharesOfWeight {
  hashed::Args args;
  CompressedRows input;

  template <class Add>
  FUSED_INLINE void each(Add add) const {
    for_each_warp_item(args.entries, [&](int64_t entry) {
      const Element* grad = args.grad + row_of(input, entry) * args.grad_stride;
      const uint64_t of_key = hash_entry(args, input, entry);
      for (int64_t term = 0; term < args.terms; ++term) {
        const hashed::Sequence sequence(of_key, term);
        const float factor = load_one(args.values + entry) * mixing_of(args, term);
        for (int64_t output = threadIdx.x; output < args.outputs; output += kWarp) {
          const hashed::Place place(args, sequence, output);
          add(place.bucket, factor * place.sign * load_one(grad + output));
        }
      }
    });
  }
};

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
  if (!error && (args->grad_values || args->grad_mixing || args->shares)) {
    float* parts = static_cast<float*>(context->workspace);
    error = launch(hashed_entries, geometry, *context, *args, input, parts);
  }
  if (!error && args->grad_mixing) {
    error = mixing_partials(*args).finish(*context, StoreSums{args->grad_mixing, args->terms, 1.f});
  }
  if (error || !args->grad_weight) return error;
  return scatter_sums(shares, geometry, args->entries * args->terms * args->outputs,
                      args->grad_weight, args->buckets, *context);
}

}  // namespace fused
