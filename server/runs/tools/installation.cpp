#include "server/runs/tools/installation.h"

#include <unistd.h>

#include <cstring>

#include "common/process/arithmetic_variables.h"
#include "core/base/wording.h"
#include "server/schema/key_reference.h"

namespace muond {
namespace {

using Finding = v1::Finding;

class Inspection {
 public:
  Inspection(const DaemonHome& home, const Admission& admission)
      : home_(home), admission_(admission) {}

  [[nodiscard]] const v1::Installation& result() const { return result_; }

  void add(const std::string& topic, Finding::Verdict verdict, const std::string& text) {
    Finding& finding = *result_.add_findings();
    finding.set_topic(topic);
    finding.set_verdict(verdict);
    finding.set_text(text);
  }

  std::optional<v1::HostReport> check_worker(const ModelHelper& helper) {
    try {
      v1::HostReport report = helper.probe();
      add("worker", Finding::ok, report.build());
      return report;
    } catch (const Error& error) {
      add("worker", Finding::failed,
          fmt::format("{}{}", error.what(),
                      error.kind() == ErrorKind::kRefused ? "" : "; install muond again"));
      return std::nullopt;
    }
  }

  void check_gpus(const v1::HostReport& report) {
    std::vector<std::string> names;
    for (const v1::HostReport::Gpu& gpu : report.gpus()) {
      names.push_back(
          fmt::format("{} ({:.0f} GB)", gpu.name(), static_cast<double>(gpu.memory_bytes()) / 1e9));
    }
    if (!report.gpu_problem().empty()) {
      add("GPUs", report.has_cuda() ? Finding::failed : Finding::skipped, report.gpu_problem());
    } else if (names.empty()) {
      add("GPUs", Finding::skipped,
          admission_.gpus() > 0 ? "none on the daemon's own host" : "none; jobs train on the CPU");
    } else if (admission_.gpus() == 0) {
      add("GPUs", Finding::skipped,
          first_few(names, 8) +
              ", but the daemon uses none; see `gpus` in its config, then run `muonctl shutdown`");
    } else {
      add("GPUs", Finding::ok, first_few(names, 8));
    }
  }

  void check_kernels(const ModelHelper& helper, const std::string& device) {
    const std::string topic = device + " kernels";
    const auto names = [](const auto& list) {
      return first_few(std::vector<std::string>(list.begin(), list.end()), 4);
    };
    try {
      const v1::KernelReport report = helper.check_kernels(device);
      if (report.failed().empty()) {
        add(topic, Finding::ok, fmt::format("{} results agree with plain ATen", report.results()));
      } else {
        add(topic, Finding::failed,
            fmt::format("plain ATen gives other results for {}; {}", names(report.failed()),
                        device == "cuda" ? "train with `training.kernels: plain`"
                                         : "do not train on this device with this build"));
      }
    } catch (const Error& error) {
      add(topic, Finding::failed, error.what());
    }
  }

  void check_variables() {
    std::vector<std::string> names;
    for (char* const* entry = environ; *entry != nullptr; ++entry) {
      if (changes_arithmetic(*entry)) names.emplace_back(*entry, std::strcspn(*entry, "="));
    }
    if (names.empty()) return;
    add("variables", Finding::skipped,
        fmt::format("ranks do not get {}, which would change a job's bits", first_few(names, 8)));
  }

  bool check_mpi() {
    try {
      add("MPI", Finding::ok, admission_.check_mpi());
      return true;
    } catch (const Error& error) {
      add("MPI", Finding::skipped, error.what());
      return !admission_.capacity().starts_from_here;
    }
  }

  bool check_home() {
    constexpr double kLeastFreeBytes = 100e6;
    try {
      const fs::path sample = home_.root() / "doctor.txt";
      if (!fs::exists(sample)) replace_file(sample, key_reference());
      replace_file(ScratchFolder(home_) / "trial", "written");
      result_.set_sample_text(sample);
      const auto free = static_cast<double>(fs::space(home_.root()).available);
      const bool has_room = free >= kLeastFreeBytes;
      add("state folder", has_room ? Finding::ok : Finding::failed,
          fmt::format(
              "{}, with {:.2f} GB free{}", home_.root().string(), free / 1e9,
              has_room ? "" : "; make room, or set MUOND_HOME to a folder on a larger disk"));
      return has_room;
    } catch (const std::exception& error) {
      add("state folder", Finding::failed,
          fmt::format("{}; mend that, or set MUOND_HOME to another folder", error.what()));
      return false;
    }
  }

  void check_hosts(const v1::DaemonStatus& status) {
    for (const v1::HostStatus& host : status.hosts()) {
      if (host.reachable()) continue;
      add("host " + host.name(), Finding::failed,
          fmt::format("does not answer; make `{} {} true` work for the daemon's user",
                      admission_.config().launch_agent(), host.name()));
    }
  }

  void allow_trials(int ranks) {
    (*result_.mutable_trial_ranks())["cpu"] = ranks;
    if (admission_.gpus() > 0)
      (*result_.mutable_trial_ranks())["cuda"] = std::min(ranks, admission_.gpus());
  }

 private:
  const DaemonHome& home_;
  const Admission& admission_;
  v1::Installation result_;
};

}  // namespace

v1::Installation check_installation(const DaemonHome& home, const Admission& admission,
                                    const ModelHelper& helper, const v1::DaemonStatus& status) {
  Inspection inspection(home, admission);
  inspection.add(
      "daemon", Finding::ok,
      fmt::format("muond {} at {}", status.version(), sibling_program("muond").string()));
  const std::optional<v1::HostReport> worker = inspection.check_worker(helper);
  if (worker) inspection.check_gpus(*worker);
  if (worker) inspection.check_kernels(helper, "cpu");
  if (worker && !worker->gpus().empty() && admission.gpus() > 0)
    inspection.check_kernels(helper, "cuda");
  inspection.check_variables();
  const bool has_mpi = inspection.check_mpi();
  const bool has_home = inspection.check_home();
  inspection.check_hosts(status);
  if (worker && has_home) inspection.allow_trials(has_mpi ? 2 : 1);
  return inspection.result();
}

}  // namespace muond
