#include "server/runs/store/run_checkpoints.h"

#include <fcntl.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <ranges>

#include "common/formats/checkpoint_folder.h"
#include "common/formats/metrics_file.h"
#include "common/formats/text_file.h"
#include "common/judging/goal.h"
#include "core/base/fail.h"
#include "server/runs/store/outside_states.h"

namespace muond {
namespace {

void link_files(const fs::path& from, const fs::path& to) {
  fs::remove_all(to);
  make_directories(to);
  for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
    const fs::path copy = to / entry.path().filename();
    std::error_code cannot_link;
    fs::create_hard_link(entry.path(), copy, cannot_link);
    if (cannot_link) fs::copy_file(entry.path(), copy);
    File(copy, O_RDONLY).sync();
  }
  sync_directory(to);
}

void add_scores(v1::Checkpoint& checkpoint, const v1::Manifest& manifest, const Goal& goal,
                const RunFolder& folder) {
  try {
    if (const auto loss = Goal(v1::Job()).score(manifest, folder)) checkpoint.set_val_loss(*loss);
    if (const auto score = goal.score(manifest, folder)) checkpoint.set_score(*score);
  } catch (const std::runtime_error&) {
    checkpoint.clear_score();  // Trouble with the metrics says nothing of the checkpoint.
  }
}

void add_newest_samples(v1::Run& run) {
  constexpr std::size_t kNewest = 3;
  std::deque<std::string> lines;
  const fs::path path = RunFolder(run.run_dir()).samples();
  try {
    scan_lines(path, 0, [&](std::string_view line) {
      lines.emplace_back(line);
      if (lines.size() > kNewest) lines.pop_front();
      return true;
    });
    for (const std::string& line : lines) from_json(line, path.native(), *run.add_samples());
  } catch (const std::runtime_error& error) {
    run.add_warnings(as_utf8(fmt::format("its samples cannot be read: {}", error.what())));
  }
}

}  // namespace

std::vector<v1::Checkpoint> list_checkpoints(const RunFolder& folder, const v1::Job& job,
                                             bool read_shards) {
  const Goal goal(job);
  std::vector<v1::Checkpoint> list;
  const std::vector<std::int64_t> steps = checkpoint_steps(folder.checkpoints());
  for (const std::int64_t step : std::views::reverse(steps)) {
    const fs::path path = checkpoint_path(folder.checkpoints(), step);
    v1::Checkpoint checkpoint;
    checkpoint.set_step(step);
    checkpoint.set_path(path);
    try {
      const v1::Manifest manifest = read_shards ? verify_checkpoint(path) : read_manifest(path);
      checkpoint.set_fingerprint(manifest.fingerprint());
      add_scores(checkpoint, manifest, goal, folder);
    } catch (const Error& error) {
      if (!fs::exists(path)) continue;
      checkpoint.set_problem(as_utf8(error.what()));
    }
    list.push_back(std::move(checkpoint));
  }
  const auto best = std::ranges::min_element(list, {}, [&](const v1::Checkpoint& checkpoint) {
    return checkpoint.has_score() ? goal.cost(checkpoint.score()) : HUGE_VAL;
  });
  if (best != list.end()) best->set_is_best(best->has_score());
  return list;
}

v1::Run with_checkpoints(v1::Run run) {
  try {
    for (const v1::Checkpoint& checkpoint :
         list_checkpoints(RunFolder(run.run_dir()), run.job(), false))
      *run.add_checkpoints() = checkpoint;
  } catch (const fs::filesystem_error& error) {
    // The rest of the run is worth showing, above all now.
    run.add_warnings(as_utf8(fmt::format("its checkpoints cannot be listed: {}", error.what())));
  }
  return run;
}

