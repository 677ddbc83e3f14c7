// Both gradients in one pass over the weight for each tile. An entry's gradient is the dot product
// of two lines. That of x is scattered, so each part of the weight adds to a tile of its own.
#include "entries.h"
#include "tile.h"

namespace fused::sparse {
namespace {

// A tile of x and one of its gradient share the cache.
constexpr int kMostVectors = 4;
constexpr int64_t kParallelThreshold = 1 << 14;  // multiplications

// In order: the tile of x, each part's tile of its gradient, and a sum for each entry.
struct Workspace {
  explicit Workspace(const Args& args)
      : tiling(args, kMostVectors),
        parts(parts_for(args.entries, args.grad_x ? 32. * args.inputs : 1024.)),
        x_size(args.grad_values ? tiling.size() : 0),
        grad_x_size(args.grad_x ? parts * tiling.size() : 0),
        sums_size(args.grad_values ? divide_up(args.entries, kLanes) : 0) {}

  Tiling tiling;
  int64_t parts, x_size, grad_x_size, sums_size;  // sizes in vectors
};

// What one part of the weight reads and adds to. Null where a gradient is not wanted.
struct Targets {
  const Vec* x;
  Vec* grad_x;
  float* grad_values;
};

template <int vectors, class Index>
FUSED_INLINE void differentiate_row(Entries<Index>& entries, int64_t output, const Vec* line,
                                    Targets targets) {
  Vec grad[vectors];
#pragma GCC unroll 4
  for (int v = 0; v < vectors; ++v) grad[v] = line[v];
  const int64_t end = entries.first_of(output + 1);
  for (int64_t entry = entries.first_of(output); entry < end; ++entry) {
    const int64_t at = entries.column(entry) * vectors;
    if (targets.grad_values) {
      const Vec* inputs = in_register(targets.x + at);
      Vec products = grad[0] * inputs[0];
#pragma GCC unroll 4
      for (int v = 1; v < vectors; ++v) products = multiply_add(grad[v], inputs[v], products);
      targets.grad_values[entry] += sum_lanes(products);
    }
    if (targets.grad_x) {
      const Vec value = entries.value(entry);
      Vec* sums = in_register(targets.grad_x + at);
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) sums[v] = multiply_add(value, grad[v], sums[v]);
    }
  }
}

template <int vectors, class Index>
FUSED_HOT void differentiate_part(Entries<Index> entries, Rows<const Element> grad, Targets targets,
                                  int64_t begin, int64_t end, const char*& complaint) {
  Vec lines[kLanes * vectors];
  for (int64_t first = begin; first < end; first += kLanes) {
    const int64_t count = min(kLanes, end - first);
    rows_to_lines(grad, first, count, lines);
    for (int64_t i = 0; i < count; ++i) {
      differentiate_row<vectors>(entries, first + i, lines + i * vectors, targets);
    }
  }
  entries.report(complaint);
}

int64_t first_output_of(const Args& args, int64_t part, int64_t parts) {
  const auto work_before = [&](int64_t block) { return work_before_block(args, block); };
  const int64_t blocks = divide_up(args.outputs, kLanes);
  const int64_t block = first_to_reach(work_before(blocks) * part / parts, blocks, work_before);
  return min(block * kLanes, args.outputs);
}

void write_grad_x(const Args& args, const Workers& workers, const Workspace& layout, Vec* tiles,
                  Rows<Element> rows) {
  const int64_t size = kLanes * divide_up(rows.count, kLanes);
  const int64_t blocks = divide_up(args.inputs, kLanes);
  workers.for_ranges(blocks, size * kLanes * layout.parts, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      Vec* lines = tiles + block * size;
      for (int64_t part = 1; part < layout.parts; ++part) {
        const Vec* more = lines + part * layout.tiling.size();
        for (int64_t i = 0; i < size; ++i) lines[i] += more[i];
      }
      lines_to_rows(lines, rows, block * kLanes, min(kLanes, args.inputs - block * kLanes));
    }
  });
}

}  // namespace

FUSED_EXPORT int64_t fused_workspace(const Args* args) {
  const Workspace layout(*args);
  return (layout.x_size + layout.grad_x_size + layout.sums_size) * sizeof(Vec);
}

FUSED_EXPORT const char* fused_run(const Args* shared, const Context* context) {
  const Args& args = *shared;
  if (!has_sound_offsets(weight_of(args))) return kBadOffsets;
  const Workers workers(*context, kParallelThreshold);
  const Workspace layout(args);
  Vec* const x = static_cast<Vec*>(context->workspace);
  Vec* const grad_x = x + layout.x_size;
  float* const sums = reinterpret_cast<float*>(grad_x + layout.grad_x_size);
  __builtin_memset(sums, 0, layout.sums_size * sizeof(Vec));

  const char* complaint = nullptr;
  for (int64_t row = 0; row < args.rows && !complaint; row += layout.tiling.rows()) {
    const int64_t count = min(layout.tiling.rows(), args.rows - row);
    const Rows<const Element> grad{args.grad + row * args.grad_stride, args.grad_stride, count};
    if (args.grad_values) {
      fill_tile(workers, {args.x + row * args.x_stride, args.x_stride, count}, args.inputs, x);
    }
    const int64_t work = divide_up(args.entries, layout.parts) * count;
    workers.for_ranges(layout.parts, work, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        Vec* own = args.grad_x ? grad_x + part * layout.tiling.size() : nullptr;
        if (own) __builtin_memset(own, 0, layout.tiling.size() * sizeof(Vec));
        const Targets targets{x, own, args.grad_values ? sums : nullptr};
        const int64_t first = first_output_of(args, part, layout.parts);
        const int64_t stop = first_output_of(args, part + 1, layout.parts);
        with_entries(args, [&](auto entries) {
          with_vectors<kMostVectors>(divide_up(count, kLanes), [&](auto vectors) {
            differentiate_part<vectors>(entries, grad, targets, first, stop, complaint);
          });
        });
      }
    });
    if (args.grad_x) {
      const Rows<Element> rows{args.grad_x + row * args.inputs, args.inputs, count};
      write_grad_x(args, workers, layout, grad_x, rows);
    }
  }
  if (args.grad_values) {
    for_each_vector(args.entries, [&](int64_t i, auto lanes) {
      store(args.grad_values + i, load_all(sums + i), lanes);
    });
  }
  return complaint;
}

}  // namespace fused::sparse
