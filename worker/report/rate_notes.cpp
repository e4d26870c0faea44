#include "worker/report/rate_notes.h"

#include <fmt/format.h>

#include <algorithm>

#include "worker/job/fork_rates.h"
#include "worker/job/job_settings.h"

namespace muond {
namespace {

void note_jump(std::string_view rate, const LrSchedule& before, const LrSchedule& now,
               std::int64_t step, std::vector<std::string>& notes) {
  constexpr double kLeastFactor = 1.25;
  const bool has_ramp = now.ramp.after_step == step && now.ramp.steps > 1;
  if (has_ramp) {
    notes.push_back(
        fmt::format("{} goes on from the parent's {:.3g}, and meets its schedule at step {}", rate,
                    now.ramp.from_lr, step + now.ramp.steps));
  }
  if (has_ramp || !jumps(before, now, step, kLeastFactor)) return;
  notes.push_back(fmt::format("{} jumps from {:.3g} at step {} to {:.3g} in the fork's first step",
                              rate, before.at(std::max<std::int64_t>(1, step)), step,
                              now.at(step + 1)));
}

}  // namespace

std::vector<std::string> rate_notes(const v1::Job& job, const std::vector<Parameter>& parameters,
                                    const v1::Manifest* parent) {
  std::vector<std::string> notes;
  const auto takes = [&](Route route) {
    return std::ranges::count(parameters, route, &Parameter::route) > 0;
  };
  const bool has_adam = takes(Route::kAdamw) || takes(Route::kAdam);
  const auto [muon, adam] = schedules_of(job);
  const auto decays = [](const LrSchedule& schedule) {
    return schedule.type != LrSchedule::Type::kConstant;
  };
  const bool both_move =
      muon && takes(Route::kMuon) && has_adam && muon->peak_lr > 0 && adam.peak_lr > 0;
  if (both_move && decays(*muon) != decays(adam)) {
    notes.push_back(fmt::format(
        "{}'s rate decays and {}'s stays constant; give training.{}.schedule too, if both should",
        decays(adam) ? "AdamW" : "Muon", decays(adam) ? "Muon" : "AdamW",
        decays(adam) ? "muon" : "adamw"));
  }
  if (parent == nullptr) return notes;
  const auto [muon_before, adam_before] = schedules_of(parent->job());
  const v1::Training& before = parent->job().training();
  const bool keeps_muon =
      has_same_shape(job.training().muon().schedule(), before.muon().schedule());
  const bool keeps_adam =
      has_same_shape(job.training().adamw().schedule(), before.adamw().schedule());
  if (both_move && muon_before && keeps_muon != keeps_adam && notes.empty()) {
    notes.push_back(fmt::format(
        "the fork changes only {}'s schedule; give training.{}.schedule too, if both should change",
        keeps_muon ? "AdamW" : "Muon", keeps_muon ? "muon" : "adamw"));
  }
  if (muon && muon_before && takes(Route::kMuon))
    note_jump("lr_muon", *muon_before, *muon, parent->step(), notes);
  if (has_adam) note_jump("lr_adamw", adam_before, adam, parent->step(), notes);
  return notes;
}

}  // namespace muond
