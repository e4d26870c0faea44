#include "tests/simulated_gpu/thread_block.h"

#include <ucontext.h>

#include <array>
#include <csetjmp>
#include <mutex>

#include "tests/simulated_gpu/faults.h"

namespace simulated_gpu {

Coordinate thread_index;
Coordinate block_index;
Coordinate block_size;

namespace {

constexpr unsigned kMostThreads = 1024;

struct Barrier {
  unsigned arrived = 0;
  unsigned round = 0;
};

struct Fiber {
  [[nodiscard]] bool can_run() const {
    return !is_done && (barrier == nullptr || barrier->round != round) &&
           (condition == nullptr || (*condition)());
  }

  std::jmp_buf place{};
  bool has_stack = false;
  bool is_done = true;
  // Where it waits, and for the end of which round.
  const Barrier* barrier = nullptr;
  unsigned round = 0;
  const std::function<bool()>* condition = nullptr;
};

struct Block {
  const std::function<void()>* kernel = nullptr;
  unsigned threads = 0;
  bool is_in_fiber = false;
  std::jmp_buf scheduler{};
  std::array<Fiber, kMostThreads> fibers;
  Barrier all;
  std::array<Barrier, kMostThreads / kWarpThreads> warps;
  // Shuffles take the two in turn, so that one barrier each is enough.
  std::array<std::array<Gift, kMostThreads>, 2> shuffled{};
};

Block block;

// `swapcontext` makes a system call, so it only starts a fiber, and `_longjmp` does the rest.
// NOLINTBEGIN(cert-err52-cpp, modernize-avoid-setjmp-longjmp)
[[gnu::noinline]] void return_to_scheduler() {
  if (_setjmp(block.fibers[thread_index.x].place) == 0) _longjmp(block.scheduler, 1);
}

[[noreturn]] void serve() {
  for (;;) {
    (*block.kernel)();
    block.fibers[thread_index.x].is_done = true;
    return_to_scheduler();
  }
}

[[gnu::noinline]] void resume(unsigned thread) {
  constexpr std::size_t kStackBytes = 64 << 10;
  thread_index.x = thread;
  if (_setjmp(block.scheduler) != 0) return;
  Fiber& fiber = block.fibers[thread_index.x];
  if (std::exchange(fiber.has_stack, true)) _longjmp(fiber.place, 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {new char[kStackBytes], 0, kStackBytes};
  makecontext(&start, serve, 0);
  setcontext(&start);
}
// NOLINTEND(cert-err52-cpp, modernize-avoid-setjmp-longjmp)

void meet(Barrier& barrier, unsigned size) {
  if (!block.is_in_fiber) fatal_fault("a kernel has a barrier that not all threads reach");
  Fiber& fiber = block.fibers[thread_index.x];
  fiber.barrier = &barrier;
  fiber.round = barrier.round;
  if (++barrier.arrived == size) barrier = {0, barrier.round + 1};
  return_to_scheduler();
  fiber.barrier = nullptr;
}

void run_block() {
  const unsigned last = block.threads - 1;
  block.is_in_fiber = true;
  block.fibers[last].is_done = false;
  resume(last);
  // If one thread needs no barrier then none does, and plain calls are several times as fast.
  if (block.fibers[last].is_done) {
    block.is_in_fiber = false;
    for (thread_index.x = last; thread_index.x-- > 0;) (*block.kernel)();
    return;
  }
  for (unsigned thread = 0; thread < last; ++thread) block.fibers[thread].is_done = false;
  for (unsigned left = block.threads; left > 0;) {
    bool has_moved = false;
    for (unsigned thread = block.threads; thread-- > 0;) {
      if (!block.fibers[thread].can_run()) continue;
      resume(thread);
      has_moved = true;
      if (block.fibers[thread].is_done) --left;
    }
    if (!has_moved) fatal_fault("a kernel has a barrier that not all threads reach");
  }
}

}  // namespace

void run_grid(std::int64_t blocks, unsigned threads, const std::function<void()>& kernel) {
  if (blocks <= 0 || blocks >= std::int64_t{1} << 31 || threads == 0 || threads > kMostThreads)
    fault("a kernel was launched with ", blocks, " blocks of ", threads, " threads");
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  block.kernel = &kernel;
  block.threads = block_size.x = threads;
  for (block_index.x = blocks; block_index.x-- > 0;) run_block();
}

void meet_block() { meet(block.all, block.threads); }

void meet_warp() { meet(block.warps[thread_index.x / kWarpThreads], kWarpThreads); }

void wait_until(const std::function<bool()>& condition) {
  if (condition()) return;
  if (!block.is_in_fiber) fatal_fault("a kernel has a barrier that not all threads reach");
  Fiber& fiber = block.fibers[thread_index.x];
  fiber.condition = &condition;
  return_to_scheduler();
  fiber.condition = nullptr;
}

const Gift* share_in_warp(const Gift& gift) {
  const unsigned thread = thread_index.x;
  auto& gifts = block.shuffled[block.warps[thread / kWarpThreads].round % 2];
  gifts[thread] = gift;
  meet_warp();
  return &gifts[thread - thread % kWarpThreads];
}

}  // namespace simulated_gpu
