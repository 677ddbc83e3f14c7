// A GPU on the host. A block's threads are fibers, and each runs until it meets a barrier or a
// shuffle. Blocks, warps and lanes run in an order that keeps changing, and a warp runs as far
// ahead of the others as it can, so code that relies on any order gives itself away.
#undef _FORTIFY_SOURCE  // which forbids a longjmp to another stack

#include "device.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "memory.h"

namespace device {
namespace {

constexpr int kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

enum State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  jmp_buf resume;
  bool started;  // false again after a failure, which abandons its stack
  State state;
  unsigned members;
  int distance;
  float offered, received;
};

Fiber fibers[kMaxThreads];
// Staggered, so that the stacks' tops do not share a cache set.
alignas(64) char stacks[kMaxThreads][kStackBytes + 192];
jmp_buf scheduler;
cudaLaunchConfig_t config;
unsigned block_index;
void (*thread_body)(const void*);
const char* failure;
std::minstd_rand generator;

struct Launch {
  const void* kernel;
  cudaStream_t stream;
  int64_t blocks, threads_x, threads_y;
};
std::vector<Launch> launches;

void pause(State state) {
  Fiber& self = fibers[running.thread];
  self.state = state;
  if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    thread_body(reinterpret_cast<const void*>(running.parameters.begin));
    pause(kDone);
  }
}

// ucontext only starts a fiber: its switches make a system call, and _longjmp's do not.
__attribute__((noinline)) void start(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  fibers[thread].started = true;
  setcontext(&context);
}

__attribute__((noinline)) void run(int thread) {
  running.thread = thread;
  running.stack = {uintptr_t(stacks[thread]), kStackBytes};
  if (!_setjmp(scheduler)) {
    if (!fibers[thread].started) start(thread);
    _longjmp(fibers[thread].resume, 1);
  }
  running.thread = -1;
}

std::vector<unsigned> some_order(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  const int kind = generator() % 3;
  if (kind == 1) std::reverse(order.begin(), order.end());
  if (kind == 2) std::shuffle(order.begin(), order.end(), generator);
  return order;
}

// Completes each shuffle at which all the members have arrived. Returns whether there was one.
bool exchange(Fiber* lanes, int count) {
  bool any = false;
  for (int lane = 0; lane < count; ++lane) {
    if (lanes[lane].state != kAtShuffle) continue;
    const unsigned members = lanes[lane].members;
    unsigned arrived = 0;
    for (int other = 0; other < count; ++other) {
      arrived |= unsigned(lanes[other].state == kAtShuffle && lanes[other].members == members)
                 << other;
    }
    if (arrived != members) continue;
    for (int member = 0; member < count; ++member) {
      if (!(members >> member & 1)) continue;
      lanes[member].received = lanes[member ^ lanes[member].distance].offered;
      lanes[member].state = kReady;
    }
    any = true;
  }
  return any;
}

void run_warp(int first, int count) {
  const auto order = some_order(count);
  do {
    for (unsigned lane : order) {
      if (!failure && fibers[first + lane].state == kReady) run(first + lane);
    }
  } while (!failure && exchange(fibers + first, count));
}

void run_block(int threads) {
  ++running.block;
  for (int waiting = threads; waiting && !failure;) {
    ++running.epoch;
    for (int thread = 0; thread < threads; ++thread) fibers[thread].state = kReady;
    for (int warp : some_order((threads + kWarp - 1) / kWarp)) {
      run_warp(warp * kWarp, std::min(kWarp, threads - warp * kWarp));
    }
    auto count = [&](State state) {
      return std::count_if(fibers, fibers + threads, [&](Fiber& f) { return f.state == state; });
    };
    waiting = count(kAtBarrier);
    if (!failure && count(kAtShuffle)) failure = "a shuffle waits for a lane that never comes";
    if (!failure && waiting && waiting < threads) failure = "some threads skip a barrier";
  }
}

}  // namespace

dim3 builtin(Builtin which) {
  const unsigned thread = running.thread, across = config.blockDim.x;
  if (which == kThreadIdx) return {thread % across, thread / across, 0};
  if (which == kBlockIdx) return {block_index, 0, 0};
  return which == kBlockDim ? config.blockDim : config.gridDim;
}

void barrier() { pause(kAtBarrier); }

float shuffle_xor(unsigned members, float value, int distance) {
  const int lane = running.thread % kWarp;
  if (distance >= kWarp || !(members >> lane & members >> (lane ^ distance) & 1)) {
    fail("a shuffle involves a lane outside its mask");
  }
  Fiber& self = fibers[running.thread];
  self.members = members;
  self.distance = distance;
  self.offered = value;
  pause(kAtShuffle);
  return self.received;
}

void fail(const char* message) {
  failure = message;
  _longjmp(scheduler, 1);
}

cudaError_t launch(const cudaLaunchConfig_t& wanted, const void* kernel,
                   void (*thread)(const void*), const void* closure, size_t closure_bytes) {
  const dim3 grid = wanted.gridDim, block = wanted.blockDim;
  const uint64_t threads = uint64_t(block.x) * block.y;
  if (grid.x < 1 || grid.x > INT32_MAX || grid.y * grid.z * block.z != 1 || threads < 1 ||
      threads > kMaxThreads) {
    return "invalid configuration argument";
  }
  launches.push_back({kernel, wanted.stream, grid.x, block.x, block.y});
  config = wanted;
  thread_body = thread;
  running.kernel = kernel;
  running.parameters = {uintptr_t(closure), closure_bytes};
  failure = nullptr;
  for (unsigned index : some_order(grid.x)) {
    block_index = index;
    run_block(threads);
  }
  if (failure) {
    for (Fiber& fiber : fibers) fiber.started = false;
  }
  return failure;
}

uint16_t to_float16(float value) { return __builtin_bit_cast(uint16_t, _Float16(value)); }
float from_float16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

uint16_t to_bfloat16(float value) {
  const uint32_t bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace device

// Removes the oldest launch from the record, if there is one.
DEVICE_EXPORT bool device_take_launch(device::Launch* launch) {
  if (device::launches.empty()) return false;
  *launch = device::launches.front();
  device::launches.erase(device::launches.begin());
  return true;
}
