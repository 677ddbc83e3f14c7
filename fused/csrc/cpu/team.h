// Holds torch's threads for a whole run of launches. Handing one a range then costs two transfers
// of a cache line, where forking and joining its pool costs microseconds.
//
// The leader does any range that nobody has started. So it needs no other thread to turn up, and
// does not wait for one that the system has put aside.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "../abi.h"

namespace fused {

class Team {
 public:
  // Calls lead(context) once, with a context whose `parallel_for` goes to the team.
  template <class Lead>
  static void hold(const Context& pool, Lead lead) {
    Team team(pool.threads);
    auto take_place = [&](int64_t place) {
      if (place > 0) return team.follow(team.desks_[place]);
      Context context = pool;
      context.parallel_for = share;
      led_ = &team;
      lead(context);
      led_ = nullptr;
      team.is_over_.store(true, std::memory_order_relaxed);
    };
    const auto task = [](int64_t begin, int64_t, void* closure) {
      (*static_cast<decltype(take_place)*>(closure))(begin);
    };
    pool.parallel_for(0, pool.threads, 1, task, &take_place);
  }

 private:
  enum State { kIdle, kOffered, kTaken };

  struct alignas(128) Desk {
    std::atomic<State> state{kIdle};
    Context::Task task;
    void* closure;
    int64_t begin, end;

    void work_if_offered() {
      State expected = kOffered;
      if (!state.compare_exchange_strong(expected, kTaken)) return;
      task(begin, end, closure);
      state.exchange(kIdle);  // Unlike a store, it also waits for writes past the cache.
    }
  };

  explicit Team(int64_t threads) : threads_(threads), desks_(new Desk[threads]) {}

  template <class Condition>
  static void wait_until(Condition is_met) {
    constexpr int kSpins = 1 << 14;  // about ten microseconds
    for (int turn = 0; !is_met(); ++turn) {
      if (turn == kSpins) turn = 0, std::this_thread::yield();
    }
  }

  void follow(Desk& desk) {
    const auto is_over = [&] { return is_over_.load(std::memory_order_relaxed); };
    while (!is_over()) {
      wait_until([&] { return desk.state.load() == kOffered || is_over(); });
      desk.work_if_offered();
    }
  }

  // Cuts the ranges as torch does. Inside one of them there is no team to lead.
  static int32_t share(int64_t begin, int64_t end, int64_t grain, Context::Task task,
                       void* closure) {
    Team* const team = led_;
    const int64_t count = end - begin;
    const int64_t threads = team ? std::min(team->threads_, (count + grain - 1) / grain) : 1;
    if (threads <= 1) return task(begin, end, closure), 0;
    const int64_t size = (count + threads - 1) / threads, parts = (count + size - 1) / size;
    Desk* const desks = team->desks_.get();
    for (int64_t part = 1; part < parts; ++part) {
      Desk& desk = desks[part];
      desk.task = task, desk.closure = closure;
      desk.begin = begin + part * size, desk.end = std::min(end, desk.begin + size);
      desk.state.store(kOffered, std::memory_order_release);
    }
    led_ = nullptr;
    task(begin, begin + size, closure);
    for (int64_t part = 1; part < parts; ++part) {
      if (desks[part].state.load() == kOffered) desks[part].work_if_offered();
    }
    for (int64_t part = 1; part < parts; ++part) {
      wait_until([&] { return desks[part].state.load() == kIdle; });
    }
    led_ = team;
    return 0;
  }

  static inline thread_local Team* led_ = nullptr;
  const int64_t threads_;
  const std::unique_ptr<Desk[]> desks_;
  alignas(128) std::atomic<bool> is_over_{false};
};

}  // namespace fused
