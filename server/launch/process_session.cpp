#include "server/launch/process_session.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

namespace muond {
namespace {

struct Member {
  pid_t pid = 0;
  char state = 0;
  pid_t parent = 0;
  // False for a process that is between two programs or is exiting: it has no environment then.
  bool marked = false;
};

std::string read_proc(pid_t pid, std::string_view name) {
  std::ostringstream text;
  text << std::ifstream(fmt::format("/proc/{}/{}", pid, name)).rdbuf();
  return std::move(text).str();
}

std::optional<Member> as_member(pid_t pid, pid_t session, const std::string& mark) {
  if (pid <= 0 || ::getsid(pid) != session) return std::nullopt;
  const std::string stat = read_proc(pid, "stat");
  Member member{pid};
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  if (!(fields >> member.state >> member.parent)) return std::nullopt;
  const std::string environment = read_proc(pid, "environ");
  member.marked =
      environment.find(fmt::format("{}={}{}", kMarkVariable, mark, '\0')) != std::string::npos;
  const bool is_ours = environment.empty() ? ::kill(pid, 0) == 0 : member.marked;
  return is_ours ? std::optional(member) : std::nullopt;
}

std::vector<pid_t> all_processes() {
  std::vector<pid_t> all;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const auto pid = static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    if (pid > 0) all.push_back(pid);
  }
  return all;
}

std::vector<Member> members_of(pid_t session, const std::string& mark) {
  std::vector<Member> members;
  for (const pid_t pid : all_processes()) {
    if (const auto member = as_member(pid, session, mark)) members.push_back(*member);
  }
  return members;
}

}  // namespace

ProcessSession::Leader ProcessSession::leader() const {
  const std::optional<Member> member = as_member(leader_, leader_, mark_);
  if (!member || member->state == 'Z') return Leader::kGone;
  return member->state == 'T' ? Leader::kStopped : Leader::kRunning;
}

bool ProcessSession::is_empty() const {
  return std::ranges::all_of(members_of(leader_, mark_), [](const Member& member) {
    return member.state == 'Z' && member.parent != ::getpid();
  });
}

void ProcessSession::signal_leader(int signal) const {
  const std::optional<Member> member = as_member(leader_, leader_, mark_);
  if (member && member->marked) ::kill(leader_, signal);
}

void ProcessSession::kill_all() const {
  for (const Member& member : members_of(leader_, mark_)) {
    if (member.marked) ::kill(member.pid, SIGKILL);
  }
}

std::vector<pid_t> marked_processes(const std::string& prefix) {
  const std::string entry = fmt::format("{}{}={}", '\0', kMarkVariable, prefix);
  std::vector<pid_t> found = all_processes();
  std::erase_if(found, [&](pid_t pid) {
    return ('\0' + read_proc(pid, "environ")).find(entry) == std::string::npos;
  });
  return found;
}

std::string activity_of(pid_t pid) {
  const std::string status = read_proc(pid, "status");
  const std::size_t peak = std::min(status.find("VmHWM"), status.size());
  return read_proc(pid, "io") + status.substr(peak, status.find('\n', peak) - peak);
}

}  // namespace muond
