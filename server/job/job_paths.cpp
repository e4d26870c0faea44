#include "server/job/job_paths.h"

#include <fmt/format.h>

#include <algorithm>

namespace muond {

std::vector<JobPath> data_paths(v1::Job& job) {
  std::vector<JobPath> paths;
  if (!job.has_data()) return paths;
  const auto add_source = [&](const std::string& block, auto& source) {
    for (std::string& path : *source.mutable_train()) paths.push_back({block + ".train", &path});
    for (std::string& path : *source.mutable_validation())
      paths.push_back({block + ".validation", &path});
  };
  v1::Data& data = *job.mutable_data();
  add_source("data", data);
  for (int index = 0; v1::Source& source : *data.mutable_mixture())
    add_source(fmt::format("data.mixture[{}]", index++), source);
  for (int index = 0; v1::Task& task : *data.mutable_tasks()) {
    const std::string block = fmt::format("data.tasks[{}]", index++);
    if (task.has_train()) paths.push_back({block + ".train", task.mutable_train()});
    if (task.has_validation()) paths.push_back({block + ".validation", task.mutable_validation()});
  }
  return paths;
}

std::vector<JobPath> model_paths(v1::Job& job) {
  std::vector<JobPath> paths;
  if (job.model().has_from()) paths.push_back({"model.from", job.mutable_model()->mutable_from()});
  if (job.model().lora().has_from())
    paths.push_back({"model.lora.from", job.mutable_model()->mutable_lora()->mutable_from()});
  return paths;
}

bool is_download(const v1::Job& job, const std::string& path) {
  return std::ranges::count(job.data().downloads(), path, &v1::Download::path) > 0;
}

}  // namespace muond
