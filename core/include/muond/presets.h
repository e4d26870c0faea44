#pragma once

#include "muond/settings.h"

namespace muond {

// One implementation's Muon and AdamW, with that implementation's defaults. A job that names the
// preset starts from the same values.
struct Preset {
  OptimizerSettings settings;
  RoutingSettings routing;
  double lr_muon = 0;
  double lr_adamw = 0;
  // In a job, AdamW's rate, decay and schedule default to those that the job gives Muon.
  bool adamw_follows_muon = false;
};

[[nodiscard]] Preset preset(Dialect dialect);

}  // namespace muond
