#pragma once

#include "common/judging/diagnosis.h"
#include "worker/train/engine.h"

namespace muond {

struct Warning {
  // An attempt warns once per topic.
  std::string topic;
  std::string message;
};

// Says in plain words what in a run's steps a person should look at: what a Diagnosis finds, and
// a rank that is slow.
class HealthWatch {
 public:
  // `job` outlives it.
  explicit HealthWatch(const v1::Job& job) : diagnosis_(job) {}

  // Learns enough of the steps up to `step` to judge the next ones, and warns of none of them.
  void go_on_from(const RunFolder& folder, std::int64_t step);
  [[nodiscard]] std::vector<Warning> check(const Engine::Step& step);

 private:
  void check_ranks(const Engine::Step& step, std::vector<Warning>& warnings);

  Diagnosis diagnosis_;
  std::size_t told_ = 0;
  std::size_t slowest_rank_ = 0;
  int slow_steps_ = 0;
};

}  // namespace muond