void borrow_checkpoints(const RunFolder& folder, const fs::path& destination) {
  make_directories(destination);
  const std::vector<std::int64_t> steps = checkpoint_steps(folder.checkpoints());
  for (const std::int64_t step : steps) {
    const fs::path path = checkpoint_path(folder.checkpoints(), step);
    try {
      link_files(path, checkpoint_path(destination, step));
    } catch (const fs::filesystem_error&) {
      if (fs::exists(path)) throw;
    }
    if (fs::exists(path)) continue;
    // Retention has removed it meanwhile. If it was the newest, there is a newer one now.
    fs::remove_all(checkpoint_path(destination, step));
    if (step == steps.front()) return borrow_checkpoints(folder, destination);
  }
}

std::optional<std::int64_t> newest_good_step(const RunFolder& folder) {
  std::vector<std::string> problems;
  for (const std::int64_t step : checkpoint_steps(folder.checkpoints())) {
    try {
      return verify_checkpoint(checkpoint_path(folder.checkpoints(), step)).step();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kDamaged) throw;
      problems.emplace_back(error.what());
    }
  }
  if (problems.empty()) return std::nullopt;
  fail(ErrorKind::kDamaged,
       "no checkpoint is good: {}; restore one, or remove {} to train again from the start",
       fmt::join(problems, "; "), folder.checkpoints().string());
}

v1::Manifest borrow_checkpoint(const RunFolder& folder, std::optional<std::int64_t> step,
                               const fs::path& destination, std::vector<std::string>& passed_over) {
  const std::string run = folder.root().filename();
  const std::vector<std::int64_t> steps = checkpoint_steps(folder.checkpoints());
  if (steps.empty()) {
    fail(ErrorKind::kNotFound,
         "run {0} has no checkpoint yet; `muonctl checkpoint {0}` saves a live run", run);
  }
  if (step && std::ranges::count(steps, *step) == 0) {
    fail(ErrorKind::kNotFound, "run {} has no checkpoint of step {}; it has {}", run, *step,
         fmt::join(std::views::reverse(steps), ", "));
  }
  for (const std::int64_t candidate : step ? std::vector{*step} : steps) {
    const fs::path path = checkpoint_path(folder.checkpoints(), candidate);
    try {
      link_files(path, destination);
      return verify_checkpoint(destination);
    } catch (const fs::filesystem_error&) {
      if (fs::exists(path)) throw;
      // Retention removed this checkpoint meanwhile, so there is a newer one now.
      return borrow_checkpoint(folder, step, destination, passed_over);
    } catch (const Error& error) {
      // The message should name the checkpoint's own path, not that of the copy.
      std::string problem = error.what();
      if (const std::size_t at = problem.find(destination); at != std::string::npos) {
        problem.replace(at, destination.native().size(), path);
      }
      if (step || error.kind() != ErrorKind::kDamaged) throw Error(error.kind(), problem);
      passed_over.push_back(
          fmt::format("passed over the checkpoint of step {}: {}", candidate, problem));
    }
  }
  fail(ErrorKind::kDamaged, "run {} has no good checkpoint: {}", run, fmt::join(passed_over, "; "));
}

std::optional<v1::Manifest> borrow_before(const RunFolder& folder, std::int64_t step,
                                          const fs::path& destination,
                                          std::vector<std::string>& passed_over) {
  for (const std::int64_t saved : checkpoint_steps(folder.checkpoints())) {
    try {
      if (saved < step) return borrow_checkpoint(folder, saved, destination, passed_over);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kDamaged && error.kind() != ErrorKind::kNotFound) throw;
      passed_over.push_back(
          fmt::format("passed over the checkpoint of step {}: {}", saved, error.what()));
    }
  }
  fs::remove_all(destination);
  if (!fs::exists(folder.origin())) return std::nullopt;
  link_files(folder.origin(), destination);
  return verify_checkpoint(destination);
}

v1::Run in_full(const v1::StoredRun& record) {
  v1::Run run = with_checkpoints(record.run());
  add_newest_samples(run);
  add_outside_states(record, run);
  *run.mutable_written_job() = record.written_job();
  return run;
}

}  // namespace muond
