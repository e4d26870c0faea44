#include <algorithm>

#include "common/formats/json.h"
#include "common/process/secrets.h"
#include "server/job/search_space.h"
#include "server/runs/intake/intake.h"
#include "server/runs/intake/request_record.h"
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
                                           const Preparer& preparer) {
  std::vector<Candidate> candidates;
  for (const Settings& point : points) {
    WrittenJob job = WrittenJob::read(source, point);
    const std::string resolved = to_json(preparer.prepare(job).job);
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

}  // namespace

std::string Intake::sweep(const v1::StartSweepRequest& request) {
  const v1::StoredRun first = record_of_request(request);
  if (const std::optional<v1::Run> earlier = repeated(first)) return earlier->sweep().id();
  const SearchSpace space = search_space_of(request);
  const std::vector<Candidate> candidates =
      distinct_candidates(request.job(), space.points, preparer_);
  supervisor_.check_room(candidates.size() * space.seeds.size());

  const std::string id = random_hex(4);
  const ScratchFolder scratch(home_);
  std::vector<Admitted> runs;
  // Each run passes on what it learned of the files, so that they are read in full only once.
  v1::Inputs inputs;
  for (int index = 0; const Candidate& candidate : candidates) {
    for (const Settings& seed : space.seeds) {
      WrittenJob written = with(candidate.job, request.job().overrides(), seed);
      (*written.job.mutable_labels())[kSweepLabel] = id;
      written.job.set_name(name_with(name_with(written.job.name(), candidate.settings), seed));
      const ResolvedJob resolved = preparer_.prepare(written);

      v1::StoredRun record = runs.empty() ? first : v1::StoredRun();
      *record.mutable_written_job() = written.job;
      v1::SweepPlace& place = *record.mutable_run()->mutable_sweep();
      place.set_id(id);
      place.set_candidate(index);
      place.mutable_settings()->Assign(candidate.settings.begin(), candidate.settings.end());
      const RunFolder folder(scratch / std::to_string(runs.size()));
      const v1::Plan plan = admit(resolved, inputs, folder);
      runs.push_back({std::move(record), plan, inputs, folder.root()});
    }
    ++index;
  }
  return create(runs).sweep().id();
}

}  // namespace muond
