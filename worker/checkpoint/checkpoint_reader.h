#pragma once

#include <string>
#include <vector>

#include "core/comm/communicator.h"
#include "core/optim/routing.h"
#include "core/state/row_index.h"
#include "models/data/safetensors.h"
#include "muond/v1/checkpoint.pb.h"

namespace muond {

// Collective. Checks a checkpoint's checksums, each rank reading its share of the shards. All ranks
// throw kDamaged if it is damaged.
void verify_together(const fs::path& checkpoint, Communicator& comm);

// Throws kInvalid if the checkpoint needs another base than `folder`, whose digest this is.
void check_base(const v1::Manifest& manifest, const std::string& folder, const std::string& digest);

// Reads any range of a checkpoint's state, whichever ranks wrote it. Verify the checkpoint first.
class CheckpointReader {
 public:
  explicit CheckpointReader(const fs::path& checkpoint);

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] const v1::Manifest& manifest() const { return manifest_; }

  [[nodiscard]] const RowIndex& rows() const { return rows_; }

  // From now on, `rows` has the elements of these parameters in their order, and those of any other
  // as the model stores them.
  void read_in_order_of(const std::vector<Parameter>& parameters);

  // Adds the masters that the checkpoint leaves to its base, which has passed `check_base`. `find`
  // takes a parameter's name, and reads it as the model stores it.
  void add_base(const std::function<RowIndex::Read(const std::string&)>& find);
  // Puts the average in the masters' place. Throws kInvalid if the checkpoint has none.
  void use_average();

 private:
  fs::path path_;
  v1::Manifest manifest_;
  std::vector<SafetensorsFile> shards_;
  RowIndex rows_;
};

}  // namespace muond
