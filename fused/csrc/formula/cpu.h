// The loops around a generated formula, on a CPU.
#pragma once

namespace fused {
// One position of a formula is a chain of dependent instructions; several overlap.
constexpr int kInterleaved = kCost < 48 ? 4 : 2;
// With AVX2, twice as many hide more of an exponential's latency than their spills cost.
constexpr bool kStartsWider = kLanes == 8 && kCost >= 12 && kCost < 128;
}  // namespace fused

#include "row.h"

namespace fused {

template <class Sink>
constexpr bool kStoresBFloat16 = std::is_same_v<Sink, Store<BFloat16, 1>>;

// The values of two neighbouring chains.
template <bool alternates, class Sink>
FUSED_INLINE void take_two(Sink& sink, const Vec* first, const Vec* second, At<true> at) {
  if constexpr (kStoresBFloat16<Sink> && alternates) {
    emit_alternate(sink.to + at.index, *first, *second, sink.uncached);
  } else if constexpr (kStoresBFloat16<Sink> && !kHasFloat32) {
    // Only a float32 can bring in a signalling NaN that this would round to infinity.
    emit_two(sink.to + at.index, *first, *second, sink.uncached);
  } else {
    sink.take(first, at);
    sink.take(second, At<true>{at.index + kLanes, at.chain + 1, kLanes});
  }
}

template <int chains, class Body, class... Sinks>
FUSED_INLINE void step(int64_t i, Body body, Sinks&... sinks) {
  constexpr bool alternates = kReadsPlainBFloat16 && kCanAlternate<BFloat16> &&
                              ((kStoresBFloat16<Sinks> || Sinks::kValues == 0) && ...);
  const auto at = [i](int chain) { return At<true>{i + chain * kLanes, chain, kLanes}; };
  decltype(body(at(0))) results[chains];
#pragma GCC unroll 8
  for (int chain = 0; chain < chains; ++chain) {
    if constexpr (alternates) {
      results[chain] = body(AtAlternate{at(chain & ~1).index, chain % 2 == 1});
    } else {
      results[chain] = body(at(chain));
    }
  }
  int first = 0;
  const auto hand_to = [&](auto& sink) {
#pragma GCC unroll 4
    for (int chain = 0; chain < chains; chain += 2) {
      take_two<alternates>(sink, results[chain].at + first, results[chain + 1].at + first,
                           at(chain));
    }
    first += sink.kValues;
  };
  (hand_to(sinks), ...);
}

template <class Body, class... Sinks>
FUSED_INLINE void sweep(const Row&, int64_t length, Body body, Sinks&&... sinks) {
  constexpr int64_t kStep = kInterleaved * kLanes;
  // A fold, which outlives the sweep, would need a register for each further chain.
  constexpr bool folds = (std::is_lvalue_reference_v<Sinks> || ...);
  int64_t i = 0;
  if constexpr (kStartsWider && !folds) {
    for (; i + 2 * kStep <= length; i += 2 * kStep) step<2 * kInterleaved>(i, body, sinks...);
  }
  for (const int64_t whole = length / kStep * kStep; i < whole;) {
    if (i > 0) (sinks.settle(), ...);
    for (const int64_t end = min(whole, i + kLongestRun * kStep); i < end; i += kStep) {
      step<kInterleaved>(i, body, sinks...);
    }
  }
#pragma GCC unroll 1
  for (; i < length; i += kLanes) {
    const At<false> at{i, 0, int(min(kLanes, length - i))};
    const auto results = body(at);
    int first = 0;
    ((sinks.take(results.at + first, at), first += sinks.kValues), ...);
  }
}

namespace {

constexpr int64_t kParallelThreshold = kCost < 12 ? 65536 : 16384;
constexpr int64_t kItemElements = 4096;
// Kept rows are on the stack if formula/walk.py finds that they fit. Otherwise they are in the
// workspace, once for each share of the items.
constexpr int64_t kStackFloats = 16384, kMostShares = 64;
// Below this, the operands are likely in the second-level cache, and fetching ahead only costs.
constexpr int64_t kCachedElements = 1 << 18;

Division divide(const Args& args) {
  const int64_t width = args.spans[0];
  const bool cuts = kCutsRows && width > 2 * kItemElements;
  const int64_t piece = cuts ? round_up(divide_up(width, width / kItemElements), 64) : width;
  // Enough rows make the parts of a total few, and too many would make a float's sum long.
  const int64_t block = Totals::kHasColumns ? min(kPeriod, max(16, 4 * kItemElements / piece))
                                            : divide_up(kItemElements, piece);
  return Division::of(args, block, piece);
}

int64_t kept_floats(const Division& division) { return kKept * round_up(division.piece, 16); }

int64_t kept_in_workspace(const Args& args, const Division& division) {
  return args.keeps_in_workspace ? kept_floats(division) * min(kMostShares, division.items()) : 0;
}

// The arguments are copies, which the compiler knows that no store can change.
FUSED_HOT void compute_items(const Args args, const Division division, const Scratch scratch,
                             int64_t begin, int64_t end, float* kept, Traffic traffic) {
  alignas(kCacheLine) float on_stack[kKept ? kStackFloats : 1];
  for (int64_t number = begin; number < end; ++number) {
    const Item item = division.item(args, number);
    for (int64_t row = 0; row < item.rows; ++row) {
      compute(Row(args, item, row, division.pieces, scratch, kept ? kept : on_stack, traffic));
    }
  }
  if (traffic.bypass_cache) finish_uncached_stores();
}

template <class T>
void finish_rows(const Parts& parts, const float* floats, T* out) {
  for (int64_t result = 0; result < parts.results; ++result) {
    double total = 0;
    for (int64_t term = 0; term < parts.terms; ++term) {
      const float* const pieces = floats + parts.offset_of_term(result, term);
#pragma GCC unroll 1
      for (int64_t piece = 0; piece < parts.inner; ++piece) total += pieces[piece];
    }
    store_one(out + parts.offset_of_result(result), float(total));
  }
}

template <class T>
__attribute__((noinline)) void finish_columns(const Parts& parts, const float* floats, T* out) {
  float sums[kStrip];
  double totals[kStrip];
  for (int64_t result = 0; result < parts.results; ++result) {
    for (int64_t column = 0; column < parts.inner; column += kStrip) {
      const int64_t width = min(kStrip, parts.inner - column);
      sum_columns(0, parts.terms, width, sums, totals, [&](int64_t first, int64_t last) {
        for (int64_t term = first; term < last; ++term) {
          const float* const row = floats + parts.offset_of_term(result, term) + column;
          for_each_vector(width, [&](int64_t i, auto lanes) {
            accumulate(sums + i, load(row + i, lanes), lanes);
          });
        }
      });
      T* const to = out + parts.offset_of_result(result) + column;
      for_each_vector(width,
                      [&](int64_t i, auto lanes) { store(to + i, load(sums + i, lanes), lanes); });
    }
  }
}

}  // namespace

FUSED_EXPORT int64_t fused_workspace(const Args* args) {
  const Division division = divide(*args);
  Scratch unused;
  return (kept_in_workspace(*args, division) + place_parts(*args, division, nullptr, unused)) *
         sizeof(float);
}

FUSED_EXPORT const char* fused_run(const Args* args, const Context* context) {
  const Division division = divide(*args);
  float* const workspace = static_cast<float*>(context->workspace);
  const int64_t kept = kept_in_workspace(*args, division), items = division.items();
  Scratch scratch = {};
  place_parts(*args, division, workspace ? workspace + kept : nullptr, scratch);

  const int64_t elements = division.stacks * args->sizes[kAxes - 1] * args->spans[0];
  const Traffic traffic{context->bypass_cache != 0, elements < kCachedElements ? 0 : 2048};
  const int64_t shares = min(kMostShares, items);
  Workers(*context, kParallelThreshold)
      .for_ranges(shares, divide_up(elements, shares), [&](int64_t begin, int64_t end) {
        float* const own = kept ? workspace + begin * kept_floats(division) : nullptr;
        compute_items(*args, division, scratch, items * begin / shares, items * end / shares, own,
                      traffic);
      });

  Totals::each([&](auto total) {
    const Parts parts(*args, division, total.kTensor, total.kSpan);
    auto* const out = static_cast<typename decltype(total)::Element*>(args->tensors[total.kTensor]);
    if constexpr (total.kSpan < 0) {
      finish_rows(parts, scratch.parts[total.kTensor], out);
    } else {
      finish_columns(parts, scratch.parts[total.kTensor], out);
    }
  });
  return nullptr;
}

}  // namespace fused
