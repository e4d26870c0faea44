#include "server/daemon_config.h"

#include <absl/strings/ascii.h>
#include <sched.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "common/formats/daemon_home.h"
#include "common/formats/text_file.h"
#include "common/process/channel.h"
#include "common/process/python_command.h"
#include "server/launch/hosts.h"
#include "server/schema/binder.h"
#include "server/schema/scalars.h"

namespace muond {
namespace {

constexpr std::size_t kShortestToken = 16;

int usable_cpus() {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof cpus, &cpus) == 0
             ? CPU_COUNT(&cpus)
             : static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
}

void require_advertised(const v1::Listener& tcp, std::string_view who, const Origins& origins) {
  if (!tcp.advertise().starts_with("0.0.0.0:") && !tcp.advertise().starts_with("[::]:")) return;
  origins.refuse("tcp.advertise", "is missing. Give the HOST:PORT at which {} reaches this host.",
                 who);
}

void take_gpus(v1::Host& host, const v1::HostReport& found) {
  host.set_gpus(found.gpus_size());
  if (found.gpus().empty() || host.has_gpu_memory_gb()) return;
  host.set_gpu_memory_gb(
      static_cast<double>(
          std::ranges::min(found.gpus(), {}, &v1::HostReport::Gpu::memory_bytes).memory_bytes()) /
      1e9);
}

// Every node is taken to have the GPUs that this one has.
void take_allocation(v1::DaemonConfig& config, const v1::HostReport& found, Children& children,
                     const Origins& origins) {
  for (const NodeShare& node : allocation_nodes("SLURM_JOB_CPUS_PER_NODE", children)) {
    if (!is_this_host(node.name) && !config.has_tcp()) {
      spdlog::warn("node {} stays unused: its workers would need the config's `tcp`", node.name);
      continue;
    }
    v1::Host& host = *config.add_hosts();
    host.set_name(node.name);
    host.set_cpus(node.count);
    take_gpus(host, found);
  }
  if (config.hosts().empty()) {
    origins.refuse("tcp",
                   "is missing, and this host is not in its Slurm allocation. Add it, or start "
                   "muond on a node with srun.");
  }
  config.set_launch_agent("srun --overlap --nodes=1 --ntasks=1 --nodelist");
}

void resolve_slurm(v1::DaemonConfig& config, const Origins& origins) {
  if (!config.hosts().empty()) {
    origins.refuse("hosts", "cannot stand beside `launcher: slurm`, where Slurm chooses them");
  }
  require_advertised(config.tcp(), "a node", origins);
  for (int index = 0; const std::string& word : config.slurm().sbatch_args()) {
    const std::string key = fmt::format("slurm.sbatch_args[{}]", index++);
    // sbatch would take a stray word for the script.
    if (!word.starts_with("--") || word.find(' ') < word.find('=') ||
        word.find(" --") != std::string::npos) {
      origins.refuse(key, "takes one --NAME or --NAME=VALUE, not \"{}\"", word);
    }
  }
}

void resolve_hosts(v1::DaemonConfig& config, const std::function<v1::HostReport()>& find_gpus,
                   const Origins& origins) {
  if (config.hosts().empty()) config.add_hosts()->set_name("localhost");
  std::set<std::string> names;
  for (int index = 0; v1::Host& host : *config.mutable_hosts()) {
    const std::string key = fmt::format("hosts[{}]", index++);
    const std::string& name = host.name();
    if (name.empty() || name.starts_with('-') || !std::ranges::all_of(name, [](char c) {
          return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
        })) {
      origins.refuse(key + ".name", "\"{}\" is no host name or IPv4 address", name);
    }
    const bool local = is_this_host(name);
    if (!names.insert(local ? "localhost" : name).second) {
      origins.refuse(key + ".name", "{} is listed twice", name);
    }
    if (local && !host.has_cpus()) host.set_cpus(usable_cpus());
    if (local && !host.has_gpus()) take_gpus(host, find_gpus());
    if (!host.has_cpus())
      origins.refuse(key + ".cpus", "is missing. Give the CPU slots of {}.", name);
    if (!local && !config.has_tcp()) {
      origins.refuse(key, "workers on {} report over TCP; add a `tcp` block", name);
    }
    if (!local) require_advertised(config.tcp(), name, origins);
  }
}

void require_readable(const std::string& key, const std::string& path, const Origins& origins) {
  if (::access(path.c_str(), R_OK) == 0) return;
  origins.refuse(key, "cannot read {}: {}", path, std::generic_category().message(errno));
}

void check_address(const std::string& key, const std::string& address, const Origins& origins) {
  const std::size_t colon = address.rfind(':');
  const std::int64_t port = parse_integer(address.substr(colon + 1)).value_or(0);
  if (colon == std::string::npos || colon == 0 || port < 1 || port > UINT16_MAX ||
      address.find('/') != std::string::npos) {
    origins.refuse(key, "takes HOST:PORT, such as 127.0.0.1:7070, not \"{}\"", address);
  }
}

void resolve_listener(v1::Listener& tcp, const Origins& origins) {
  check_address("tcp.address", tcp.address(), origins);
  if (!tcp.has_advertise()) tcp.set_advertise(tcp.address());

  require_readable("tcp.token_file", tcp.token_file(), origins);
  if ((fs::status(tcp.token_file()).permissions() &
       (fs::perms::group_all | fs::perms::others_all)) != fs::perms::none) {
    origins.refuse("tcp.token_file", "other users can reach {0}; run `chmod 600 {0}`",
                   tcp.token_file());
  }
  const std::string token = read_token(tcp.token_file());
  if (token.size() < kShortestToken || !std::ranges::all_of(token, absl::ascii_isgraph)) {
    origins.refuse("tcp.token_file",
                   "{} must hold one word of at least {} ASCII characters, such as `openssl rand "
                   "-hex 32` prints",
                   tcp.token_file(), kShortestToken);
  }

  if (tcp.has_tls_cert() != tcp.has_tls_key())
    origins.refuse("tcp", "give both tls_cert and tls_key");
  if (!tcp.has_tls_cert()) {
    if (is_loopback(tcp.address())) return;
    origins.refuse("tcp.address",
                   "{} is not on loopback, so it needs TLS; give tls_cert and tls_key",
                   tcp.address());
  }
  if (!tcp.has_tls_ca()) tcp.set_tls_ca(tcp.tls_cert());
  require_readable("tcp.tls_cert", tcp.tls_cert(), origins);
  require_readable("tcp.tls_key", tcp.tls_key(), origins);
  require_readable("tcp.tls_ca", tcp.tls_ca(), origins);
}

}  // namespace

