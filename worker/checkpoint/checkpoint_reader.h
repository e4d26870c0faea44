#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/comm/communicator.h"
#include "models/data/safetensors.h"
#include "muond/v1/checkpoint.pb.h"

namespace muond {

// Collective. Checks a checkpoint's checksums, each rank reading its share of the shards. All ranks
// throw kDamaged if it is damaged.
void verify_together(const fs::path& checkpoint, Communicator& comm);

// Reads any range of a checkpoint's state, whichever ranks wrote it. Verify the checkpoint first.
class CheckpointReader {
 public:
  explicit CheckpointReader(const fs::path& checkpoint);

  [[nodiscard]] const v1::Manifest& manifest() const { return manifest_; }

  // Elements `first` to `first + count` of one kind of a parameter's state.
  [[nodiscard]] at::Tensor read(std::string_view kind, const std::string& parameter,
                                std::int64_t first, std::int64_t count) const;

 private:
  fs::path path_;
  v1::Manifest manifest_;
  std::vector<SafetensorsFile> shards_;
  // By "kind/name", then by first element.
  std::map<std::string, std::map<std::int64_t, const SafetensorsFile::Entry*>> ranges_;
};

}  // namespace muond
