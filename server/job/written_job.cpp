#include "server/job/written_job.h"

#include <algorithm>

#include "common/formats/experiment.h"
#include "common/formats/model_kind.h"
#include "core/base/fail.h"
#include "server/job/resolve_python.h"
#include "server/schema/binder.h"

namespace muond {

WrittenJob WrittenJob::read(const v1::JobSource& source, const std::vector<std::string>& swept) {
  const std::filesystem::path path = source.path();
  WrittenJob written{{}, Origins(path.empty() ? "job" : source.path()), source.python()};
  read_yaml(source.yaml(), path.parent_path(), written.job, written.origins);
  if (written.job.ByteSizeLong() == 0 && source.overrides().set().empty() && swept.empty()) {
    fail(ErrorKind::kInvalid, "{} is empty; a job needs `model`, `data` and `training`",
         written.origins.source());
  }
  written.apply(source.overrides());
  v1::Overrides point = source.overrides();
  point.mutable_set()->Assign(swept.begin(), swept.end());
  written.apply(point, "the sweep");
  written.default_python();
  if (!written.job.has_name()) written.job.set_name(path.empty() ? "job" : path.stem().string());
  return written;
}

void WrittenJob::default_python() {
  if (kind_of(job.model()).runs_in_python && !job.model().has_python() && !python.empty())
    job.mutable_model()->set_python(python);
}

void WrittenJob::apply(const v1::Overrides& overrides, const std::string& place) {
  if (!overrides.python().empty()) python = overrides.python();
  for (const std::string& assignment : overrides.set()) {
    const v1::Job before = job;
    apply_override(assignment, overrides.directory(), job, origins, place);
    if (assignment.starts_with("data.skip_steps=")) job.mutable_data()->clear_skipped_samples();
    // A new length takes the old one's place, in whichever unit that was.
    if (job.training().epochs() != before.training().epochs() && job.training().has_epochs()) {
      if (job.training().steps() == before.training().steps())
        job.mutable_training()->clear_steps();
    } else if (job.training().steps() != before.training().steps() && job.training().has_steps()) {
      job.mutable_training()->clear_epochs();
    }
    if (job.model().from() == before.model().from()) continue;
    if (job.model().has_from()) move_model(job, before.model().from(), job.model().from());
    if (!before.model().has_hub_name()) continue;
    job.mutable_model()->clear_hub_name();
    job.mutable_model()->clear_revision();
  }
}

void move_model(v1::Job& job, const std::string& from, const std::string& to) {
  if (job.data().has_tokenizer() && job.data().tokenizer() == from)
    job.mutable_data()->set_tokenizer(to);
  job.mutable_model()->set_from(to);
}

bool sets_key(const v1::Overrides& overrides, const std::string& key) {
  return std::ranges::any_of(overrides.set(), [&](const std::string& assignment) {
    const std::string assigned = assignment.substr(0, assignment.find('='));
    return (assigned + ".").starts_with(key + ".") || key.starts_with(assigned + ".");
  });
}

bool asks_for_other_tokens(const v1::Overrides& overrides) {
  constexpr std::array kKeys{"data.tokenizer", "data.chat_template", "data.text_field", "data.bos",
                             "data.date"};
  return std::ranges::any_of(kKeys, [&](const char* key) { return sets_key(overrides, key); });
}

bool asks_for_other(const v1::Overrides& overrides, const std::string& key) {
  if (key == "model.entry")
    return sets_key(overrides, "model") || sets_key(overrides, "training.seed");
  if (key.starts_with("data.mixture") && sets_key(overrides, "data.mixture")) return true;
  return sets_key(overrides, key) || (key.starts_with("data.") && asks_for_other_tokens(overrides));
}

std::optional<std::string> unasked_change(const v1::Inputs& before, const v1::Inputs& now,
                                          const std::string& block,
                                          const v1::Overrides& overrides) {
  const auto keeps = [&](const std::string& key) {
    return key.starts_with(block) && !asks_for_other(overrides, key);
  };
  return changed_input(inputs_under(before, keeps), inputs_under(now, keeps));
}

}  // namespace muond
