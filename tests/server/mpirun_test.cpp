#include "server/launch/mpirun.h"

#include <gmock/gmock.h>

#include <csignal>

#include "common/formats/json.h"
#include "common/process/failure.h"
#include "server/launch/diagnosis.h"

namespace muond {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::EndsWith;
using testing::Not;

std::string line_of(ErrorKind kind, const std::string& message) {
  return "muond failure: " + to_json(failure_of(Error(kind, message))) + "\n";
}

std::string cause_in(const std::string& output, const std::optional<v1::Failure>& reported = {},
                     std::optional<int> signal = {}) {
  const std::optional<v1::Failure> cause = diagnose(output, reported, signal);
  return cause ? (cause->retry() ? "retry: " : "final: ") + cause->message() : "none";
}

TEST(Diagnose, NamesTheFirstCauseAndNotItsEchoes) {
  const std::string echo = line_of(ErrorKind::kTransient, "rank 0 on a: MPI failed");
  const std::string rule(74, '-');
  const std::string notice = rule + "\nle processus 1\nest mort\n" + rule + "\n";
  const v1::Failure reported = failure("rank 2 on a: a link is down", true);

  EXPECT_EQ(cause_in("step 1/2: fatal error, exited on signal 9\n" + notice), "none");
  EXPECT_EQ(cause_in(echo), "retry: rank 0 on a: MPI failed");
  EXPECT_EQ(cause_in(echo.substr(0, 30)), "none");
  EXPECT_EQ(cause_in(echo, reported), "retry: rank 2 on a: a link is down");
  EXPECT_EQ(cause_in(echo + notice, reported, SIGSEGV),
            "retry: a rank was killed by signal 11 (Segmentation fault): le processus 1 est mort");
  EXPECT_EQ(
      cause_in(echo + line_of(ErrorKind::kInvalid, "no\ndata \xFF") + notice, reported, SIGTERM),
      "final: no\ndata \uFFFD");
}

Command command_for(const std::vector<std::string>& hosts, const v1::DaemonConfig& config = {}) {
  v1::Attempt attempt;
  attempt.set_number(7);
  for (const std::string& host : hosts) attempt.add_places()->set_host(host);
  return ranks_command(config, attempt, RunFolder("/run"), "");
}

TEST(RanksCommand, OneLocalRankNeedsNoMpirunUnlessTheConfigSetsOneUp) {
  EXPECT_THAT(command_for({"localhost"}).arguments,
              ElementsAre(EndsWith("muon-worker"), "train", "/run", "7"));
  EXPECT_THAT(command_for({"far"}).arguments.front(), EndsWith("mpirun"));
  v1::DaemonConfig config;
  config.add_mpirun_args("--tag-output");
  EXPECT_THAT(command_for({"localhost"}, config).arguments, Contains("--tag-output"));
}

TEST(RanksCommand, TheLibrariesSettingsGoToEveryHostAndNoCredentialDoes) {
  ::setenv("NCCL_SOCKET_IFNAME", "=ib0", 1);
  for (const char* name : {"NCCL_HOSTID", "HF_HOME", "HF_TOKEN", "PGPASSWORD", "https_proxy",
                           "TOKENIZERS_PARALLELISM"})
    ::setenv(name, "here", 1);
  const Command command = command_for({"localhost", "far"});
  for (const char* name : {"NCCL_SOCKET_IFNAME", "HF_HOME", "TOKENIZERS_PARALLELISM"})
    EXPECT_EQ(std::ranges::count(command.arguments, name), 2);
  EXPECT_EQ(command.environment.at("NCCL_SOCKET_IFNAME"), "=ib0");
  for (const char* name : {"NCCL_HOSTID", "HF_TOKEN", "PGPASSWORD", "https_proxy", "PATH"})
    EXPECT_THAT(command.arguments, Not(Contains(name)));
}

}  // namespace

}  // namespace muond
