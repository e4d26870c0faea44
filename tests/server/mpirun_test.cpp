#include "server/launch/mpirun.h"

#include <gmock/gmock.h>

namespace muond {
namespace {

using testing::StartsWith;

std::string cause_in(const std::string& output, const std::optional<v1::Failure>& reported = {}) {
  const std::optional<v1::Failure> cause = diagnose(output, reported);
  return cause ? (cause->retry() ? "retry: " : "final: ") + cause->message() : "none";
}

TEST(Diagnose, NamesTheFirstCauseAndNotItsEchoes) {
  const std::string echo = "muon-worker: error: rank 0 on a: MPI failed\n";
  const std::string killed =
      "------\nprterun noticed that process rank 1 with PID 5 on node a exited on\nsignal 11 "
      "(Segmentation fault).\n------\n";
  v1::Failure reported;
  reported.set_message("rank 2 on a: out of memory");
  reported.set_retry(true);

  EXPECT_EQ(cause_in("step 1/2\n"), "none");
  EXPECT_EQ(cause_in(echo), "retry: rank 0 on a: MPI failed");
  EXPECT_EQ(cause_in(echo, reported), "retry: rank 2 on a: out of memory");
  EXPECT_EQ(cause_in(echo + killed, reported),
            "retry: rank 1 with PID 5 on node a exited on signal 11 (Segmentation fault)");
  EXPECT_THAT(cause_in(echo + "muon-worker: fatal: no data \xFF\n" + killed),
              StartsWith("final: no data"));
}

}  // namespace
}  // namespace muond
