#include <ATen/ops/zeros.h>
#include <gmock/gmock.h>

#include <future>
#include <random>

#include "core/comm/transfer_groups.h"
#include "core/comm/watchdog.h"
#include "tests/support/temporary_folder.h"
#include "worker/report/failures.h"

namespace muond {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

// NCCL runs a rank's groups in order, and one ends only when its peers are in their matching ones.
// So the exchange can finish if, and only if, both ends of each transfer are in groups of one
// number.
TEST(TransferGroups, BothEndsOfEveryTransferMeetInOneSmallGroup) {
  constexpr int kRanks = 8;
  std::mt19937 numbers(0);  // NOLINT(bugprone-random-generator-seed)
  std::vector<std::vector<Transfer>> sends(kRanks);
  std::vector<std::vector<Transfer>> receives(kRanks);
  int nonempty = 0;
  for (int index = 0; index < 3000; ++index) {
    const auto from = static_cast<int>(numbers() % kRanks);
    const auto to = static_cast<int>(numbers() % (from + 1));
    const at::Tensor data = at::zeros({index % 5});
    nonempty += static_cast<int>(data.numel() > 0);
    sends[from].push_back({to, data});
    receives[to].push_back({from, data});
  }

  using Place = std::tuple<std::size_t, int, int>;  // Group, sender and receiver.
  std::map<Place, const void*> sent;
  std::map<Place, const void*> received;
  for (int rank = 0; rank < kRanks; ++rank) {
    for (std::size_t number = 0;
         const TransferGroup& group : in_groups(sends[rank], receives[rank])) {
      for (const auto& [peer, data] : group.sends) sent[{number, rank, peer}] = data.data_ptr();
      for (const auto& [peer, data] : group.receives)
        received[{number, peer, rank}] = data.data_ptr();
      ++number;
    }
  }
  EXPECT_EQ(sent, received);
  EXPECT_EQ(std::ssize(sent), nonempty) << "a pair has one transfer per group, and none is lost";
}

// A stream whose transfer never ends, and a copy to the host that waits behind it.
struct StuckStream {
  std::atomic<bool> is_busy = false;
  std::atomic<bool> has_failed = false;
  std::promise<void> aborted;

  Watchdog::Queue queue() {
    return {[this] {
              if (has_failed) throw std::runtime_error("the peer is gone");
              return !is_busy;
            },
            [this] { aborted.set_value(); }};
  }
  bool copy_returns() { return aborted.get_future().wait_for(60s) == std::future_status::ready; }
};

TEST(Watchdog, FreesACallerThatIsBlockedBehindADeadPeerAndFailsItsNextCall) {
  for (const bool peer_is_silent : {true, false}) {
    StuckStream stream;
    Watchdog watchdog(stream.queue(), peer_is_silent ? 0.1s : 1000.0s);
    EXPECT_TRUE(watchdog.guarded([&] { return stream.is_busy = true; }));
    stream.has_failed = !peer_is_silent;
    EXPECT_TRUE(stream.copy_returns());
    EXPECT_THAT(error_of([&] { watchdog.guarded([] { return true; }); }),
                HasSubstr(peer_is_silent ? "waited 0.1 s" : "the peer is gone"));
  }
}

TEST(Watchdog, LeavesAnIdleStreamAlone) {
  StuckStream stream;
  Watchdog watchdog(stream.queue(), 0.001s);
  std::this_thread::sleep_for(100ms);
  EXPECT_TRUE(watchdog.guarded([] { return true; }));
}

TEST(Failures, RunningOutOfGpuMemoryIsFinalAndNamesTheKeysThatAreLeft) {
  v1::Job job;
  job.mutable_model()->set_hidden_size(8);
  job.mutable_training()->set_micro_batch_size(4);
  job.mutable_training()->set_activation_checkpointing(true);
  const c10::SourceLocation here{"f", "file", 1};
  for (const v1::Failure& own :
       {describe_exception(c10::OutOfMemoryError(here, "Tried to allocate 9 GiB"), &job),
        describe_exception(c10::AcceleratorError(here, 2, "Tried to allocate 9 GiB"), &job),
        describe_exception(
            Error(ErrorKind::kTransient, "NCCL failed: 'out of memory': Tried to allocate 9 GiB"),
            &job)}) {
    EXPECT_FALSE(own.retry());
    EXPECT_EQ(own.cause(), v1::Failure::OUT_OF_MEMORY);
    EXPECT_THAT(own.message(),
                AllOf(HasSubstr("micro_batch_size` below 4"), HasSubstr("weights: sharded"),
                      HasSubstr("9 GiB"), Not(HasSubstr("activation_checkpointing"))));
  }
  EXPECT_TRUE(
      describe_exception(c10::AcceleratorError(here, 719, "out of memory, it says"), &job).retry());
}

}  // namespace

}  // namespace muond
