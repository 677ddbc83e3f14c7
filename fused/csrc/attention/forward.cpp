// Attention that reads its heads where the projection left them and keeps only a few rows of
// scores. Keys come in blocks, with a running maximum and sum for each query (online softmax).
// Keys past the last one that a tile of queries may see, as with padding or causality, are skipped.
#include "../cpu/stealing.h"
#include "../linear/tile.h"
#include "../simd/math.h"
#include "../simd/transpose.h"
#include "args.h"
#include "few_queries.h"

namespace fused {
namespace {

constexpr int64_t kMaxWidth = 256;  // mirrored in runtime/kernels/attention.py
constexpr int64_t kMaxKeys = 256, kMaxQueries = 256;
constexpr int64_t kBlockFloats = 64 * kMaxWidth;
constexpr int64_t kFewQueries = 2;
constexpr int64_t kParallelThreshold = 1 << 16;  // multiplications

// Some queries of one head.
class Head {
 public:
  Head(const Args& args, int64_t batch, int64_t head, int64_t first_query, int64_t queries)
      : args_(args),
        first_query_(first_query),
        queries_(queries),
        query_(args.query + batch * args.query_batch + head * args.query_head +
               first_query * args.query_row),
        rows_{args.key + batch * args.key_batch + head / args.group * args.key_head,
              args.value + batch * args.value_batch + head / args.group * args.value_head,
              args.key_row, args.value_row},
        new_rows_{
            args.new_key + batch * args.new_key_batch + head / args.group * args.new_key_head,
            args.new_value + batch * args.new_value_batch + head / args.group * args.new_value_head,
            args.new_key_row, args.new_value_row},
        out_(args.out + batch * args.out_batch + head * args.out_head + first_query * args.out_row),
        mask_(batch * args.mask_batch + head * args.mask_head + first_query * args.mask_row),
        late_(batch * args.late_batch + head * args.late_head + first_query * args.late_row),
        hidden_(batch * args.hidden_batch + head * args.hidden_head +
                first_query * args.hidden_row) {}

  void attend(bool packs) {
    for (int64_t row = 0; row < queries_; ++row) largest_[row] = -kInfinity, total_[row] = 0;
    const int64_t old_keys = args_.keys - args_.new_keys;
    attend_to(rows_, 0, old_keys, packs);
    attend_to(new_rows_, old_keys, args_.keys, packs);
    for (int64_t row = 0; row < queries_; ++row) {
      scale_output(row, total_[row] == 0 && !args_.blind_is_nan ? 0 : 1 / total_[row]);
    }
  }

 private:
  template <class T>
  void attend_to(KeyRows<T> all, int64_t begin, int64_t end, bool packs) {
    const int64_t fit = kBlockFloats / round_up(args_.width, kPanel) / kPanel * kPanel;
    const int64_t block = min(kMaxKeys, fit);
    const EvenParts tiles(queries_, kTileRows);
    for (first_key_ = begin; first_key_ < end; first_key_ += block) {
      const KeyRows<T> source = all.from(first_key_ - begin);
      keys_ = min(block, end - first_key_);
      bool is_packed = false;
      for (int64_t tile = 0; tile < tiles.parts; ++tile) {
        const int64_t row = tiles.begin(tile), rows = tiles.size(tile);
        // The first block always runs, since it is what initialises the output.
        const int64_t keys = max(keys_in_sight(row, rows), first_key_ == 0);
        if (keys == 0) continue;
        if (packs && !is_packed) pack(source), is_packed = true;
        packs ? score(row, rows, keys) : score_in_place(source, row, rows, keys);
        if (args_.cap != 0 || args_.late_bias || args_.hidden) adjust(row, rows, keys);
        exponentiate(row, rows, keys);
        packs ? add_values(row, rows, keys) : add_values_in_place(source, row, rows, keys);
      }
    }
  }

  template <class T>
  FUSED_HOT void score_in_place(KeyRows<T> source, int64_t first, int64_t rows, int64_t keys) {
    const float scale = args_.scale;
    for_each_vector(keys, [&](int64_t key, auto lanes) {
      fetch_ahead(source.from(key), args_.width);
      for (int r = 0; r < rows; ++r) {
        const float* const query = query_ + (first + r) * args_.query_row;
        Vec scores = dot_keys(query, source.from(key), keys - key, args_.width) * scale;
        if (args_.bias) scores += load(args_.bias + mask_offset(first + r) + key, lanes);
        store_all(scores_[r] + key, scores);
      }
    });
  }

