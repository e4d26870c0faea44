#pragma once

#include <google/protobuf/message.h>

#include <string>
#include <vector>

#include "core/base/file.h"

namespace muond {

// One attempt's TensorBoard event file.
class EventFile {
 public:
  EventFile(const fs::path& folder, int attempt);

  // Has TensorBoard hide what earlier attempts wrote for later steps.
  void restart_after(std::int64_t step);
  // Each key of the job in that JSON file.
  void add_hyperparameters(const fs::path& job);
  void add_scalars(std::int64_t step, const std::vector<std::pair<std::string, double>>& scalars);
  // Each number of a row whose first field is its step, tagged with its field's name and `suffix`.
  void add_row(const google::protobuf::Message& row, const std::string& suffix);

 private:
  File file_;
};

}  // namespace muond
