#include <fmt/format.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "client/requests.h"
#include "client/text.h"
#include "common/formats/json.h"
#include "core/base/error.h"
#include "core/base/stopwatch.h"
#include "core/base/wording.h"

namespace muond::commands {
namespace {

using Finding = v1::Finding;

// How long a trial may wait behind other runs, and how long it may take in all.
constexpr double kQueueSeconds = 10;
constexpr double kTrialSeconds = 180;

constexpr const char* kTrialJob = R"(name: doctor
model: {type: llama, hidden_size: 64, intermediate_size: 96, num_hidden_layers: 2, num_attention_heads: 2}
data: {sequence_length: 32}
training: {steps: 10, batch_size: 6, micro_batch_size: 2, optimizer: muon, muon: {lr: 0.02}}
resources: {max_restarts: 0}
)";

// The daemon would go on trying for as long as the machine keeps it from starting.
bool is_stuck(const v1::Run& run) { return run.state() == v1::Run::queued && run.setbacks() >= 2; }

class Doctor {
 public:
  explicit Doctor(bool is_quiet) : is_quiet_(is_quiet) {}

  const v1::Installation& examine() {
    add("muonctl", Finding::ok, MUOND_VERSION);
    v1::Installation found;
    try {
      found = daemon_.emplace().call(&Stub::CheckInstallation, v1::CheckInstallationRequest());
    } catch (const Error& error) {
      add("daemon", Finding::failed,
          fmt::format(
              "{}; check MUOND_HOME or MUOND_ADDRESS, and after an upgrade run `muonctl shutdown`",
              error.what()));
    }
    for (const Finding& finding : found.findings())
      add(finding.topic(), finding.verdict(), finding.text());
    for (const char* device : {"cpu", "cuda"}) {
      if (found.trial_ranks().count(device) == 0) continue;
      const std::string alone = try_job(found.sample_text(), device, 1, "");
      if (found.trial_ranks().at(device) == 1) {
        add(fmt::format("{}, 2 ranks", device), Finding::skipped,
            found.trial_ranks().at("cpu") == 1 ? "needs Open MPI" : "needs a second GPU");
      } else if (!alone.empty()) {
        try_job(found.sample_text(), device, found.trial_ranks().at(device), alone);
      }
    }
    return all_;
  }

 private:
  void add(const std::string& topic, Finding::Verdict verdict, const std::string& text) {
    Finding& finding = *all_.add_findings();
    finding.set_topic(topic);
    finding.set_verdict(verdict);
    finding.set_text(as_utf8(text));
    if (is_quiet_) return;
    std::cout << printable(
                     fmt::format("{:8} {:14} {}", Finding::Verdict_Name(verdict), topic, text))
              << "\n"
              << std::flush;
  }

  // Returns the run once it has ended, or has been cancelled for taking too long.
  v1::Run train(const std::string& text, const std::string& device, int ranks) {
    v1::SubmitRunRequest request;
    request.set_request_id(request_id_of({}));
    request.mutable_job()->set_yaml(kTrialJob);
    // A JSON string is a YAML string too.
    for (const std::string& assignment :
         {"data.train=" + nlohmann::json(text).dump(), "resources.device=" + device,
          fmt::format("resources.ranks={}", ranks),
          fmt::format("training.precision={}", device == "cuda" ? "bf16" : "fp32")}) {
      request.mutable_job()->mutable_overrides()->add_set(assignment);
    }
    v1::Run run = daemon_->call(&Stub::SubmitRun, request);
    for (const Stopwatch waited; !run.has_ended_at();
         run = daemon_->call(&Stub::GetRun, about(run.id()))) {
      if (is_stuck(run) ||
          waited.seconds() > (run.state() == v1::Run::queued ? kQueueSeconds : kTrialSeconds)) {
        daemon_->call(&Stub::CancelRun, about(run.id()));
        break;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    return run;
  }

  // Returns the run's fingerprint, or nothing if it did not succeed. A run that went wrong is kept.
  std::string try_job(const std::string& text, const std::string& device, int ranks,
                      const std::string& expected) {
    const std::string topic = fmt::format("{}, {}", device, counted(ranks, "rank"));
    try {
      const v1::Run run = train(text, device, ranks);
      if (is_stuck(run)) {
        add(topic, Finding::failed,
            fmt::format("{}; see `muonctl logs {}`", run.waiting_reason(), run.id()));
        return {};
      }
      if (run.state() == v1::Run::queued) {
        add(topic, Finding::skipped,
            fmt::format("it would have to wait: {}; try again when there is room",
                        run.waiting_reason()));
      } else if (run.state() != v1::Run::succeeded) {
        add(topic, Finding::failed,
            fmt::format("{}; see `muonctl logs {}`",
                        run.error().empty() ? "it did not finish in time" : run.error(), run.id()));
        return {};
      } else if (!expected.empty() && run.fingerprint() != expected) {
        add(topic, Finding::failed,
            fmt::format("its fingerprint is {}, and that of one rank {}; give all ranks one kind "
                        "of processor and one build, which `muonctl inspect {}` shows",
                        run.fingerprint(), expected, run.id()));
        return {};
      } else {
        add(topic, Finding::ok,
            fmt::format("{} {}", expected.empty() ? "fingerprint" : "the same fingerprint,",
                        run.fingerprint()));
      }
      daemon_->call(&Stub::DeleteRun, about(run.id()));
      return run.fingerprint();
    } catch (const Error& error) {
      add(topic, Finding::failed, error.what());
      return {};
    }
  }

  bool is_quiet_;
  std::optional<Connection> daemon_;
  v1::Installation all_;
};

}  // namespace

int doctor(const Arguments& arguments) {
  const v1::Installation all = Doctor(arguments.json).examine();
  if (arguments.json)
    std::cout << nlohmann::ordered_json{{"findings",
                                         nlohmann::ordered_json::parse(to_json(all))["findings"]}}
                     .dump(2)
              << "\n";
  return std::ranges::count(all.findings(), Finding::failed, &Finding::verdict) > 0 ? 1 : 0;
}

}  // namespace muond::commands
