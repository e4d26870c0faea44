#include "server/launch/host_prober.h"

#include <absl/strings/str_split.h>
#include <spdlog/spdlog.h>

#include "common/error.h"
#include "server/daemon_config.h"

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

HostProber::~HostProber() {
  for (Probe& probe : probes_) stop(probe);
}

void HostProber::doubt(const std::string& name) {
  for (std::size_t index = 0; index < hosts_.size(); ++index) {
    if (hosts_[index].name != name || !hosts_[index].remote) continue;
    hosts_[index].health = HostHealth::kUnknown;
    stop(probes_[index]);
  }
}

void HostProber::poll(double seconds) {
  for (std::size_t index = 0; index < hosts_.size(); ++index) {
    HostSlots& host = hosts_[index];
    Probe& probe = probes_[index];
    if (!host.remote) continue;
    probe.seconds_left -= seconds;
    if (probe.pid == 0 && probe.seconds_left > 0) continue;
    if (probe.pid == 0) start(host, probe);

    const std::optional<int> status = probe.pid == 0 ? -1 : children_.take_status(probe.pid);
    if (!status && probe.seconds_left > 0) continue;
    if (!status) stop(probe);
    const HostHealth health = status == 0 ? HostHealth::kUp : HostHealth::kDown;
    if (std::exchange(host.health, health) != health) {
      spdlog::info("host {} {}", host.name, status == 0 ? "answers" : "does not answer");
    }
    probe = {0, status == 0 ? kSecondsBetweenProbes : kSecondsBetweenProbesOfALostHost};
  }
}

void HostProber::start(const HostSlots& host, Probe& probe) {
  Command command{agent_};
  command.arguments.insert(command.arguments.end(), {host.name, "true"});
  try {
    probe = {children_.start(command), kDeadlineSeconds};
  } catch (const Error& error) {
    if (host.health != HostHealth::kDown) spdlog::error("launch_agent: {}", error.what());
  }
}

void HostProber::stop(Probe& probe) {
  if (probe.pid != 0) children_.abandon(probe.pid);
  probe = {};
}

}  // namespace muond
