#include "server/daemon_config.h"

#include <absl/strings/ascii.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>

#include "common/channel.h"
#include "common/text_file.h"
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

void resolve_hosts(v1::DaemonConfig& config, const std::function<int()>& count_gpus,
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
    if (local && !host.has_gpus()) host.set_gpus(count_gpus());
    if (!host.has_cpus())
      origins.refuse(key + ".cpus", "is missing. Give the CPU slots of {}.", name);
    const std::string& reach = config.tcp().advertise();
    if (!local && !config.has_tcp()) {
      origins.refuse(key, "workers on {} report over TCP; add a `tcp` block", name);
    }
    if (!local && (reach.starts_with("0.0.0.0:") || reach.starts_with("[::]:"))) {
      origins.refuse("tcp.advertise",
                     "is missing. Give the HOST:PORT at which {} reaches this host.", name);
    }
  }
}

void require_readable(const std::string& key, const std::string& path, const Origins& origins) {
  if (::access(path.c_str(), R_OK) == 0) return;
  origins.refuse(key, "cannot read {}: {}", path, std::generic_category().message(errno));
}

void check_address(const std::string& key, const std::string& address, const Origins& origins) {
  const std::size_t colon = address.rfind(':');
  const std::int64_t port = parse_integer(address.substr(colon + 1)).value_or(0);
  if (colon == std::string::npos || colon == 0 || port < 1 || port > UINT16_MAX) {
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
                                    const std::function<int()>& count_gpus) {
  v1::DaemonConfig config;
  Origins origins(file.value_or("the default config"));
  if (file) {
    read_yaml(read_settings_text(*file), fs::absolute(*file).parent_path(), config, origins);
  }
  fill_defaults(config, "", "", origins);
  if (config.has_tcp()) resolve_listener(*config.mutable_tcp(), origins);
  resolve_hosts(config, count_gpus, origins);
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

bool is_this_host(const std::string& name) {
  std::array<char, 256> own{};
  gethostname(own.data(), own.size() - 1);
  const std::string_view full = own.data();
  return name == "localhost" || name == "127.0.0.1" || name == full ||
         name == full.substr(0, full.find('.'));
}

}  // namespace muond
