#pragma once

#include "server/launch/model_helper.h"
#include "server/runs/intake/preparer.h"
#include "server/runs/scheduling/supervisor.h"

namespace muond {

// Checks the requests that put work in the queue, so that whatever can be known to fail is refused
// before it waits. Calls block while a helper reads the job's files, and are thread-safe.
class Intake {
 public:
  Intake(DaemonHome home, const Admission& admission, RunStore& store, Supervisor& supervisor,
         const ModelHelper& helper);

  [[nodiscard]] v1::Job resolve(const v1::JobSource& source) const;
  [[nodiscard]] v1::Plan plan(const v1::JobSource& source) const;
  v1::Run submit(const v1::SubmitRunRequest& request);
  v1::Run resume(const v1::ResumeRunRequest& request);
  v1::Run fork(const v1::ForkRunRequest& request);
  // Returns the sweep's id.
  std::string sweep(const v1::StartSweepRequest& request);

 private:
  // A run that has passed every check, with its files in `folder`.
  struct Admitted {
    v1::StoredRun record;
    v1::Plan plan;
    v1::Inputs inputs;
    fs::path folder;
  };

  // A plan of a job that this daemon can run. `inputs` is as for `ModelHelper::admit`.
  [[nodiscard]] v1::Plan admit(const ResolvedJob& resolved, v1::Inputs& inputs,
                               const RunFolder& folder, const ModelHelper::Start& start = {}) const;
  // Fills in the plans, the inputs and the folders' files of a sweep's runs.
  void admit_all(const std::vector<ResolvedJob>& jobs, std::vector<Admitted>& runs) const;
  // The run of an earlier request with this id.
  [[nodiscard]] std::optional<v1::Run> repeated(const v1::StoredRun& record) const;
  // Gives each an id, moves its folder in among the runs, and queues them all. Returns the first.
  v1::Run create(const std::vector<Admitted>& runs);

  DaemonHome home_;
  const Admission& admission_;
  RunStore& store_;
  Supervisor& supervisor_;
  const ModelHelper& helper_;
};

}  // namespace muond
