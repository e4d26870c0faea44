#include "worker/job/fork_rates.h"

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>

#include "worker/job/job_settings.h"

namespace muond {
namespace {

void join(v1::Schedule& keys, LrSchedule now, const v1::Schedule& parents_keys,
          const LrSchedule& before, std::int64_t step) {
  constexpr double kLeastJump = 1.02;
  constexpr std::int64_t kPartsOfARise = 10;
  const std::int64_t asked = keys.ramp().steps();
  keys.clear_ramp();
  now.ramp = {};
  if (step == 0 || (now.peak_lr != before.peak_lr && asked == 0)) return;
  if (asked == 0 && has_same_shape(keys, parents_keys) && now.total_steps == before.total_steps) {
    keys = parents_keys;
    return;
  }
  if (!jumps(before, now, step, kLeastJump)) return;
  const std::int64_t left = now.total_steps - step;
  const std::int64_t usual = now.at(step + 1) < before.at(step + 1)
                                 ? left
                                 : std::max<std::int64_t>(2, left / kPartsOfARise);
  v1::Ramp& ramp = *keys.mutable_ramp();
  ramp.set_steps(asked > 0 ? asked : usual);
  ramp.set_after_step(step);
  ramp.set_from_lr(before.at(step));
}

}  // namespace

bool jumps(const LrSchedule& before, const LrSchedule& now, std::int64_t step, double factor) {
  const auto [low, high] = std::minmax({before.at(step + 1), now.at(step + 1)});
  return high > factor * low;
}

bool has_same_shape(v1::Schedule a, v1::Schedule b) {
  a.clear_ramp();
  b.clear_ramp();
  return google::protobuf::util::MessageDifferencer::Equals(a, b);
}

void join_parents_rates(v1::Job& job, const v1::Manifest& parent) {
  const auto [muon, adam] = schedules_of(job);
  const auto [muon_before, adam_before] = schedules_of(parent.job());
  const v1::Training& before = parent.job().training();
  v1::Training& training = *job.mutable_training();
  if (muon && muon_before) {
    join(*training.mutable_muon()->mutable_schedule(), *muon, before.muon().schedule(),
         *muon_before, parent.step());
  }
  join(*training.mutable_adamw()->mutable_schedule(), adam, before.adamw().schedule(), adam_before,
       parent.step());
}

}  // namespace muond
