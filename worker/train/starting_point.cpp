#include "worker/train/starting_point.h"

#include <fmt/ranges.h>

#include "common/formats/checkpoint_folder.h"
#include "common/formats/experiment.h"
#include "common/formats/set_aside.h"
#include "core/base/fail.h"

namespace muond {
namespace {

// Rank 0's list is everyone's, since hosts may see a shared folder change at different times.
std::vector<std::int64_t> agreed_steps(const RunFolder& folder, Communicator& comm) {
  std::vector<std::int64_t> steps;
  agree(comm, [&] {
    if (comm.rank() == 0) steps = checkpoint_steps(folder.checkpoints());
    return "";
  });
  const std::int64_t own_count = std::ssize(steps);
  steps.resize(sum(comm, {&own_count, 1}).front());
  return sum(comm, steps);
}

// Returns what is damaged in the checkpoint, if anything is.
std::optional<std::string> find_damage(const fs::path& checkpoint, Communicator& comm) {
  try {
    verify_together(checkpoint, comm);
    return std::nullopt;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kDamaged) throw;
    return error.what();
  }
}

CheckpointReader open_own(const fs::path& path, std::int64_t step, const v1::Attempt& attempt) {
  CheckpointReader reader(path);
  const v1::Manifest& manifest = reader.manifest();
  const char* other = nullptr;
  if (manifest.step() != step) other = "step";
  if (const std::string& digest = manifest.data().digest();
      digest != attempt.data_digest() &&
      std::ranges::count(attempt.earlier_data_digests(), digest) == 0)
    other = "set of input files";
  if (!continues_experiment(manifest.job(), attempt.job())) other = "job";
  if (other == nullptr) return reader;
  fail(ErrorKind::kRefused, "{} is the checkpoint of another {}; move it away, and resume",
       path.string(), other);
}

StartingPoint beginning_of(const RunFolder& folder, const v1::Attempt& attempt,
                           Communicator& comm) {
  if (!attempt.forked()) return {};
  verify_together(folder.origin(), comm);
  CheckpointReader reader(folder.origin());
  if (!attempt.origin_fingerprint().empty() &&
      reader.manifest().fingerprint() != attempt.origin_fingerprint()) {
    fail(ErrorKind::kRefused, "{} is not the checkpoint that the run was forked from",
         folder.origin().string());
  }
  return {std::move(reader), true};
}

}  // namespace

StartingPoint find_starting_point(const RunFolder& folder, const v1::Attempt& attempt,
                                  Communicator& comm, std::vector<std::string>& warnings) {
  const std::vector<std::int64_t> steps = agreed_steps(folder, comm);
  if (steps.empty() && !attempt.has_saved()) return beginning_of(folder, attempt, comm);

  std::vector<std::string> damage;
  for (const std::int64_t step : steps) {
    const fs::path path = checkpoint_path(folder.checkpoints(), step);
    if (const std::optional<std::string> problem = find_damage(path, comm)) {
      damage.push_back(fmt::format("passed over the checkpoint of step {}: {}", step, *problem));
      continue;
    }
    StartingPoint start{open_own(path, step, attempt), false};
    agree(comm, [&] {
      for (std::size_t newer = 0; comm.rank() == 0 && newer < damage.size(); ++newer) {
        const fs::path damaged = checkpoint_path(folder.checkpoints(), steps[newer]);
        rename_durably(damaged, SetAside(folder.set_aside(), attempt.number())
                                    .place(damaged.filename().native(), steps[newer]));
      }
      return "";
    });
    warnings.insert(warnings.end(), damage.begin(), damage.end());
    return start;
  }
  fail(ErrorKind::kDamaged,
       "the run has saved, but {}; restore one and resume, or remove {} and resume to train again "
       "from the start",
       damage.empty() ? "its checkpoints have gone"
                      : fmt::format("no checkpoint is good ({})", fmt::join(damage, "; ")),
       folder.checkpoints().string());
}

void load_streams(const CheckpointReader& checkpoint, const v1::Job& job,
                  const Workload& workload) {
  if (!workload.has_streams()) return;
  const v1::Manifest& manifest = checkpoint.manifest();
  workload.load_streams(
      manifest.has_streams() ? read_file(checkpoint.path() / manifest.streams().name()) : "",
      manifest.data().samples_taken() / job.training().micro_batch_size());
}

}  // namespace muond
