#pragma once

#include <cstdint>
#include <optional>

namespace muond {

// A learning rate as a pure function of the step, so that a resume has nothing to restore but the
// step. The fields are the keys of a job's `schedule`.
struct LrSchedule {
  enum class Type : std::uint8_t { kConstant, kCosine, kLinear, kExp, kWsd };
  enum class Decay : std::uint8_t { kInverseLinear, kLinear, kCosine };

  Type type = Type::kConstant;
  double peak_lr = 0;
  double final_lr = 0;
  std::int64_t total_steps = 0;
  std::int64_t warmup_steps = 0;
  double warmup_start_factor = 0;
  int count_from = 1;

  std::int64_t decay_steps = 5000;
  std::optional<double> decay_rate;
  bool smooth = false;

  double decay_phase_ratio = 0.1;
  Decay decay_type = Decay::kLinear;

  // Moves linearly from a given rate onto the schedule.
  struct Ramp {
    std::int64_t steps = 0;
    std::int64_t after_step = 0;
    double from_lr = 0;
  };
  Ramp ramp;

  // The rate of a run's `step`th step, from 1. Throws std::runtime_error, naming the field, for a
  // schedule that a job would refuse.
  [[nodiscard]] double at(std::int64_t step) const;
};

}  // namespace muond
