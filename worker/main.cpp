// muon-worker: everything that needs the model. Only muond starts it.

#include <ATen/Context.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <iostream>

#include "common/daemon_home.h"
#include "common/json.h"
#include "common/worker_protocol.h"
#include "core/base/fail.h"
#include "worker/checkpoint/export.h"
#include "worker/train/planner.h"
#include "worker/train/training_loop.h"

namespace muond {
namespace {

constexpr std::string_view kUsage = R"(muon-worker is started by muond; use muonctl to train.
  muon-worker train RUN_FOLDER ATTEMPT            one rank, under mpirun
  muon-worker plan JOB_JSON PLAN_OUT [CHECKPOINT]
  muon-worker export CHECKPOINT FOLDER
  muon-worker gpus COUNT_OUT
)";

// An error of LibTorch or of the allocator may pass, so only the project's own can rule out a
// retry.
v1::Failure failure_of(const std::exception& error) {
  const auto* own = dynamic_cast<const Error*>(&error);
  const auto* torch = dynamic_cast<const c10::Error*>(&error);
  v1::Failure failure;
  failure.set_message(torch != nullptr ? torch->what_without_backtrace() : error.what());
  failure.set_retry(own != nullptr ? own->kind() == ErrorKind::kTransient
                                   : dynamic_cast<const fs::filesystem_error*>(&error) == nullptr);
  return failure;
}

void print(const v1::Failure& failure) {
  std::cerr << fmt::format(
      "{}{}\n", failure.retry() ? worker_protocol::kRetryPrefix : worker_protocol::kFatalPrefix,
      failure.message());
}

// Runs before LibTorch's initializers, which take long enough for a request to save to arrive.
[[gnu::section(".preinit_array"),
  gnu::used]] void (*const survive_early_signals)() = handle_user_signals;

int train(const RunFolder& folder, int number) {
  // Ranks outside an MPI call would otherwise outlive a killed mpirun.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const int rank = std::stoi(environment_variable("OMPI_COMM_WORLD_RANK").value_or("0"));
  if (!fs::exists(folder.attempt())) {
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    fail(ErrorKind::kInvalid,
         "rank {} on host {} cannot see {}; every host must share the daemon's state folder", rank,
         host.data(), folder.root().string());
  }
  const auto attempt = read_json_file<v1::Attempt>(folder.attempt());
  if (attempt.number() != number) return EXIT_FAILURE;

  DaemonLink link(folder, attempt, rank);
  try {
    run_attempt(folder, attempt, link);
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    v1::Failure failure = failure_of(error);
    if (failure.retry()) {
      failure.set_message(
          fmt::format("rank {} on {}: {}", rank, attempt.places(rank).host(), failure.message()));
    }
    // Both ways, since the daemon may be down or the disk full.
    print(failure);
    link.update([&](v1::RankReport& report) { *report.mutable_failure() = failure; });
    link.send();
    return EXIT_FAILURE;
  }
}

int run(const std::vector<std::string>& words) {
  const auto is = [&](std::string_view command, std::size_t operands) {
    return words.size() == operands + 1 && words.front() == command;
  };
  if (is("train", 2)) return train(RunFolder(words[1]), std::stoi(words[2]));
  if (is("plan", 2) || is("plan", 3)) {
    const auto fork_from = words.size() > 3 ? std::optional<fs::path>(words[3]) : std::nullopt;
    replace_file(words[2],
                 plan_job(read_json_file<v1::Job>(words[1]), fork_from).SerializeAsString());
  } else if (is("export", 2)) {
    export_model(words[1], words[2]);
  } else if (is("gpus", 1)) {
    replace_file(words[1], std::to_string(at::getNumGPUs()));
  } else if (is("--version", 0)) {
    std::cout << "muon-worker " MUOND_VERSION "\n" << std::flush;
  } else {
    std::cerr << kUsage;
    return worker_protocol::kExitInvalid;
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace muond

int main(int argc, char** argv) {
  int status = EXIT_FAILURE;
  try {
    status = muond::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    muond::print(muond::failure_of(error));
    const auto* own = dynamic_cast<const muond::Error*>(&error);
    if (own != nullptr && own->kind() == muond::ErrorKind::kInvalid)
      status = muond::worker_protocol::kExitInvalid;
  }
  // All that must last is synced, and LibTorch's static destructors take a tenth of a second.
  std::_Exit(status);
}