  template <class T>
  FUSED_HOT void add_values_in_place(KeyRows<T> source, int64_t first, int64_t rows, int64_t keys) {
    for (int r = 0; r < rows; ++r) {
      float* const out = out_ + (first + r) * args_.out_row;
      weigh_values(scores_[r], source, keys, args_.width, out, first_key_ > 0);
    }
  }

  // The block's keys, scaled and transposed, and its values, both as panels.
  template <class T>
  FUSED_HOT void pack(KeyRows<T> source) {
    const int64_t width = args_.width, keys = keys_, stride = source.key_stride;
    const float scale = args_.scale;
    for (int64_t first = 0; first < keys; first += kLanes) {
      const T* const from = source.from(first).key;
      float* const to = packed_keys_ + first / kPanel * kPanel * width + first % kPanel;
      for_each_vector(width, [&](int64_t column, auto lanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          square[i] = load(from + min(i, keys - first - 1) * stride + column, lanes) * scale;
        }
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (column + i < width) store_all(to + (column + i) * kPanel, square[i]);
        }
      });
    }
    for (int64_t key = 0; key < keys; ++key) {
      const T* const from = source.from(key).value;
      for_each_vector(width, [&](int64_t i, auto lanes) {
        float* const to = packed_values_ + (i / kPanel * keys + key) * kPanel + i % kPanel;
        store_all(to, load(from + i, lanes));
      });
    }
  }

  int64_t causal_keys(int64_t row) const { return max(first_query_ + row + 1 - first_key_, 0); }
  int64_t mask_offset(int64_t row) const { return mask_ + row * args_.mask_row + first_key_; }

  // How many of the block's keys there are up to the last that any of these rows sees.
  int64_t keys_in_sight(int64_t first, int64_t rows) const {
    const int64_t limit = args_.causal ? min(keys_, causal_keys(first + rows - 1)) : keys_;
    if (!args_.visible) return limit;
    int64_t found = 0;
    for (int64_t row = first + rows - 1; row >= first; --row) {
      const uint8_t* const visible = args_.visible + mask_offset(row);
      int64_t end = limit;
      for (uint64_t eight; end >= found + 8; end -= 8) {
        __builtin_memcpy(&eight, visible + end - 8, 8);
        if (eight) break;
      }
      while (end > found && !visible[end - 1]) --end;
      found = end;
    }
    return found;
  }

  void score(int64_t first, int64_t rows, int64_t keys) {
    TileProduct tile{};
    for (int r = 0; r < rows; ++r) tile.rows[r] = query_ + (first + r) * args_.query_row;
    tile.depth = args_.width;
    tile.out_stride = kScoreStride;
    tile.start_stride = args_.mask_row;
    for (int64_t key = 0; key < keys; key += kPanel) {
      tile.panel = packed_keys_ + key * args_.width;
      tile.width = min(kPanel, keys - key);
      tile.start = args_.bias ? args_.bias + mask_offset(first) + key : nullptr;
      tile.out = scores_[0] + key;
      multiply(tile, rows);
    }
  }

  FUSED_HOT void adjust(int64_t first, int64_t rows, int64_t keys) {
    const float cap = args_.cap, fill = args_.fill;
    for (int64_t row = first; row < first + rows; ++row) {
      float* __restrict const scores = scores_[row - first];
      const int64_t late = late_ + row * args_.late_row + first_key_;
      for_each_vector(keys, [&](int64_t i, auto lanes) {
        Vec score = load(scores + i, lanes);
        if (cap != 0) score = cap * hyperbolic_tangent(score);
        if (args_.late_bias) score += load(args_.late_bias + late + i, lanes);
        store_all(scores + i, score);
      });
      if (!args_.hidden) continue;
      const uint8_t* __restrict const hidden =
          args_.hidden + hidden_ + row * args_.hidden_row + first_key_;
      for (int64_t i = 0; i < keys; ++i) scores[i] = hidden[i] ? fill : scores[i];
    }
  }

