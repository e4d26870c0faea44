#pragma once

#include <map>
#include <mutex>
#include <string>

#include "muond/v1/stored_run.pb.h"

namespace muond {

// The digests of the files that submits have read lately, so that the next job on a large data set
// need not read it again. Each holds only while its file keeps its stamp. Thread-safe.
class KnownFiles {
 public:
  // The added records have no key, since they are no run's own.
  void add_to(v1::Inputs& inputs) const {
    const std::scoped_lock lock(mutex_);
    for (const auto& [path, file] : files_) *inputs.add_files() = file;
  }

  void learn(const v1::Inputs& inputs) {
    constexpr std::size_t kMostFiles = 100'000;
    const std::scoped_lock lock(mutex_);
    if (files_.size() > kMostFiles) files_.clear();
    for (const v1::Inputs::File& file : inputs.files()) {
      if (!file.stamp().empty()) (files_[file.path()] = file).clear_key();
    }
  }

 private:
  mutable std::mutex mutex_;
  std::map<std::string, v1::Inputs::File> files_;
};

}  // namespace muond
