// Splitting work over torch's thread pool. Whatever is summed is split by shape alone, so results
// do not depend on the number of threads.
#pragma once

#include "loops.h"

namespace fused {

// The caller's threads, and the number of elements from which this kernel gains by using them.
class Workers {
 public:
  Workers(const Context& context, int64_t threshold)
      : context_(context),
        threads_(context.threads),
        threshold_(context.parallel_threshold < 0 ? threshold : context.parallel_threshold) {}

  // For work inside a range, which already has a thread to itself.
  Workers alone() const {
    Workers one = *this;
    one.threads_ = 1;
    return one;
  }

  // How many threads `count` items of `elements` each can keep busy.
  int64_t threads_for(int64_t count, int64_t elements) const {
    return max(1, min(min(threads_, count), 2 * count * elements / max(threshold_, 1)));
  }

  // Calls body(begin, end) on ranges that cover `count` items of `elements` each.
  template <class Body>
  void for_ranges(int64_t count, int64_t elements, Body body) const {
    auto task = [](int64_t begin, int64_t end, void* closure) {
      (*static_cast<Body*>(closure))(begin, end);
    };
    if (threads_ == 1 || count == 1 || count * elements < threshold_) {
      body(0, count);
    } else {
      const int64_t grain = max(1, min(count / 2, threshold_ / 2 / elements));
      context_.parallel_for(0, count, grain, task, &body);
    }
  }

  // Calls body(begin, end, workers) on ranges of rows. When rows are too few to share out evenly
  // and wide enough to split, `workers` has the threads; otherwise it has one.
  template <class Body>
  void for_rows(int64_t rows, int64_t width, bool can_split, Body body) const {
    if (can_split && rows < 4 * threads_ && rows % threads_ != 0 && width >= threshold_) {
      return body(0, rows, *this);
    }
    const Workers one = alone();
    for_ranges(rows, width, [&](int64_t begin, int64_t end) { body(begin, end, one); });
  }

  // Folds part(begin, end) over chunks of at least `smallest` items, in order.
  template <class Part, class Combine>
  auto reduce(int64_t count, int64_t elements, int64_t smallest, Part part, Combine combine) const {
    if (count <= smallest) return part(0, count);
    constexpr int64_t kMaxChunks = 256;
    decltype(part(0, count)) parts[kMaxChunks];
    const int64_t size = round_up(divide_up(count, kMaxChunks), smallest);
    const int64_t chunks = divide_up(count, size);
    for_ranges(chunks, size * elements, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) parts[i] = part(i * size, min(count, (i + 1) * size));
    });
    for (int64_t i = 1; i < chunks; ++i) parts[0] = combine(parts[0], parts[i]);
    return parts[0];
  }

  // The sum of part(begin, end) over one row.
  template <class Part>
  double sum(int64_t width, Part part) const {
    return reduce(width, 1, kRowChunk, part, [](double a, double b) { return a + b; });
  }

  // The least of a row that is worth handing to a thread.
  static constexpr int64_t kRowChunk = 4096;

 private:
  const Context& context_;
  int64_t threads_, threshold_;
};

}  // namespace fused
