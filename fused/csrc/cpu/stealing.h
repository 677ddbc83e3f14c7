// Sharing out long, independent items among threads that may not run equally fast, as when one
// shares its core. Each has a range that it works through from the front. When that is done, it
// takes from the back of the others', which leaves their streams through memory unbroken.
#pragma once

#include <atomic>

#include "parallel.h"

namespace fused {

class SharedRange {
 public:
  void set(int64_t begin, int64_t end) { ends_.store(uint64_t(end) << 32 | uint64_t(begin)); }

  struct Taken {
    int64_t item;      // negative if there was none left
    bool more_follow;  // whether item + 1 is likely to be the taker's next
  };

  Taken take(bool from_front) {
    uint64_t ends = ends_.load(std::memory_order_relaxed);
    for (;;) {
      const int64_t front = uint32_t(ends), back = ends >> 32;
      if (front >= back) return {-1, false};
      const uint64_t rest = from_front ? ends + 1 : ends - (uint64_t(1) << 32);
      if (ends_.compare_exchange_weak(ends, rest, std::memory_order_relaxed)) {
        return {from_front ? front : back - 1, from_front && front + 1 < back};
      }
    }
  }

 private:
  alignas(kCacheLine) std::atomic<uint64_t> ends_;
};

// Calls body(item, more_follow) on each of `count` items, fewer than 2^32, of `elements` each.
template <class Body>
void for_items(const Workers& workers, int64_t count, int64_t elements, Body body) {
  constexpr int64_t kMaxRanges = 256;
  const int64_t parts = min(workers.threads_for(count, elements), kMaxRanges);
  if (parts == 1) {
    for (int64_t item = 0; item < count; ++item) body(item, true);
    return;
  }
  SharedRange ranges[kMaxRanges];
  for (int64_t i = 0; i < parts; ++i) ranges[i].set(count * i / parts, count * (i + 1) / parts);
  workers.for_ranges(parts, divide_up(count, parts) * elements, [&](int64_t own, int64_t) {
    for (int64_t turn = 0; turn < parts; ++turn) {
      SharedRange& range = ranges[(own + turn) % parts];
      for (auto taken = range.take(turn == 0); taken.item >= 0; taken = range.take(turn == 0)) {
        body(taken.item, taken.more_follow);
      }
    }
  });
}

}  // namespace fused
