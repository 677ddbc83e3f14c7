// x times a sparse weight. A single row fetches its inputs for a vector of entries at a time. More
// rows are transposed into tiles, and then each entry scales a line.
#include "../linear/activation.h"
#include "one_row.h"
#include "tile.h"

namespace fused::sparse {
namespace {

// Shorter lines pay more for each entry, and of longer ones fewer are found in the nearest cache.
constexpr int kMostVectors = kLanes == 16 || kLanes == 1 ? 4 : 8;
constexpr int64_t kParallelThreshold = 1 << 14;  // multiplications

void activate_in_place(const Args& args, Vec* sums, int64_t count) {
  float* floats = reinterpret_cast<float*>(sums);
  if (args.activation != kScale)
    kActivations[args.activation](floats, floats, 1, count * kLanes, 0);
}

FUSED_HOT void finish_row(const Args& args, const Vec (&products)[kLanes], int64_t first,
                          int count) {
  Vec sums = sum_each(products);
  if (args.bias) sums += load_first(args.bias + first, count);
  activate_in_place(args, &sums, 1);
  store_first(args.out + first, sums, count);
}

template <int window, class Index>
FUSED_HOT void multiply_row(const Args& args, Entries<Index> entries, const float* x, int64_t begin,
                            int64_t end, const char*& complaint) {
  Vec products[kLanes] = {};
  for (int64_t first = begin; first < end; first += kLanes) {
    const int count = min(kLanes, end - first);
    for (int i = 0; i < count; ++i) products[i] = products_of<window>(entries, first + i, x);
    finish_row(args, products, first, count);
  }
  entries.report(complaint);
}

// line += the entries in [begin, end), each times its line of the tile.
template <int vectors, class Index>
FUSED_INLINE void add_entries(Entries<Index>& entries, int64_t begin, int64_t end, const Vec* tile,
                              Vec* line) {
  // Short lines take several entries at once, or each addition would wait for the one before.
  constexpr int kAbreast = vectors == 1 ? 4 : vectors <= 4 ? 2 : 1;
  constexpr int kUnroll = vectors == 1 ? 8 : vectors <= 4 ? 4 : 2;
  Vec sums[kAbreast][vectors] = {};
  const auto add = [&](int chain, int64_t entry) {
    const Vec* inputs = in_register(tile + entries.column(entry) * vectors);
    const Vec value = entries.value(entry);
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v)
      sums[chain][v] = multiply_add(value, inputs[v], sums[chain][v]);
  };
  for (; begin + kUnroll <= end; begin += kUnroll) {
    if (vectors <= 2) entries.fetch_ahead_of(begin);  // longer lines leave time enough without
#pragma GCC unroll 8
    for (int i = 0; i < kUnroll; ++i) add(i % kAbreast, begin + i);
  }
#pragma GCC unroll 1
  for (; begin < end; ++begin) add(0, begin);
#pragma GCC unroll 8
  for (int v = 0; v < vectors; ++v) {
#pragma GCC unroll 4
    for (int chain = 1; chain < kAbreast; ++chain) sums[0][v] += sums[chain][v];
    line[v] += sums[0][v];
  }
}

template <int vectors, class Index>
FUSED_HOT void multiply_tile(const Args& args, Entries<Index> entries, const Vec* tile,
                             Rows<Element> out, int64_t begin, int64_t end,
                             const char*& complaint) {
  // A long row is summed in pieces, which keeps it accurate.
  constexpr int64_t kPiece = 256;
  Vec lines[kLanes * vectors] = {};
  for (int64_t first = begin; first < end; first += kLanes) {
    const int64_t count = min(kLanes, end - first);
    for (int64_t i = 0; i < count; ++i) {
      Vec* line = lines + i * vectors;
      const Vec bias = args.bias ? splat_one(args.bias + first + i) : Vec{};
      for (int v = 0; v < vectors; ++v) line[v] = bias;
      const int64_t stop = entries.first_of(first + i + 1);
      for (int64_t entry = entries.first_of(first + i); entry < stop; entry += kPiece) {
        add_entries<vectors>(entries, entry, min(stop, entry + kPiece), tile, line);
      }
    }
    activate_in_place(args, lines, count * vectors);
    lines_to_rows(lines, out, first, count);
  }
  entries.report(complaint);
}

// Calls body(entries, begin, end) on ranges of outputs.
template <class Body>
void share_outputs(const Args& args, const Workers& workers, int64_t rows, Body body) {
  const auto work_before = [&](int64_t block) { return work_before_block(args, block); };
  const auto of_blocks = [&](int64_t begin, int64_t end) {
    with_entries(args, [&](auto entries) {
      body(entries, begin * kLanes, min(end * kLanes, args.outputs));
    });
  };
  for_equal_work(workers, divide_up(args.outputs, kLanes), rows, work_before, of_blocks);
}

void run_one_row(const Args& args, const Workers& workers, float* x, const char*& complaint) {
  __builtin_memset(x + args.inputs, 0, (padded_inputs(args) - args.inputs) * sizeof(float));
  for_each_vector(args.inputs,
                  [&](int64_t i, auto lanes) { store(x + i, load(args.x + i, lanes), lanes); });
  share_outputs(args, workers, 1, [&](auto entries, int64_t begin, int64_t end) {
    with_window(
        args, [&](auto window) { multiply_row<window>(args, entries, x, begin, end, complaint); });
  });
}

void run_tiles(const Args& args, const Workers& workers, Vec* tile, const char*& complaint) {
  const Tiling tiling(args, kMostVectors);
  for (int64_t row = 0; row < args.rows && !complaint; row += tiling.rows()) {
    const int64_t count = min(tiling.rows(), args.rows - row);
    const Rows<Element> out{args.out + row * args.outputs, args.outputs, count};
    fill_tile(workers, {args.x + row * args.x_stride, args.x_stride, count}, args.inputs, tile);
    share_outputs(args, workers, count, [&](auto entries, int64_t begin, int64_t end) {
      with_vectors<kMostVectors>(divide_up(count, kLanes), [&](auto vectors) {
        multiply_tile<vectors>(args, entries, tile, out, begin, end, complaint);
      });
    });
  }
}

}  // namespace

FUSED_EXPORT int64_t fused_workspace(const Args* args) {
  if (args->rows == 1) return padded_inputs(*args) * sizeof(float);
  return Tiling(*args, kMostVectors).size() * sizeof(Vec);
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  if (!has_sound_offsets(weight_of(*args))) return kBadOffsets;
  const Workers workers(*context, kParallelThreshold);
  const char* complaint = nullptr;
  if (args->rows == 1) {
    run_one_row(*args, workers, static_cast<float*>(context->workspace), complaint);
  } else {
    run_tiles(*args, workers, static_cast<Vec*>(context->workspace), complaint);
  }
  return complaint;
}

}  // namespace fused::sparse
