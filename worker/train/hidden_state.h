#pragma once

#include <optional>

#include "worker/report/journal.h"
#include "worker/train/engine.h"

namespace muond {

// Finds state that a model in Python keeps outside its weights and buffers. No checkpoint holds it
// and no other rank sees it, so a pause or another rank count would change the result.
class HiddenStateCheck {
 public:
  // `journal` is null on every rank but 0.
  HiddenStateCheck(const v1::Job& job, const Workload& workload, Engine& engine, Communicator& comm,
                   const v1::Environment& environment, Journal* journal);

  // Collective, before the first step. `own` is the run's checkpoint that it goes on from, if any.
  void at_start(const v1::Manifest* own);
  // Collective. It looks at steps that double, since the first save may be far off.
  void after_step();
  // Collective. Gives the loss for the checkpoint to hold.
  [[nodiscard]] std::optional<double> at_save();

 private:
  double rehearse_twice();
  void report(const std::string& finding) const;

  const Workload& workload_;
  Engine& engine_;
  Communicator& comm_;
  const v1::Environment& environment_;
  Journal* journal_;
  bool applies_;
  bool refuses_;
  // The step and the loss of the last rehearsal.
  std::optional<std::pair<std::int64_t, double>> last_;
};

}  // namespace muond
