#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/base/file.h"
#include "muond/v1/stored_run.pb.h"

// Whether a run is still the experiment that it was: its job, and the files that it reads.
namespace muond {

// A run fails after this many steps whose gradients were not finite.
inline constexpr int kMostSkipsInARow = 10;

// What AdamW's scheduled rate is divided by.
[[nodiscard]] inline double adamw_divisor(const v1::Training& training) {
  return training.muon().lr_adjust() > 0 ? training.muon().lr_adjust() : 1;
}

// Whether the job reads its data and its model's config as release 0.2.0 did.
[[nodiscard]] inline bool has_rules_of_0_2(const v1::Job& job) { return job.rules_of() == "0.2"; }

// From the run's job.
void set_peak_rates(v1::Run& run);

// Whether two jobs are one experiment, given that their files hold the same data.
[[nodiscard]] bool same_experiment(const v1::Job& a, const v1::Job& b);

// The same, but `later` may have keys that a newer muond has filled in.
[[nodiscard]] bool continues_experiment(const v1::Job& earlier, const v1::Job& later);

// The keys of `model` that differ and that change what training computes.
[[nodiscard]] std::vector<std::string> changed_model_keys(const v1::Model& a, v1::Model b);

void write_inputs(const fs::path& path, const v1::Inputs& inputs);
// Empty if there is no such file, as for a run that an older muond took in.
[[nodiscard]] v1::Inputs read_inputs(const fs::path& path);

// Says which file differs from what was recorded, if one does. Files may have moved. A task's
// samples are compared if both have them.
[[nodiscard]] std::optional<std::string> changed_input(const v1::Inputs& recorded,
                                                       const v1::Inputs& now);

// The files under the keys that `keeps` takes, and the samples if it takes `model.entry`.
[[nodiscard]] v1::Inputs inputs_under(const v1::Inputs& inputs,
                                      const std::function<bool(const std::string&)>& keeps);

}  // namespace muond
