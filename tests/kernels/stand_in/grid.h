// Runs vtrace.cu on the CPU. Each CUDA thread is a coroutine that yields at shuffles and barriers.
// A warp runs as far as it can before the next starts, in an order that flips from block to block,
// so a missing barrier gives wrong results, and a divergent one stops the program.
#pragma once

#include <math.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <string>
#include <utility>

namespace grid {

constexpr int kWarp = 32;
enum class Wait { kShuffle, kBarrier, kExit };

struct Thread {
  ucontext_t context;
  Wait wait;
  unsigned shuffles;
  float offered[2];  // Two, as a lane may reach its next shuffle before its partner has read.
  alignas(16) char stack[16 << 10];
};

struct Position {
  unsigned x;
};

static Position threadIdx, blockIdx;
static Thread threads[THREADS];
static ucontext_t scheduler;
static std::function<void()> body;
static const char* failed_assertion;

static void require(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", message);
  std::_Exit(1);
}

static void yield(Wait wait) {
  threads[threadIdx.x].wait = wait;
  swapcontext(&threads[threadIdx.x].context, &scheduler);
}

static int in_order(int i, int count) { return blockIdx.x % 2 ? count - 1 - i : i; }

static Wait run_warp(int warp) {
  Thread* lanes = threads + warp * kWarp;
  do {
    for (int i = 0; i < kWarp; ++i) {
      threadIdx.x = warp * kWarp + in_order(i, kWarp);
      swapcontext(&scheduler, &threads[threadIdx.x].context);
    }
    for (int i = 1; i < kWarp; ++i) require(lanes[i].wait == lanes[0].wait, "a warp diverged");
  } while (lanes[0].wait == Wait::kShuffle);
  return lanes[0].wait;
}

static void run_block() {
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
    thread.context.uc_link = &scheduler;
    thread.shuffles = 0;
    makecontext(&thread.context, [] { body(), threads[threadIdx.x].wait = Wait::kExit; }, 0);
    thread.context.uc_stack = {};  // or AddressSanitizer wipes the stack's red zones at each switch
  }
  constexpr int kWarps = THREADS / kWarp;
  for (int waiting = kWarps; waiting;) {
    waiting = 0;
    for (int i = 0; i < kWarps; ++i) waiting += run_warp(in_order(i, kWarps)) == Wait::kBarrier;
    require(waiting == 0 || waiting == kWarps, "some warps missed a barrier");
  }
}

template <typename... Parameters, size_t... i>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<i...>) {
  kernel(*static_cast<Parameters*>(arguments[i])...);
}

// A kernel that takes pointers to its arguments, as the driver does.
struct Entry {
  template <typename... Parameters>
  Entry(void (*kernel)(Parameters...))
      : signature{(std::is_pointer_v<Parameters>    ? 'p'
                   : std::is_integral_v<Parameters> ? 'i'
                                                    : 'f')...},
        run([=](void** given) { call(kernel, given, std::index_sequence_for<Parameters...>{}); }) {
    static_assert(((sizeof(Parameters) == 8) && ...), "cuda-core passes 8 bytes for each");
  }

  void launch(unsigned blocks, void** arguments) const {
    require(blocks > 0, "CUDA refuses an empty grid");
    body = [=] { run(arguments); };
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block();
  }

  std::string signature;
  std::function<void(void**)> run;
};

}  // namespace grid

using grid::blockIdx;
using grid::threadIdx;

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
// The thread carries on, so that any read that the assertion alone guarded is caught.
#define assert(condition) ((condition) ? nullptr : grid::failed_assertion = #condition)

static void __syncthreads() { grid::yield(grid::Wait::kBarrier); }

static float __shfl_xor_sync(unsigned mask, float x, int lane_mask) {
  grid::require(mask == ~0u && lane_mask < grid::kWarp, "only whole warps may shuffle");
  unsigned self = threadIdx.x, turn = grid::threads[self].shuffles++ % 2;
  grid::threads[self].offered[turn] = x;
  grid::yield(grid::Wait::kShuffle);
  return grid::threads[self ^ lane_mask].offered[turn];
}

static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static float from_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned short to_float16(float x) {
  return __builtin_bit_cast(unsigned short, _Float16(x));
}

#include "vtrace.cu"

static const grid::Entry* find_entry(const std::string& name) {
  static const grid::Entry forward(vtrace_forward), backward(vtrace_backward),
      targets(vtrace_targets);
  if (name == "vtrace_forward") return &forward;
  if (name == "vtrace_backward") return &backward;
  return name == "vtrace_targets" ? &targets : nullptr;
}