v1::DaemonConfig load_daemon_config(const std::optional<fs::path>& file,
                                    const std::function<v1::HostReport()>& find_gpus,
                                    Children& children) {
  v1::DaemonConfig config;
  Origins origins(file.value_or("the default config"));
  if (file) {
    read_yaml(read_settings_text(*file), fs::absolute(*file).parent_path(), config, origins);
  }
  if (config.has_slurm() && config.launcher() != "slurm") {
    origins.refuse("slurm", "is given, but `launcher: slurm` is not");
  }
  // The Slurm block always gets its defaults, since an earlier daemon's Slurm jobs are followed
  // under any launcher.
  config.mutable_slurm();
  fill_defaults(config, "", "", origins);
  if (!config.has_python())
    config.set_python(environment_variable("MUOND_PYTHON").value_or(python_on_path()));
  if (config.has_tcp()) resolve_listener(*config.mutable_tcp(), origins);
  if (config.launcher() == "slurm") {
    resolve_slurm(config, origins);
  } else {
    if (config.hosts().empty() && is_in_allocation()) {
      take_allocation(config, find_gpus(), children, origins);
    }
    resolve_hosts(config, find_gpus, origins);
  }
  if (config.has_http_address()) {
    check_address("http_address", config.http_address(), origins);
    if (!is_loopback(config.http_address()) && !config.tcp().has_tls_cert()) {
      origins.refuse("http_address",
                     "{} is not on loopback, so it needs TLS; give tcp.tls_cert and tcp.tls_key",
                     config.http_address());
    }
  }
  return config;
}

}  // namespace muond
