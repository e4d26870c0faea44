#include "server/launch/host_prober.h"

#include <absl/strings/str_split.h>
#include <spdlog/spdlog.h>

#include "server/launch/diagnosis.h"
#include "server/launch/hosts.h"

namespace muond {
namespace {

constexpr double kDeadlineSeconds = 10;
constexpr double kSecondsBetweenProbesOfALostHost = 3;
constexpr double kSecondsBetweenProbes = 60;

}  // namespace

HostProber::HostProber(const v1::DaemonConfig& config, Children& children)
    : agent_(absl::StrSplit(config.launch_agent(), ' ', absl::SkipEmpty())),
      children_(children),
      probes_(config.hosts_size()) {
  for (const v1::Host& host : config.hosts()) {
    const bool remote = !is_this_host(host.name());
    hosts_.push_back({host.name(), host.cpus(), host.gpus(), remote,
                      remote ? HostHealth::kUnknown : HostHealth::kUp});
  }
}

void HostProber::recheck(const std::string& name) {
  for (std::size_t index = 0; index < hosts_.size(); ++index) {
    if (hosts_[index].name != name || !hosts_[index].remote) continue;
    hosts_[index].health = HostHealth::kUnknown;
    probes_[index].command.reset();
    probes_[index].seconds_to_next = 0;
  }
}

void HostProber::poll(double seconds) {
  for (std::size_t index = 0; index < hosts_.size(); ++index) {
    HostSlots& host = hosts_[index];
    Probe& probe = probes_[index];
    if (!host.remote) continue;
    if (!probe.command) {
      probe.seconds_to_next -= seconds;
      if (probe.seconds_to_next > 0) continue;
      std::vector<std::string> command = agent_;
      command.insert(command.end(), {host.name, "true"});
      probe.command.emplace(children_, std::move(command), kDeadlineSeconds);
    }
    const std::optional<BackgroundCommand::Result> result = probe.command->poll(seconds);
    if (!result) continue;
    probe.command.reset();
    probe.seconds_to_next =
        result->succeeded ? kSecondsBetweenProbes : kSecondsBetweenProbesOfALostHost;
    const HostHealth health = result->succeeded ? HostHealth::kUp : HostHealth::kDown;
    if (std::exchange(host.health, health) == health) continue;
    spdlog::info("host {} {}", host.name,
                 result->succeeded ? "answers" : "does not answer: " + last_words(result->output));
  }
}

}  // namespace muond
