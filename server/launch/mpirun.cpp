#include "server/launch/mpirun.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "common/daemon_home.h"
#include "common/text_file.h"
#include "common/worker_protocol.h"
#include "server/launch/hosts.h"
#include "server/launch/launcher.h"
#include "server/launch/process_session.h"

namespace muond {
namespace {

// The rest of the line in which `start` first occurs.
std::optional<std::string> after(std::string_view output, std::string_view start) {
  const std::size_t at = output.find(start);
  if (at == std::string_view::npos) return std::nullopt;
  output.remove_prefix(at + start.size());
  return as_utf8(output.substr(0, output.find('\n')));
}

std::string one_line(std::string_view text) {
  return absl::StrJoin(absl::StrSplit(std::string(text), absl::ByAnyChar(" \t\r\n"),
                                      [](absl::string_view word) {
                                        return word.find_first_not_of('-') !=
                                               absl::string_view::npos;
                                      }),
                       " ");
}

// "... noticed that process rank 1 with PID 5 on node a exited on signal 9 (Killed).", which Open
// MPI may fold anywhere.
std::optional<std::string> killed_rank(std::string_view output) {
  const std::optional<std::string> rest = after(one_line(output), "noticed that process ");
  if (!rest || rest->find("exited on signal") == std::string::npos) return std::nullopt;
  const std::string sentence = rest->substr(0, rest->find(')') + 1);
  const bool by_sigkill = sentence.find(fmt::format("signal {} ", SIGKILL)) != std::string::npos;
  return sentence +
         (by_sigkill ? ", which is also how a host ends a process when memory runs out" : "");
}

}  // namespace

std::string attempt_mark(const std::string& run, int attempt) {
  return fmt::format("{}/{}", run, attempt);
}

Command mpirun_command(const v1::DaemonConfig& config, const v1::Attempt& attempt,
                       const RunFolder& folder, const std::filesystem::path& scratch) {
  const std::string threads = std::to_string(attempt.job().resources().threads_per_rank());
  // Huge pages for the heap speed up the passes. A user's own tunables come last, and so win.
  const std::string tunables =
      "glibc.malloc.hugetlb=1:" + environment_variable("GLIBC_TUNABLES").value_or("");
  const std::map<std::string, std::string> for_ranks{{"GLIBC_TUNABLES", tunables},
                                                     {"OMP_NUM_THREADS", threads},
                                                     {"MKL_NUM_THREADS", threads},
                                                     {"OPENBLAS_NUM_THREADS", threads},
                                                     {"CUBLAS_WORKSPACE_CONFIG", ":4096:8"}};
  Command command{{config.has_mpirun() ? config.mpirun() : sibling_program(MUOND_MPIRUN).string()},
                  for_ranks,
                  folder.log()};
  command.environment[kMarkVariable] = attempt_mark(attempt.run(), attempt.number());
  // Open MPI does not start without one.
  if (!environment_variable("HOME")) command.environment["HOME"] = attempt.daemon_home();
  const auto add = [&](std::initializer_list<std::string> words) {
    command.arguments.insert(command.arguments.end(), words);
  };

  // The daemon does the counting of slots, and the ranks set their own thread counts.
  add({"--allow-run-as-root", "--oversubscribe", "--bind-to", "none"});
  const auto& places = attempt.places();
  if (std::ranges::all_of(places, is_this_host, &v1::RankPlace::host)) {
    // As variables, which `mpirun_args` can override. Both versions know "vader".
    command.environment.merge(without_network_hooks());
    command.environment["OMPI_MCA_pml"] = "ob1";
    command.environment["OMPI_MCA_btl"] = "self,vader";
    if (!scratch.empty()) {
      command.environment["TMPDIR"] = scratch;
      command.environment["OMPI_MCA_btl_vader_backing_directory"] = scratch;
    }
  } else if (is_in_allocation()) {
    // Open MPI then reaches the nodes through srun, whose steps would wait for one another.
    command.environment["SLURM_OVERLAP"] = "1";
  } else {
    add({"--mca", "plm_rsh_agent", config.launch_agent()});
  }
  command.arguments.insert(command.arguments.end(), config.mpirun_args().begin(),
                           config.mpirun_args().end());

  // One section per host, which fixes each rank's number.
  for (auto first = places.begin(); first != places.end();) {
    const auto end = std::find_if(first, places.end(), [&](const v1::RankPlace& place) {
      return place.host() != first->host();
    });
    const std::string count = std::to_string(end - first);
    if (first != places.begin()) add({":"});
    add({"-np", count, "--host", fmt::format("{}:{}", first->host(), count)});
    for (const auto& [name, value] : for_ranks) add({"-x", name});
    add({sibling_program("muon-worker"), "train", folder.root(), std::to_string(attempt.number())});
    first = end;
  }
  return command;
}

std::optional<v1::Failure> diagnose(std::string_view output,
                                    const std::optional<v1::Failure>& reported) {
  if (reported && !reported->retry()) return reported;
  if (const auto message = after(output, worker_protocol::kFatalPrefix)) {
    return failure(*message, false);
  }
  if (const auto message = killed_rank(output)) return failure(*message, true);
  if (reported) return reported;
  if (const auto message = after(output, worker_protocol::kRetryPrefix)) {
    return failure(*message, true);
  }
  return std::nullopt;
}

std::string last_words(std::string_view output) {
  constexpr std::size_t kLongest = 600;
  const std::string line = one_line(output);
  return as_utf8(line.size() <= kLongest ? line : "..." + line.substr(line.size() - kLongest));
}

}  // namespace muond
