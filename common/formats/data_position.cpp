#include "common/formats/data_position.h"

#include <algorithm>
#include <cmath>

#include "core/base/fail.h"

namespace muond {
namespace {

using Ranges = std::vector<std::pair<std::int64_t, std::int64_t>>;

Ranges skipped_samples(const v1::Data& data) {
  Ranges ranges;
  for (int index = 0; index + 1 < data.skipped_samples_size(); index += 2)
    ranges.emplace_back(data.skipped_samples(index), data.skipped_samples(index + 1));
  return ranges;
}

[[noreturn]] void refuse_form() {
  refuse_key("data.skip_steps",
             "takes ranges of steps from 1 on, each as [FIRST, LAST], as in [[40, 42], [90, 90]]");
}

std::int64_t step_in(const google::protobuf::Value& value) {
  constexpr double kMostSteps = 1e11;
  const double number = value.number_value();
  if (number < 1 || number > kMostSteps || number != std::floor(number)) refuse_form();
  return static_cast<std::int64_t>(number);
}

}  // namespace

std::int64_t batch_start(const v1::Job& job, DataPlace from, std::int64_t step) {
  const std::int64_t batch = job.training().batch_size();
  const auto on_edge = [size = job.training().micro_batch_size()](std::int64_t position) {
    return (position + size - 1) / size * size;
  };
  std::int64_t position = on_edge(from.position);
  std::int64_t steps_before = step - from.step - 1;
  for (const auto& [first, end] : skipped_samples(job.data())) {
    if (end <= position) continue;
    const std::int64_t clear_steps = std::max<std::int64_t>(0, first - position) / batch;
    if (clear_steps > steps_before) break;
    steps_before -= clear_steps;
    position = on_edge(end);
  }
  return position + steps_before * batch;
}

Ranges steps_to_skip(const v1::Data& data) {
  if (data.has_skip_steps() && !data.skip_steps().has_list_value()) refuse_form();
  Ranges ranges;
  for (const google::protobuf::Value& range : data.skip_steps().list_value().values()) {
    const auto& ends = range.list_value().values();
    if (ends.size() != 2 || step_in(ends[0]) > step_in(ends[1])) refuse_form();
    ranges.emplace_back(step_in(ends[0]), step_in(ends[1]));
  }
  std::ranges::sort(ranges);
  return ranges;
}

void set_skipped_samples(v1::Data& data, const v1::Job& parent, DataPlace from) {
  Ranges ranges = skipped_samples(parent.data());
  for (const auto& [first, last] : steps_to_skip(data)) {
    ranges.emplace_back(batch_start(parent, from, first),
                        batch_start(parent, from, last) + parent.training().batch_size());
  }
  std::ranges::sort(ranges);
  data.clear_skipped_samples();
  for (const auto& [first, end] : ranges) {
    data.add_skipped_samples(first);
    data.add_skipped_samples(end);
  }
}

}  // namespace muond
