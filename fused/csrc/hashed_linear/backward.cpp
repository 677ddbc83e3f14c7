// All the gradients from one more round of hashing. That of the weight is scattered, so the entries
// are cut into parts, by shape alone, and each part adds to a table of its own.
#include "walk.h"

namespace fused::hashed {
namespace {

constexpr int64_t kStrip = 256;

// In order: each part's sums for the mixing weights, and the parts' tables.
class Workspace {
 public:
  explicit Workspace(const Args& args, void* memory = nullptr)
      : parts(parts_for(double(args.entries) * args.terms * args.outputs,
                        max(kParallelThreshold, args.grad_weight ? 2 * args.buckets : 0))),
        args_(args),
        memory_(static_cast<double*>(memory)),
        mixing_size_(args.grad_mixing ? round_up(args.terms, 8) : 0),
        table_size_(args.grad_weight ? round_up(args.buckets, 16) : 0) {}

  int64_t bytes() const {
    return parts * mixing_size_ * sizeof(double) + (parts - kInPlace) * table_size_ * sizeof(float);
  }

  double* mixing_sums(int64_t part) const { return memory_ + part * mixing_size_; }
  float* table(int64_t part) const {
    if (part < kInPlace) return reinterpret_cast<float*>(args_.grad_weight);
    return reinterpret_cast<float*>(mixing_sums(parts)) + (part - kInPlace) * table_size_;
  }

  const int64_t parts;

 private:
  // A float32 gradient is itself the first table.
  static constexpr int64_t kInPlace = std::is_same_v<Element, float>;
  const Args& args_;
  double* memory_;
  int64_t mixing_size_, table_size_;
};

// One term of one entry. Spreads factor * grad over the buckets, and returns the dot product of
// grad and the signed weights if a gradient needs it.
FUSED_INLINE double differentiate_term(const Args& args, const Element* grad, Sequence sequence,
                                       float factor, float* table, int64_t first_share) {
  const bool needs_dot = args.grad_values || args.grad_mixing;
  Walk walk(sequence, 0, args.buckets);
  double dot = 0;
  for (int64_t first = 0; first < args.outputs; first += kStrip) {
    const int64_t count = min(kStrip, args.outputs - first);
    alignas(64) uint32_t buckets[kStrip];
    alignas(64) float shares[kStrip];
    Vec products = {};
    for_each_vector(count, [&](int64_t i, auto lanes) {
      const Places places = walk.next();
      const Vec signed_grad = places.with_signs(load(grad + first + i, lanes));
      store_all(buckets + i, places.buckets);
      store_all(shares + i, signed_grad * factor);
      if (!needs_dot) return;
      const Vec weights = padded(gather(args.weight, args.buckets, places.buckets), lanes, 0.f);
      products = multiply_add(signed_grad, weights, products);
    });
    dot += sum_lanes(products);
    if (table) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) table[buckets[i]] += shares[i];
    }
    if (args.shares) {
      for (int64_t i = 0; i < count; ++i) args.share_buckets[first_share + first + i] = buckets[i];
      __builtin_memcpy(args.shares + first_share + first, shares, count * sizeof(float));
    }
  }
  return dot;
}

FUSED_HOT void differentiate_part(const Args& shared, const Workspace& workspace, int64_t part) {
  const Args args = shared;
  const CompressedRows input = input_of(args);
  float* table = args.grad_weight ? workspace.table(part) : nullptr;
  double* mixing_sums = workspace.mixing_sums(part);
  if (table) __builtin_memset(table, 0, args.buckets * sizeof(float));
  if (args.grad_mixing) __builtin_memset(mixing_sums, 0, args.terms * sizeof(double));

  const uint64_t of_seed = hash_seed(args.seed);
  const int64_t begin = args.entries * part / workspace.parts;
  const int64_t end = args.entries * (part + 1) / workspace.parts;
  int64_t row =
      first_to_reach(begin + 1, args.rows, [&](int64_t r) { return input.offset(r); }) - 1;
  for (int64_t entry = begin; entry < end; ++entry) {
    while (input.offset(row + 1) <= entry) ++row;
    const uint64_t of_key = hash_key(of_seed, input.column(entry));
    const float value = load_one(args.values + entry);
    double grad_value = 0;
    for (int64_t term = 0; term < args.terms; ++term) {
      const float mixing = mixing_of(args, term);
      const double dot =
          differentiate_term(args, args.grad + row * args.grad_stride, Sequence(of_key, term),
                             value * mixing, table, (entry * args.terms + term) * args.outputs);
      grad_value += mixing * dot;
      if (args.grad_mixing) mixing_sums[term] += value * dot;
    }
    if (args.grad_values) store_one(args.grad_values + entry, float(grad_value));
  }
}

void add_tables(const Args& args, const Workspace& workspace, int64_t begin, int64_t end) {
  for_each_vector(end - begin, [&](int64_t i, auto lanes) {
    Vec sum = {};
    for (int64_t part = 0; part < workspace.parts; ++part) {
      sum += load(workspace.table(part) + begin + i, lanes);
    }
    store(args.grad_weight + begin + i, sum, lanes);
  });
}

}  // namespace

FUSED_EXPORT int64_t fused_workspace(const Args* args) { return Workspace(*args).bytes(); }

FUSED_EXPORT const char* fused_run(const Args* shared, const Context* context) {
  const Args& args = *shared;
  if (const char* complaint = complaint_about(args)) return complaint;
  const Workers workers(*context, kParallelThreshold);
  const Workspace workspace(args, context->workspace);
  const int64_t hashes = divide_up(args.entries, workspace.parts) * args.terms * args.outputs;
  workers.for_ranges(workspace.parts, hashes, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) differentiate_part(args, workspace, part);
  });
  if (args.grad_weight && (workspace.parts > 1 || !std::is_same_v<Element, float>)) {
    workers.for_ranges(args.buckets, workspace.parts, [&](int64_t begin, int64_t end) {
      add_tables(args, workspace, begin, end);
    });
  }
  for (int64_t term = 0; args.grad_mixing && term < args.terms; ++term) {
    double sum = 0;
    for (int64_t part = 0; part < workspace.parts; ++part) sum += workspace.mixing_sums(part)[term];
    store_one(args.grad_mixing + term, float(sum));
  }
  return nullptr;
}

}  // namespace fused::hashed
