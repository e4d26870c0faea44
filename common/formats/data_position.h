#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "muond/v1/checkpoint.pb.h"

// Which samples a step takes. A position counts samples along the data's order, over all epochs.
namespace muond {

// Where a run stands after a step.
struct DataPlace {
  std::int64_t step = 0;
  std::int64_t position = 0;

  [[nodiscard]] static DataPlace of(const v1::Manifest& manifest) {
    return {manifest.step(), manifest.data().samples_taken()};
  }
};

// The position at which the batch of a later `step` starts: on a micro-batch's edge, and clear of
// the job's `data.skipped_samples`.
[[nodiscard]] std::int64_t batch_start(const v1::Job& job, DataPlace from, std::int64_t step);

// The first and the last step of each range in `data.skip_steps`, in order. Throws kInvalid.
[[nodiscard]] std::vector<std::pair<std::int64_t, std::int64_t>> steps_to_skip(
    const v1::Data& data);

// Sets `data.skipped_samples` to what `parent` passes over, and to the batches that the steps in
// `data.skip_steps` have there. Those steps come after `from`.
void set_skipped_samples(v1::Data& data, const v1::Job& parent, DataPlace from);

}  // namespace muond
