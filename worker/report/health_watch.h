#pragma once

#include <deque>
#include <set>

#include "worker/train/engine.h"

namespace muond {

struct Warning {
  // An attempt warns once per topic.
  std::string topic;
  std::string message;
};

// Says in plain words what in a run's steps a person should look at. docs/monitoring.md has the
// rules.
class HealthWatch {
 public:
  // `job` outlives it.
  explicit HealthWatch(const v1::Job& job) : job_(job) {}

  [[nodiscard]] std::vector<Warning> check(const Engine::Step& step);

 private:
  void check_loss(const v1::StepMetrics& row, std::vector<Warning>& warnings);
  void check_ranks(const Engine::Step& step, std::vector<Warning>& warnings);

  const v1::Job& job_;
  std::set<std::string> collapsed_;
  std::deque<double> losses_;
  std::size_t slowest_rank_ = 0;
  int slow_steps_ = 0;
};

}  // namespace muond
