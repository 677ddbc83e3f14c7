// Runs a sequence of kernel launches without returning to Python. It knows no op.
//
// A program is 64-bit words, written by base/native.py, and is never changed, so threads can
// share it. For each launch it holds a Launch, the words of its Args, and then its Relocations.
#include <chrono>
#include <cstring>

#include "cpu/team.h"

namespace fused {
namespace {

constexpr int64_t kMaxWords = 160;

struct Launch {
  const char* (*run)(const void* args, const Context*);  // null ends the program
  int64_t words, relocations;
};

// A word that is an offset from an address which changes between calls, such as an input's.
struct Relocation {
  int64_t word, base;
};

thread_local const char* last_complaint;

// How far a program has got.
class Run {
 public:
  Run(const int64_t* program, const int64_t* bases) : next_(program), bases_(bases) {}

  bool is_over() const { return complaint || !*next_; }

  void launch_next(const Context& context) {
    Launch launch;
    std::memcpy(&launch, next_, sizeof launch);
    next_ += sizeof launch / sizeof *next_;
    int64_t args[kMaxWords];
    std::memcpy(args, next_, launch.words * sizeof *next_);
    next_ += launch.words;
    for (int64_t i = 0; i < launch.relocations; ++i, next_ += 2) {
      const Relocation relocation{next_[0], next_[1]};
      args[relocation.word] += bases_[relocation.base];
    }
    complaint = launch.run(args, &context);
    ++launched;
  }

  const char* complaint = nullptr;
  int64_t launched = 0;

 private:
  const int64_t *next_, *bases_;
};

std::atomic<decltype(Context::parallel_for)> fork_pool;  // torch's, and so the same for all
thread_local bool has_forked;

int32_t fork_and_note(int64_t begin, int64_t end, int64_t grain, Context::Task task,
                      void* closure) {
  has_forked = true;
  return fork_pool.load()(begin, end, grain, task, closure);
}

template <typename Done>
int64_t execute(const int64_t* program, const int64_t* bases, int64_t threads,
                const Context* settings, Done on_launch_done) {
  Context pool = *settings;
  pool.threads = threads;
  Run run(program, bases);
  // A small model needs no threads, so a team is held only once a launch has asked for them.
  Context watched = pool;
  if (threads > 1) watched.parallel_for = fork_and_note, fork_pool = pool.parallel_for;
  for (has_forked = false; !run.is_over() && !has_forked; on_launch_done()) {
    run.launch_next(watched);
  }
  if (!run.is_over()) {
    Team::hold(pool, [&](const Context& team) {
      for (; !run.is_over(); on_launch_done()) run.launch_next(team);
    });
  }
  last_complaint = run.complaint;
  return run.complaint ? run.launched : 0;
}

}  // namespace

// Returns 0, or the number (from 1) of the launch that refused its data.
FUSED_EXPORT int64_t fused_execute(const int64_t* program, const int64_t* bases, int64_t threads,
                                   const Context* settings) {
  return execute(program, bases, threads, settings, [] {});
}

// The same, and writes how long each launch took.
FUSED_EXPORT int64_t fused_execute_timed(const int64_t* program, const int64_t* bases,
                                         int64_t threads, const Context* settings,
                                         double* seconds) {
  using Clock = std::chrono::steady_clock;
  auto last = Clock::now();
  return execute(program, bases, threads, settings, [&] {
    const auto now = Clock::now();
    *seconds++ = std::chrono::duration<double>(now - last).count();
    last = now;
  });
}

FUSED_EXPORT const char* fused_complaint() { return last_complaint; }

}  // namespace fused
