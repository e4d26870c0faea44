#pragma once

#include <optional>

#include "common/formats/daemon_home.h"
#include "common/formats/run_folder.h"
#include "muond/v1/config.pb.h"
#include "muond/v1/helper.pb.h"
#include "server/job/resolve_job.h"
#include "server/launch/children.h"
#include "server/launch/known_files.h"
#include "server/launch/scratch_folder.h"

namespace muond {

// Asks a short-lived process whatever needs the model, a tokenizer or a store's client, so that
// none of their code runs in the daemon. Calls block, throw CallerGone, and are thread-safe.
class ModelHelper {
 public:
  ModelHelper(DaemonHome home, Children& children) : home_(std::move(home)), children_(children) {}

  // Before any thread calls.
  void configure(const v1::DaemonConfig& config) {
    stall_seconds_ = config.helper_stall_seconds();
    own_python_ = config.python();
  }

  // Also checks the job's files. Throws kInvalid, with the key's place in the job file.
  [[nodiscard]] v1::Plan plan(const ResolvedJob& resolved) const;
  // The same, with that run's copy of a task's code.
  [[nodiscard]] v1::Plan plan_copy(const ResolvedJob& resolved, const v1::Run& run) const;
  // The same, and it reads the files in full. `inputs` has what is known of them, and gets what
  // they hold now. A Python task's modules are read from `code`, or if that is missing copied
  // there, and its tokenizer beside them. Throws kDamaged if a resume would need a new copy.
  struct Start {
    // At most one is given: another run's checkpoint, or the run's own.
    fs::path forks;
    fs::path resumes;
  };
  [[nodiscard]] v1::Plan admit(const ResolvedJob& resolved, v1::Inputs& inputs,
                               const fs::path& code, const Start& start) const;
  // The plan and the inputs of each of some new jobs without Python ranks, from one process.
  [[nodiscard]] std::vector<v1::HelperReply> admit_all(const std::vector<ResolvedJob>& jobs) const;

  void export_model(const fs::path& checkpoint, const fs::path& folder,
                    const v1::ExportOptions& options, const v1::Model& model) const;
  // The checkpoint's losses, or without one the initial weights'. Throws as `plan` does.
  [[nodiscard]] v1::Evaluation evaluate(const ResolvedJob& resolved, const RunFolder& run,
                                        const std::optional<fs::path>& checkpoint,
                                        bool uses_average, const v1::Inputs& unchanged) const;
  [[nodiscard]] v1::Explanation explain(const v1::HelperRequest::Explain& work) const;

  // These two run in the job's `data.python`, return the keys that they set, and throw as `plan`
  // does.
  [[nodiscard]] v1::Job download(const v1::Job& job, const Origins& origins) const;
  [[nodiscard]] v1::HelperReply tokenize(const v1::Job& job, const Origins& origins,
                                         bool checks_export) const;

  // These run in the daemon's own `python`. The first returns the path of the URL's copy.
  [[nodiscard]] std::string fetch(const std::string& url, const std::string& key,
                                  const Origins& origins) const;
  void check_tracker(const std::string& name, const Origins& origins) const;
  [[nodiscard]] v1::BackupResult work_on_store(const v1::BackupWork& work) const;
  // The words that start `module` there. Throws kRefused if there is no such program.
  [[nodiscard]] std::vector<std::string> in_own_python(const std::string& module) const;

  // Throws if the worker cannot start.
  [[nodiscard]] v1::HostReport probe() const;
  [[nodiscard]] v1::KernelReport check_kernels(const std::string& device) const;
  // Empty on a host without a driver. A worker that cannot start is reported as the GPUs' problem.
  [[nodiscard]] v1::HostReport find_gpus() const;

 private:
  // `program` gets the request's folder as its last word.
  v1::HelperReply ask(std::vector<std::string> program, const v1::HelperRequest& request) const;
  v1::HelperReply ask_worker(const v1::HelperRequest& request) const;
  [[nodiscard]] v1::HelperReply ask_python(const v1::HelperRequest& request,
                                           const std::string& python, const Origins& origins) const;
  [[nodiscard]] v1::HelperReply ask_for_plan(const ResolvedJob& resolved,
                                             v1::HelperRequest request) const;

  // The only call that comes before the config is read.
  static constexpr double kSecondsToFindGpus = 300;

  DaemonHome home_;
  Children& children_;
  double stall_seconds_ = kSecondsToFindGpus;
  std::string own_python_;
  mutable KnownFiles known_files_;
};

}  // namespace muond
