#pragma once

#include <optional>
#include <vector>

#include "common/formats/run_folder.h"
#include "muond/v1/checkpoint.pb.h"
#include "muond/v1/stored_run.pb.h"

// The daemon's view of a run's checkpoints. All of it is safe beside a worker that saves and
// prunes.
namespace muond {

// Oldest first. Without `read_shards`, `problem` tells only of a bad manifest.
// A checkpoint that cannot be read just now has that as its problem.
[[nodiscard]] std::vector<v1::Checkpoint> list_checkpoints(const RunFolder& folder,
                                                           const v1::Job& job, bool read_shards);

[[nodiscard]] v1::Run with_checkpoints(v1::Run run);

// Links or copies all of a run's checkpoints into `destination`, where retention cannot remove
// them.
void borrow_checkpoints(const RunFolder& folder, const std::filesystem::path& destination);

// The step from which a resume would go on; none if the run has never saved. Throws kDamaged if no
// checkpoint is good, and kRefused for one of a later format.
[[nodiscard]] std::optional<std::int64_t> newest_good_step(const RunFolder& folder);

// Links or copies the checkpoint of `step`, or else the newest good one, to `destination`, where
// retention cannot remove it, and verifies it there. `passed_over` gets a line for each damaged
// newer one. Throws kNotFound or kDamaged.
v1::Manifest borrow_checkpoint(const RunFolder& folder, std::optional<std::int64_t> step,
                               const std::filesystem::path& destination,
                               std::vector<std::string>& passed_over);

// The same for the newest good one before `step`, or else for the one that the run was forked from.
// Nothing for a run that has neither.
[[nodiscard]] std::optional<v1::Manifest> borrow_before(const RunFolder& folder, std::int64_t step,
                                                        const std::filesystem::path& destination,
                                                        std::vector<std::string>& passed_over);

// With its checkpoints, its newest samples, its backups and trackers, and its written job.
[[nodiscard]] v1::Run in_full(const v1::StoredRun& record);

}  // namespace muond
