#pragma once

#include <optional>

#include "common/formats/daemon_home.h"
#include "muond/v1/plan.pb.h"
#include "muond/v1/stored_run.pb.h"
#include "server/job/resolve_job.h"
#include "server/launch/children.h"
#include "server/launch/scratch_folder.h"

namespace muond {

// Asks a short-lived process whatever needs the model or a tokenizer, so that none of their code
// runs in the daemon. Calls block, and are thread-safe.
class ModelHelper {
 public:
  ModelHelper(DaemonHome home, Children& children) : home_(std::move(home)), children_(children) {}

  // Also checks the job's files. Throws kInvalid, with the key's place in the job file.
  [[nodiscard]] v1::Plan plan(const ResolvedJob& resolved) const;
  // The same, and it reads the files in full. `inputs` has what is known of them, and gets what
  // they hold now. A Python task's modules are read from `code`, or if that is missing copied
  // there.
  [[nodiscard]] v1::Plan admit(const ResolvedJob& resolved, v1::Inputs& inputs,
                               const fs::path& code,
                               const std::optional<fs::path>& fork_from) const;

  void export_model(const fs::path& checkpoint, const fs::path& folder,
                    const v1::ExportOptions& options) const;
  // Of the checkpoint, or without one of the initial weights. Throws as `plan` does.
  [[nodiscard]] v1::Evaluation evaluate(const ResolvedJob& resolved, const fs::path& code,
                                        const std::optional<fs::path>& checkpoint,
                                        bool uses_average) const;

  // Runs `command` of python/muond/_tokenize/for_daemon.py in the job's `data.python`, and returns
  // the keys that it sets. Throws as `plan` does.
  [[nodiscard]] v1::Job ask_python(const std::string& command, const v1::Job& job,
                                   const Origins& origins) const;
  // What each such call is doing just now.
  [[nodiscard]] std::vector<std::string> progress() const;

  // Throws if the worker cannot start.
  [[nodiscard]] v1::HostReport probe() const;
  [[nodiscard]] v1::KernelReport check_kernels(const std::string& device) const;
  // Empty on a host without a driver. A worker that cannot start is reported as the GPUs' problem.
  [[nodiscard]] v1::HostReport find_gpus() const;

 private:
  // `name` is for messages.
  void run(const std::vector<std::string>& command, const std::string& name,
           const ScratchFolder& scratch) const;
  void run_worker(std::vector<std::string> arguments, const ScratchFolder& scratch) const;
  [[nodiscard]] v1::Plan run_planner(const std::string& command, const ResolvedJob& resolved,
                                     const std::vector<std::string>& operands,
                                     const ScratchFolder& scratch) const;

  DaemonHome home_;
  Children& children_;
};

}  // namespace muond
