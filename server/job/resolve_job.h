#pragma once

#include <string>
#include <vector>

#include "server/job/written_job.h"

namespace muond {

inline constexpr std::int64_t kMostSteps = 1'000'000'000'000;

struct ResolvedJob {
  v1::Job job;
  Origins origins;
  // Warnings about keys that have no effect, or that muond does not know.
  std::vector<std::string> notes;
  bool device_was_auto = false;
  // Whether its plan may give it another `micro_batch_size`, after a look at the task's loss.
  bool probes_loss = false;
  bool names_lanes = false;
  // Where its ranks would be on this daemon. `Admission::resolve` fills it in.
  v1::Placement placement;
  // The keys of a run's sources whose files are unchanged, and whose tokens were made again.
  std::vector<std::string> remade_sources;
};

// Fills in every default and checks the keys against each other, reading only a model's config. A
// resolved job resolves to itself, but for one with `training.epochs`, which gets kMostSteps until
// its samples are counted. Throws kInvalid.
[[nodiscard]] ResolvedJob resolve_job(WrittenJob written, bool has_gpus);

// As in common/formats/data_position.h, with the key's place in a refusal.
[[nodiscard]] std::vector<std::pair<std::int64_t, std::int64_t>> steps_to_skip(
    const v1::Data& data, const Origins& origins);

}  // namespace muond
