#pragma once

#include <functional>
#include <future>
#include <optional>
#include <set>

#include "core/base/file.h"
#include "core/comm/communicator.h"
#include "models/data/input_file.h"
#include "worker/checkpoint/snapshot.h"

namespace muond {

// Saves snapshots in the background, one at a time. Each rank writes and syncs its shard in a
// hidden folder; then rank 0 adds the manifest and renames the folder. A crash at any point leaves
// either the whole checkpoint or none of it, and older ones untouched. A write that fails is done
// again from its start, as long as `patiently` allows.
//
// Only the calling thread uses the communicator.
class CheckpointWriter {
 public:
  struct Options {
    fs::path folder;
    // Keeps this attempt's hidden folders apart from those of a replaced rank that is still
    // writing.
    int attempt = 0;
    int keep = 1;
    std::int64_t keep_every = 0;
    // Runs on rank 0, in the background. The steps that retention spares beside the newest.
    std::function<std::set<std::int64_t>()> spared = [] { return std::set<std::int64_t>(); };
    // Runs on rank 0, in the background, to sync what must be on disk before the checkpoint is.
    std::function<void()> before_commit = [] {};
    // The same, once the checkpoint of this step is committed. A failure is passed over.
    std::function<void(std::int64_t)> after_commit = [](std::int64_t) {};
    // A file that each checkpoint gets a copy of.
    const InputFile* buffers = nullptr;
    FileSystem* system = &FileSystem::real();
  };

  // Collective. Rank 0 removes what earlier attempts left half done.
  CheckpointWriter(Options options, Communicator& comm);

  [[nodiscard]] bool busy() const { return stage_ != Stage::kIdle; }

  // All ranks call it at the same step, while not busy.
  void begin(Snapshot snapshot);

  // Collective. Moves a save along, and returns it once it is committed; with `wait`, that is now.
  // If it failed on any rank, all ranks throw that error and are no longer busy.
  std::optional<v1::Checkpoint> advance(bool wait);

 private:
  enum class Stage : std::uint8_t { kIdle, kWriting, kCommitting };

  [[nodiscard]] bool all_ready();
  [[nodiscard]] std::vector<std::string> collect();
  [[nodiscard]] fs::path staging() const;
  [[nodiscard]] std::string write_shard();
  using Write = std::function<void(std::string_view)>;
  [[nodiscard]] v1::ShardFile write_file(const std::string& name,
                                         const std::function<void(const Write&)>& produce) const;
  void commit() const;
  void tidy_up() const;
  void discard(std::int64_t step) const;

  Options options_;
  Communicator& comm_;
  Stage stage_ = Stage::kIdle;
  Snapshot snapshot_{{}, {}};
  std::vector<std::int64_t> row_hashes_;
  // Last, so that it is joined before what it uses is destroyed.
  std::future<std::string> background_;
};

}  // namespace muond
