#include "server/launch/mpirun.h"

#include <absl/strings/str_split.h>
#include <unistd.h>

#include <algorithm>
#include <regex>

#include "common/formats/daemon_home.h"
#include "core/base/fail.h"
#include "server/launch/background_command.h"
#include "server/launch/diagnosis.h"
#include "server/launch/hosts.h"
#include "server/launch/process_session.h"

namespace muond {
namespace {

using Environment = std::map<std::string, std::string>;

[[noreturn]] void refuse_mpi(const std::string& problem) {
  fail(ErrorKind::kRefused,
       "several ranks or hosts need Open MPI 4.1 or 5, and {}. Install the package openmpi-bin "
       "(Debian, Ubuntu) or "
       "openmpi (Fedora, conda-forge); if that adds a folder to PATH, run `muonctl shutdown` so "
       "that a new daemon sees it",
       problem);
}

// A build for a wheel names no mpirun, and takes the host's.
fs::path find_mpirun(const v1::DaemonConfig& config) {
  if (config.has_mpirun()) return config.mpirun();
  if (!std::string_view(MUOND_MPIRUN).empty()) return sibling_program(MUOND_MPIRUN);
  const std::vector<std::string> folders =
      absl::StrSplit(environment_variable("PATH").value_or(""), ':', absl::SkipEmpty());
  for (const fs::path folder : folders) {
    const auto has = [&](const char* name) { return ::access((folder / name).c_str(), X_OK) == 0; };
    // Some Python packages, such as DeePMD-kit, put MPICH's into the environment.
    const bool is_mpich = has("mpiexec.hydra") && !has("ompi_info");
    if (has("mpirun") && !is_mpich) return fs::absolute(folder / "mpirun");
  }
  refuse_mpi("the daemon's PATH has no mpirun of Open MPI's");
}

// Open MPI sends variables in the clear, and any unknown one may hold a credential, so only these
// travel. NCCL_HOSTID tells hosts apart.
bool travels_to_ranks(const std::string& name) {
  static const std::regex travels(
      "(NCCL|PYTORCH)_.*|MUOND_PYTHON|ATEN_CPU_CAPABILITY|PYTHONPATH|TORCH_HOME|XDG_CACHE_HOME|"
      "HF_HOME|HF_(HUB|DATASETS)_(CACHE|OFFLINE)|TOKENIZERS_PARALLELISM");
  return name != "NCCL_HOSTID" && std::regex_match(name, travels);
}

// What every rank gets, on any host. ssh itself passes on no variables.
Environment environment_of_ranks(const v1::DaemonConfig& config, const v1::Job& job) {
  const std::string threads = std::to_string(job.resources().threads_per_rank());
  // Huge pages for the heap speed up the passes. A user's own tunables come last, and so win.
  const std::string tunables =
      "glibc.malloc.hugetlb=1:" + environment_variable("GLIBC_TUNABLES").value_or("");
  Environment all{{"GLIBC_TUNABLES", tunables},
                  {"OMP_NUM_THREADS", threads},
                  {"MKL_NUM_THREADS", threads},
                  {"OPENBLAS_NUM_THREADS", threads}};
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::pair<std::string, std::string> variable =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    if (travels_to_ranks(variable.first) ||
        std::ranges::count(config.rank_variables(), variable.first) > 0)
      all.insert(variable);
  }
  return all;
}

// These are variables, so that `mpirun_args` can override them. Both versions know "vader".
Environment for_one_host(const fs::path& scratch) {
  // Where Open MPI links UCX, its memory hooks would take longer to install than LibTorch to load.
  Environment all{
      {"UCX_MEM_MMAP_HOOK_MODE", "none"}, {"OMPI_MCA_pml", "ob1"}, {"OMPI_MCA_btl", "self,vader"}};
  // Open MPI would fail on a host without ssh, although it starts nothing through it here.
  all["OMPI_MCA_plm_rsh_agent"] = all["PRTE_MCA_plm_ssh_agent"] = "false";
  if (!scratch.empty()) all["TMPDIR"] = all["OMPI_MCA_btl_vader_backing_directory"] = scratch;
  return all;
}

}  // namespace

