#include <algorithm>
#include <set>

#include "common/formats/json.h"
#include "common/formats/model_kind.h"
#include "common/process/secrets.h"
#include "server/job/search_space.h"
#include "server/launch/caller.h"
#include "server/runs/intake/intake.h"
#include "server/runs/intake/request_record.h"
#include "server/runs/store/model_files.h"
#include "server/runs/tools/sweep_ranking.h"

// Intake's work for a sweep.
namespace muond {
namespace {

WrittenJob with(WrittenJob job, v1::Overrides overrides, const Settings& settings) {
  overrides.mutable_set()->Assign(settings.begin(), settings.end());
  job.apply(overrides, "the sweep");
  return job;
}

struct Candidate {
  WrittenJob job;
  std::string resolved;
  Settings settings;
};

// Points that resolve to the same job, such as several Muon rates under `optimizer: adamw`, become
// one candidate with the settings that they share.
std::vector<Candidate> distinct_candidates(const v1::JobSource& source,
                                           const std::vector<Settings>& points,
                                           Preparer& preparer) {
  std::vector<Candidate> candidates;
  for (const Settings& point : points) {
    WrittenJob job = WrittenJob::read(source, point);
    WrittenJob tried = job;
    const std::string resolved = to_json(preparer.prepare(tried).job);
    const auto same = std::ranges::find(candidates, resolved, &Candidate::resolved);
    if (same == candidates.end()) {
      candidates.push_back({job, resolved, point});
    } else {
      std::erase_if(same->settings, [&](const std::string& given) {
        return std::ranges::count(point, given) == 0;
      });
    }
  }
  return candidates;
}

// A sweep's runs have one copy of each module, so that saving a file cannot reach only some of
// them. Returns whether `code` had another version of one.
bool share_code(const fs::path& code, const fs::path& shared) {
  bool had_other = false;
  for (const fs::path& path : std::vector<fs::path>(fs::recursive_directory_iterator(code), {})) {
    if (fs::is_directory(path)) continue;
    const fs::path first = shared / path.lexically_relative(code);
    if (fs::exists(first)) {
      had_other = had_other || read_file(first) != read_file(path);
      copy_durably(first, path, /*links=*/true);
      sync_directory(path.parent_path());
    } else {
      make_directories(first.parent_path());
      copy_durably(path, first, /*links=*/true);
    }
  }
  return had_other;
}

// Runs with one tokenizer and one model share those files too.
void share_model_files(const v1::Job& job, const RunFolder& folder,
                       std::map<std::string, RunFolder>& first) {
  const v1::Data& data = job.data();
  const std::string key =
      fmt::format("{}\n{}\n{}", job.model().from(), data.tokenizer(), data.chat_template());
  const RunFolder& owner = first.try_emplace(key, folder).first->second;
  if (owner.root() != folder.root() && fs::exists(owner.tokenizer()))
    copy_durably(owner.tokenizer(), folder.tokenizer(), /*links=*/true);
  keep_model_files(job, folder, &owner);
}

}  // namespace

void Intake::admit_all(const std::vector<ResolvedJob>& jobs, std::vector<Admitted>& runs) const {
  const auto needs_python = [](const ResolvedJob& own) {
    return kind_of(own.job.model()).runs_in_python;
  };
  std::set<std::string> placed;
  for (const ResolvedJob& resolved : jobs) {
    if (placed.insert(to_json(resolved.job.resources())).second) admission_.check_ranks(resolved);
  }
  // A model in Python may leave anything behind, so each is built in a process of its own.
  const bool is_one_by_one = std::ranges::any_of(jobs, needs_python);
  std::vector<v1::HelperReply> replies;
  if (!is_one_by_one) replies = helper_.admit_all(jobs);

  const ScratchFolder shared_code(home_);
  std::map<std::string, RunFolder> first_with_files;
  for (std::size_t index = 0; index < jobs.size(); ++index) {
    Caller::tell(fmt::format("checking the sweep's runs: {} of {}", index + 1, jobs.size()));
    const ResolvedJob& resolved = jobs[index];
    Admitted& run = runs[index];
    const RunFolder folder(run.folder);
    if (is_one_by_one) {
      // Each run passes on what it learned of the files, so that they are read in full only once.
      if (index > 0) *run.inputs.mutable_files() = runs[index - 1].inputs.files();
      run.plan = helper_.admit(resolved, run.inputs, folder.code(), {});
      if (fs::exists(folder.code()) && share_code(folder.code(), shared_code / ""))
        run.plan = helper_.admit(resolved, run.inputs, folder.code(), {});
    } else {
      run.plan = std::move(*replies[index].mutable_plan());
      run.inputs = replies[index].inputs();
    }
    admission_.check_memory(run.plan, resolved.origins);
    admission_.add_notes(resolved, run.plan);
    share_model_files(resolved.job, folder, first_with_files);
  }
}

std::string Intake::sweep(const v1::StartSweepRequest& request) {
  const v1::StoredRun first = record_of_request(request);
  if (const std::optional<v1::Run> earlier = repeated(first)) return earlier->sweep().id();
  const SearchSpace space = search_space_of(request);
  Preparer preparer(admission_, helper_);
  const std::vector<Candidate> candidates =
      distinct_candidates(request.job(), space.points, preparer);
  supervisor_.check_room(candidates.size() * space.seeds.size());

  const std::string id = random_hex(4);
  const ScratchFolder scratch(home_);
  std::vector<Admitted> runs;
  std::vector<ResolvedJob> jobs;
  for (int index = 0; const Candidate& candidate : candidates) {
    for (const Settings& seed : space.seeds) {
      WrittenJob written = with(candidate.job, request.job().overrides(), seed);
      (*written.job.mutable_labels())[kSweepLabel] = id;
      written.job.set_name(name_with(name_with(written.job.name(), candidate.settings), seed));
      jobs.push_back(preparer.prepare(written));

      v1::StoredRun record = runs.empty() ? first : v1::StoredRun();
      *record.mutable_written_job() = written.job;
      v1::SweepPlace& place = *record.mutable_run()->mutable_sweep();
      place.set_id(id);
      place.set_candidate(index);
      place.mutable_settings()->Assign(candidate.settings.begin(), candidate.settings.end());
      runs.push_back(
          {.record = std::move(record), .folder = scratch / std::to_string(runs.size())});
    }
    ++index;
  }
  admit_all(jobs, runs);
  return create(runs).sweep().id();
}

}  // namespace muond
