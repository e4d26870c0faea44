#include "server/launch/hosts.h"

#include <absl/strings/str_split.h>
#include <unistd.h>

#include <array>
#include <regex>

#include "common/formats/daemon_home.h"
#include "core/base/fail.h"
#include "server/launch/background_command.h"

namespace muond {

std::string own_host_name() {
  std::array<char, 256> this_host{};
  gethostname(this_host.data(), this_host.size() - 1);
  return this_host.data();
}

bool is_this_host(const std::string& name) {
  const std::string this_host = own_host_name();
  return name == "localhost" || name == "127.0.0.1" || name == this_host ||
         name == this_host.substr(0, this_host.find('.')) ||
         name == environment_variable("SLURMD_NODENAME");
}

bool is_in_allocation() { return environment_variable("SLURM_JOB_NODELIST").has_value(); }

std::vector<int> expand_counts(const std::string& text) {
  static const std::regex group(R"((\d{1,6})(?:\(x(\d{1,6})\))?)");
  std::vector<int> counts;
  for (const std::string& part : std::vector<std::string>(absl::StrSplit(text, ','))) {
    std::smatch match;
    if (!std::regex_match(part, match, group)) return {};
    counts.insert(counts.end(), match[2].matched ? std::stoi(match[2]) : 1, std::stoi(match[1]));
  }
  return counts;
}

std::vector<NodeShare> allocation_nodes(const char* variable, Children& children) {
  const BackgroundCommand::Result listed =
      BackgroundCommand(children, {"scontrol", "show", "hostnames"}, 60).wait();
  const std::vector<std::string> names = absl::StrSplit(listed.output, '\n', absl::SkipEmpty());
  const std::string text = environment_variable(variable).value_or("");
  const std::vector<int> counts = expand_counts(text);
  if (!listed.succeeded || names.size() != counts.size()) {
    fail(ErrorKind::kRefused,
         "cannot read the Slurm allocation: {} is \"{}\", and `scontrol show hostnames` says: {}",
         variable, text, listed.output);
  }
  std::vector<NodeShare> nodes;
  nodes.reserve(names.size());
  for (std::size_t i = 0; i < names.size(); ++i) nodes.push_back({names[i], counts[i]});
  return nodes;
}

}  // namespace muond