std::string attempt_mark(const std::string& run, int attempt) {
  return fmt::format("{}/{}", run, attempt);
}

bool needs_mpirun(const v1::DaemonConfig& config, const Places& places) {
  return places.size() != 1 || !is_this_host(places[0].host()) || config.has_mpirun() ||
         !config.mpirun_args().empty();
}

Command ranks_command(const v1::DaemonConfig& config, const v1::Attempt& attempt,
                      const RunFolder& folder, const fs::path& scratch) {
  Environment for_ranks = environment_of_ranks(config, attempt.job());
  const std::vector<std::string> worker{sibling_program("muon-worker"), "train", folder.root(),
                                        std::to_string(attempt.number())};
  const Places& places = attempt.places();
  Command command{worker, for_ranks, folder.log()};
  command.environment[kMarkVariable] = attempt_mark(attempt.run(), attempt.number());
  if (!needs_mpirun(config, places)) return command;

  const fs::path mpirun = find_mpirun(config);
  // An Open MPI outside the loader's folders, as conda's or a module's is, has its library here.
  std::error_code absent;
  const fs::path library = fs::canonical(mpirun.parent_path() / "../lib/libmpi.so.40", absent);
  if (!absent) command.environment["MUOND_LIBMPI"] = for_ranks["MUOND_LIBMPI"] = library;
  // Open MPI does not start without a home folder.
  if (!environment_variable("HOME")) command.environment["HOME"] = attempt.daemon_home();
  // The daemon does the counting of slots, and the ranks set their own thread counts.
  command.arguments = {mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"};
  const auto add = [&](const std::vector<std::string>& words) {
    command.arguments.insert(command.arguments.end(), words.begin(), words.end());
  };
  if (std::ranges::all_of(places, is_this_host, &v1::RankPlace::host)) {
    command.environment.merge(for_one_host(scratch));
  } else if (is_in_allocation()) {
    // Open MPI then reaches the nodes through srun, whose steps would wait for one another.
    command.environment["SLURM_OVERLAP"] = "1";
  } else {
    add({"--mca", "plm_rsh_agent", config.launch_agent()});
  }
  add({config.mpirun_args().begin(), config.mpirun_args().end()});

  // One section per host, which fixes each rank's number.
  for (auto first = places.begin(); first != places.end();) {
    const auto end = std::find_if(first, places.end(), [&](const v1::RankPlace& place) {
      return place.host() != first->host();
    });
    const std::string count = std::to_string(end - first);
    if (first != places.begin()) add({":"});
    add({"-np", count, "--host", fmt::format("{}:{}", first->host(), count)});
    for (const auto& [name, value] : for_ranks) add({"-x", name});
    add(worker);
    first = end;
  }
  return command;
}

std::string check_mpirun(const v1::DaemonConfig& config, Children& children) {
  const fs::path mpirun = find_mpirun(config);
  const BackgroundCommand::Result asked =
      BackgroundCommand(children, {mpirun, "--version"}, 60,
                        {{"HOME", environment_variable("HOME").value_or("/")}})
          .wait();
  if (!asked.started) refuse_mpi(asked.output);
  // The config's own command may be a site's wrapper, which answers as it likes.
  if (config.has_mpirun()) return fmt::format("{}, from the daemon's config", mpirun.string());
  static const std::regex version(R"(\(Open ?(?:MPI|RTE)\) ((\d{1,3})\.(\d{1,3})\S{0,20}))");
  std::smatch match;
  if (!std::regex_search(asked.output, match, version) ||
      std::pair(std::stoi(match[2]), std::stoi(match[3])) < std::pair(4, 1)) {
    refuse_mpi(fmt::format("`{} --version` says \"{}\"", mpirun.string(),
                           last_words(asked.output.substr(0, asked.output.find('\n')))));
  }
  return fmt::format("Open MPI {} at {}", match.str(1), mpirun.string());
}

}  // namespace muond