  // Masks the scores and turns them into weights. Rows go through each pass together, so that
  // their reductions overlap.
  FUSED_HOT void exponentiate(int64_t first, int64_t rows, int64_t keys) {
    for (int r = 0; r < rows; ++r) {
      float* __restrict const scores = scores_[r];
      const int64_t seen = args_.causal ? min(keys, causal_keys(first + r)) : keys;
      for (int64_t i = seen; i < keys; ++i) scores[i] = -kInfinity;
      store_all(scores + keys, splat(-kInfinity));
      if (!args_.visible) continue;
      const uint8_t* __restrict const visible = args_.visible + mask_offset(first + r);
      for (int64_t i = 0; i < keys; ++i) scores[i] = visible[i] ? scores[i] : -kInfinity;
    }
    const int64_t padded_keys = round_up(keys, kLanes);
    float shifts[kTileRows];
    for (int r = 0; r < rows; ++r) {
      const int64_t row = first + r;
      const float before = largest_[row], found = max_of(scores_[r], padded_keys);
      largest_[row] = found > before ? found : before;
      shifts[r] = largest_[row] == -kInfinity ? 0 : largest_[row];
      if (first_key_ == 0) continue;
      const float shrink = max_lanes(exp_nonpositive(splat(before - shifts[r])));
      total_[row] *= shrink;
      scale_output(row, shrink);
    }
    for (int r = 0; r < rows; ++r) {
      Vec sum{};
      for (int64_t i = 0; i < padded_keys; i += kLanes) {
        const Vec weight = exp_nonpositive(load_all(scores_[r] + i) - shifts[r]);
        store_all(scores_[r] + i, weight);
        sum += weight;
      }
      total_[first + r] += sum_lanes(sum);
    }
  }

  void add_values(int64_t first, int64_t rows, int64_t keys) {
    TileProduct tile{};
    for (int r = 0; r < rows; ++r) tile.rows[r] = scores_[r];
    tile.depth = keys;
    tile.out_stride = tile.start_stride = args_.out_row;
    for (int64_t column = 0; column < args_.width; column += kPanel) {
      tile.panel = packed_values_ + column * keys_;
      tile.width = min(kPanel, args_.width - column);
      tile.out = out_ + first * args_.out_row + column;
      tile.start = first_key_ == 0 ? nullptr : tile.out;
      multiply(tile, rows);
    }
  }

  FUSED_INLINE void scale_output(int64_t row, float factor) {
    float* const out = out_ + row * args_.out_row;
    for_each_vector(args_.width, [&](int64_t i, auto lanes) {
      store(out + i, load(out + i, lanes) * factor, lanes);
    });
  }

  static constexpr int64_t kScoreStride = kMaxKeys + 16;  // room for a vector of padding

  const Args args_;
  const int64_t first_query_, queries_;
  const float* const query_;
  const KeyRows<Element> rows_;
  const KeyRows<float> new_rows_;
  float* const out_;
  const int64_t mask_, late_, hidden_;
  int64_t first_key_, keys_;  // the block
  alignas(kCacheLine) float packed_keys_[kBlockFloats], packed_values_[kBlockFloats];
  alignas(kCacheLine) float scores_[kTileRows][kScoreStride];
  float largest_[kMaxQueries], total_[kMaxQueries];
};

// With one query, the heads that share their keys are as the queries of one head, and read them
// once.
Args with_heads_as_queries(Args args) {
  const auto regroup = [&](int64_t& head, int64_t& row) { row = head, head *= args.group; };
  regroup(args.query_head, args.query_row);
  regroup(args.mask_head, args.mask_row);
  regroup(args.late_head, args.late_row);
  regroup(args.hidden_head, args.hidden_row);
  regroup(args.out_head, args.out_row);
  args.queries = args.group, args.heads /= args.group, args.group = 1;
  return args;
}

}  // namespace

FUSED_EXPORT const char* fused_run(const Args* given, const Context* context) {
  const bool packs = given->queries > kFewQueries;
  const Args own = given->queries == 1 && !given->causal ? with_heads_as_queries(*given) : *given;
  const Args* const args = &own;
  const EvenParts chunks(args->queries, kMaxQueries);
  const int64_t work = 2 * chunks.size(0) * args->keys * args->width;
  const Workers workers(*context, kParallelThreshold);
  for_items(workers, args->batch * args->heads * chunks.parts, work, [&](int64_t item, bool) {
    const int64_t chunk = item % chunks.parts, head = item / chunks.parts;
    Head(*args, head / args->heads, head % args->heads, chunks.begin(chunk), chunks.size(chunk))
        .attend(packs);
  });
  return nullptr;
}

}  // namespace fused
