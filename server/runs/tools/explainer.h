#pragma once

#include "server/launch/model_helper.h"
#include "server/runs/intake/admission.h"
#include "server/runs/scheduling/supervisor.h"

namespace muond {

// Answers ExplainRun, for the service and for the dashboard. It changes no run. Thread-safe.
class Explainer {
 public:
  // All outlive it.
  Explainer(const DaemonHome& home, const Supervisor& supervisor, const Admission& admission,
            const ModelHelper& helper)
      : home_(home), supervisor_(supervisor), admission_(admission), helper_(helper) {}

  // Before a step is recomputed, `announce` learns from where, and how long that will take.
  [[nodiscard]] v1::Explanation explain(
      const v1::ExplainRunRequest& request,
      const std::function<void(const v1::Explanation&)>& announce = {}) const;

 private:
  // As one process can run it now. Adds a note for each change that may move bits.
  [[nodiscard]] v1::Job job_for_helper(const v1::Run& run, bool recomputes,
                                       std::vector<std::string>& notes) const;

  const DaemonHome& home_;
  const Supervisor& supervisor_;
  const Admission& admission_;
  const ModelHelper& helper_;
};

}  // namespace muond
