// Runs a sequence of kernel launches without returning to Python. It knows no op.
//
// A program is 64-bit words, written by base/native.py, and is never changed, so threads can
// share it. For each launch it holds a Launch, the words of its Args, and then its Relocations.
#include <chrono>
#include <cstring>

#include "abi.h"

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

template <typename Done>
int64_t execute(const int64_t* program, const int64_t* bases, int64_t threads,
                const Context* settings, Done on_launch_done) {
  Context context = *settings;
  context.threads = threads;
  for (int64_t number = 1;; ++number) {
    Launch launch;
    std::memcpy(&launch, program, sizeof launch);
    if (!launch.run) return 0;
    program += sizeof launch / sizeof *program;
    int64_t args[kMaxWords];
    std::memcpy(args, program, launch.words * sizeof *program);
    program += launch.words;
    for (int64_t i = 0; i < launch.relocations; ++i, program += 2) {
      const Relocation relocation{program[0], program[1]};
      args[relocation.word] += bases[relocation.base];
    }
    if (const char* complaint = launch.run(args, &context)) {
      last_complaint = complaint;
      return number;
    }
    on_launch_done();
  }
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
