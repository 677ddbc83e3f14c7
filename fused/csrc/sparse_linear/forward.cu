// x times a sparse weight. With few rows a warp shares out one row of the weight and gathers from
// x. With many, x is transposed first, so that each entry of the weight is one coalesced read.
#include "../csr/cuda.cuh"
#include "../cuda/math.cuh"
// After math.cuh, which it needs.
#include "../activations.h"
#include "args.h"

namespace fused {

constexpr int64_t kMostRowsToGather = 16;
constexpr int kRowsAtOnce = 4;  // for each thread

template <UnaryKind unary = kScale>
FUSED_INLINE float activated(int64_t kind, float x) {
  if constexpr (unary != kGeluTanh) {
    if (kind != unary) return activated<UnaryKind(unary + 1)>(kind, x);
  }
  return activate<unary>(x);
}

FUSED_INLINE void finish_rows(const sparse::Args& args, int64_t first_row, int64_t output,
                              Floats<kRowsAtOnce> sums) {
  const float bias = args.bias ? load_one(args.bias + output) : 0.f;
  repeat<kRowsAtOnce>([&](int k) {
    if (first_row + k >= args.rows) return;
    Element* out = args.out + (first_row + k) * args.outputs + output;
    store_one(out, activated(args.activation, sums[k] + bias));
  });
}

__global__ void __launch_bounds__(kBlock)
    sparse_gather(sparse::Args args, CompressedRows weight, int64_t groups) {
  for_each_warp_item(args.outputs * groups, [&](int64_t item) {
    const int64_t output = item / groups, first_row = item % groups * kRowsAtOnce;
    const Entries entries = checked_entries(weight, output);
    const auto add = [&](int64_t entry, Floats<kRowsAtOnce>& sums) {
      const Element* x = args.x + checked_column(weight, entry, args.inputs);
      const float value = load_one(args.values + entry);
      repeat<kRowsAtOnce>([&](int k) {
        const int64_t row = first_row + k;
        if (row < args.rows) sums[k] = fmaf(value, load_one(x + row * args.x_stride), sums[k]);
      });
    };
    const auto own = sum_in_turn<kRowsAtOnce>(entries.begin + threadIdx.x, entries.end, kWarp, add);
    const auto sums = across_team(own, Plus{});
    if (leads_team()) finish_rows(args, first_row, output, sums);
  });
}

// `lines` is x as float32 (inputs, groups, kRowsAtOnce), with zeros past the last row.
__global__ void __launch_bounds__(kBlock)
    sparse_transpose(sparse::Args args, int64_t groups, float* lines) {
  for_each_item(groups * args.inputs, [&](int64_t item) {
    const int64_t group = item / args.inputs, column = item % args.inputs;
    Floats<kRowsAtOnce> inputs;
    repeat<kRowsAtOnce>([&](int k) {
      const int64_t row = group * kRowsAtOnce + k;
      inputs[k] = row < args.rows ? load_one(args.x + row * args.x_stride + column) : 0.f;
    });
    store_pack(lines + (column * groups + group) * kRowsAtOnce, inputs);
  });
}

__global__ void __launch_bounds__(kBlock)
    sparse_lines(sparse::Args args, CompressedRows weight, int64_t groups, const float* lines) {
  for_each_item(args.outputs * groups, [&](int64_t item) {
    const int64_t output = item / groups, group = item % groups;
    const Entries entries = checked_entries(weight, output);
    const auto add = [&](int64_t entry, Floats<kRowsAtOnce>& sums) {
      const int64_t line = checked_column(weight, entry, args.inputs) * groups;
      const auto inputs = Pack<float, kRowsAtOnce>::read(lines + (line + group) * kRowsAtOnce);
      const float value = load_one(args.values + entry);
      repeat<kRowsAtOnce>([&](int k) { sums[k] = fmaf(value, inputs[k], sums[k]); });
    };
    finish_rows(args, group * kRowsAtOnce, output,
                sum_in_turn<kRowsAtOnce>(entries.begin, entries.end, 1, add));
  });
}

FUSED_EXPORT int64_t fused_workspace(const sparse::Args* args) {
  const bool gathers = args->rows <= kMostRowsToGather;
  return gathers ? 0 : round_up(args->rows, kRowsAtOnce) * args->inputs * sizeof(float);
}

FUSED_EXPORT const char* fused_run(const sparse::Args* args, const Context* context) {
  const CompressedRows weight = weight_of(*args);
  const int64_t groups = divide_up(args->rows, kRowsAtOnce), items = args->outputs * groups;
  if (args->rows <= kMostRowsToGather) {
    return launch(sparse_gather, warp_for_each(items), *context, *args, weight, groups);
  }
  float* lines = static_cast<float*>(context->workspace);
  const Geometry geometry = thread_for_each(groups * args->inputs);
  if (auto error = launch(sparse_transpose, geometry, *context, *args, groups, lines)) return error;
  return launch(sparse_lines, thread_for_each(items), *context, *args, weight, groups, lines);
}

}  // namespace fused
