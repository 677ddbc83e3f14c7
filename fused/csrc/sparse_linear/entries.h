// Reading the weight's entries. A column out of range is noted and read as the last one, so no loop
// has to stop for it.
#pragma once

#include "../csr/cpu.h"
#include "../simd/words.h"
#include "args.h"

namespace fused::sparse {

// The weight with the type of its indices known, for one thread.
template <class Index>
class Entries {
 public:
  explicit Entries(const Args& args)
      : offsets_(static_cast<const Index*>(args.offsets)),
        columns_(static_cast<const Index*>(args.columns)),
        values_(args.values),
        last_(args.inputs - 1) {}

  FUSED_INLINE int64_t first_of(int64_t output) const { return offsets_[output]; }

  FUSED_INLINE int64_t column(int64_t entry) {
    const uint64_t found = int64_t(columns_[entry]);
    if (__builtin_expect(found <= last_, true)) return found;
    asm("");  // keeps this a branch, which costs less than a select
    largest_ = Words{} + UINT32_MAX;
    return last_;
  }
  FUSED_INLINE Vec value(int64_t entry) const { return splat_one(values_ + entry); }

  // These are only noted: pass them through `within` before using them.
  template <class Lanes>
  FUSED_INLINE Words raw_columns(int64_t entry, Lanes lanes) {
    const Words found = load_indices(columns_ + entry, lanes);
    largest_ = larger(largest_, found);
    return found;
  }
  FUSED_INLINE Words within(Words columns) const { return at_most(columns, last_); }
  template <class Lanes>
  FUSED_INLINE Vec values(int64_t entry, Lanes lanes) const {
    return load(values_ + entry, lanes);
  }

#ifdef FUSED_HAS_SLOW_GATHER
  // A vector of columns, or null if any is out of range.
  FUSED_INLINE const Index* sound_columns(int64_t entry) const {
    const Index* found = columns_ + entry;
    return __builtin_expect(all_at_most(found, last_), true) ? found : nullptr;
  }
#endif

  // Asks for a vector of entries that will be needed soon.
  FUSED_INLINE void fetch_ahead_of(int64_t entry) const {
    constexpr int64_t kAhead = 256;
    prefetch(columns_, entry + kAhead);
    if (sizeof(Index) * kLanes > 64) prefetch(columns_, entry + kAhead + 8);
    prefetch(values_, entry + kAhead);
  }

  // Any number of threads may report to one `complaint`.
  FUSED_INLINE void report(const char*& complaint) const {
    if (max_lanes(largest_) > last_) __atomic_store_n(&complaint, kBadColumn, __ATOMIC_RELAXED);
  }

 private:
  const Index *offsets_, *columns_;
  const Element* values_;
  uint64_t last_;
  Words largest_ = {};
};

// Calls body(entries).
template <class Body>
FUSED_INLINE void with_entries(const Args& args, Body body) {
  args.wide_indices ? body(Entries<int64_t>(args)) : body(Entries<int32_t>(args));
}

// Outputs are taken in blocks of kLanes. Each costs about as much as a few of its entries.
inline int64_t work_before_block(const Args& args, int64_t block) {
  const int64_t output = min(block * kLanes, args.outputs);
  return weight_of(args).offset(output) + 8 * output;
}

}  // namespace fused::sparse
