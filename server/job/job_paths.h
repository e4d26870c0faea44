#pragma once

#include <string>
#include <vector>

#include "muond/v1/job.pb.h"

namespace muond {

// A path in a job, which may be changed through `path`.
struct JobPath {
  std::string key;
  std::string* path;
};

// Those of the job's training and validation data.
[[nodiscard]] std::vector<JobPath> data_paths(v1::Job& job);
// Those of the model that it starts from.
[[nodiscard]] std::vector<JobPath> model_paths(v1::Job& job);

// Whether the path is that of a URL's copy in the cache.
[[nodiscard]] bool is_download(const v1::Job& job, const std::string& path);

}  // namespace muond
