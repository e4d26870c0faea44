#include "worker/train/rate_notes.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "worker/job/job_settings.h"

namespace muond {
namespace {

void note_shadowed_routes(const v1::Training& training, const std::vector<Parameter>& parameters,
                          std::vector<std::string>& notes) {
  std::vector<bool> is_used(training.routes_size());
  const auto use = [&](const std::string& name) {
    const auto first = std::ranges::find_if(training.routes(), [&](const v1::Route& route) {
      return fnmatch(route.match().c_str(), name.c_str(), 0) == 0;
    });
    if (first != training.routes().end()) is_used[first - training.routes().begin()] = true;
  };
  for (const Parameter& parameter : parameters) {
    use(parameter.spec.name);
    std::ranges::for_each(parameter.spec.aliases, use);
  }
  for (int index = 0; index < training.routes_size(); ++index) {
    if (is_used[index]) continue;
    notes.push_back(fmt::format(
        "training.routes[{}] (\"{}\") has no effect, since earlier rules take all that it matches; "
        "the first match wins, so move it up",
        index, training.routes(index).match()));
  }
}

// Against the step that the parent would have taken next, so that a schedule's own slope is no
// jump.
void note_jump(std::string_view rate, const LrSchedule& before, const LrSchedule& now,
               std::int64_t step, std::vector<std::string>& notes) {
  constexpr double kLeastFactor = 1.25;
  const double expected = before.at(step + 1);
  const double next = now.at(step + 1);
  if (std::max(expected, next) <= kLeastFactor * std::min(expected, next)) return;
  notes.push_back(fmt::format("{} jumps from {:.3g} at step {} to {:.3g} in the fork's first step",
                              rate, before.at(std::max<std::int64_t>(1, step)), step, next));
}

}  // namespace

std::vector<std::string> rate_notes(const v1::Job& job, const std::vector<Parameter>& parameters,
                                    const v1::Manifest* parent) {
  std::vector<std::string> notes;
  note_shadowed_routes(job.training(), parameters, notes);
  const auto takes = [&](Route route) {
    return std::ranges::count(parameters, route, &Parameter::route) > 0;
  };
  const bool has_adam = takes(Route::kAdamw) || takes(Route::kAdam);
  const auto [muon, adam] = schedules_of(job);
  const auto decays = [](const LrSchedule& own) { return own.type != LrSchedule::Type::kConstant; };
  if (muon && takes(Route::kMuon) && has_adam && decays(*muon) != decays(adam) &&
      muon->peak_lr > 0 && adam.peak_lr > 0) {
    notes.push_back(fmt::format(
        "{}'s rate decays and {}'s stays constant; give training.{}.schedule too, if both should",
        decays(adam) ? "AdamW" : "Muon", decays(adam) ? "Muon" : "AdamW",
        decays(adam) ? "muon" : "adamw"));
  }
  if (parent == nullptr) return notes;
  const auto [muon_before, adam_before] = schedules_of(parent->job());
  if (muon && muon_before && takes(Route::kMuon))
    note_jump("lr_muon", *muon_before, *muon, parent->step(), notes);
  if (has_adam) note_jump("lr_adamw", adam_before, adam, parent->step(), notes);
  return notes;
}

}  // namespace muond
