#include "server/runs/intake/preparer.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <cmath>

#include "common/formats/experiment.h"
#include "common/formats/json.h"
#include "common/formats/model_kind.h"
#include "common/formats/urls.h"
#include "server/job/job_paths.h"
#include "server/job/model_folder.h"
#include "server/launch/caller.h"

namespace muond {
namespace {

// Every path of a job is absolute.
bool is_on_hub(const std::string& place) { return !place.empty() && place.front() != '/'; }

bool must_learn_to_stop(const v1::Job& job) {
  const v1::Model& model = job.model();
  if (!model.has_lora() || !model.has_from() || model.lora().has_train_embeddings() ||
      has_rules_of_0_2(job))
    return false;
  return std::ranges::any_of(job.data().tokenized(), [&](const v1::Tokenized& source) {
    return !std::ranges::all_of(source.stop_tokens(), std::bind_front(stops_at, model.from()));
  });
}

template <typename Value, typename Work>
Value once(std::map<std::string, Value>& done, const std::string& key, const Work& work) {
  const auto found = done.find(key);
  return (found != done.end() ? found : done.emplace(key, work()).first)->second;
}

}  // namespace

ResolvedJob Preparer::prepare(WrittenJob& written) {
  Caller::check();
  check_trackers(written);
  download(written);
  ResolvedJob resolved = admission_.resolve(written);
  tokenize(resolved);
  if (earlier_.run == nullptr && must_learn_to_stop(resolved.job)) {
    for (v1::Job* job : {&written.job, &resolved.job})
      job->mutable_model()->mutable_lora()->set_train_embeddings(true);
    resolved.notes.emplace_back(
        "the answers end with a token that the model does not stop at, so its embedding and head "
        "train beside the adapters; `model.lora.train_embeddings` decides that");
  }
  if (!written.job.training().has_epochs()) return resolved;

  const v1::Training& training = resolved.job.training();
  const auto samples = static_cast<double>(epoch_samples(resolved));
  if (samples == 0)
    resolved.origins.refuse("training.epochs", "a stream has no length; give training.steps");
  // The product may round up: 1.1 epochs of 10 batches must be 11 steps, and not 12.
  constexpr double kRounding = 1 - 1e-12;
  const double steps = std::ceil(training.epochs() * samples / training.batch_size() * kRounding);
  if (steps > kMostSteps) resolved.origins.refuse("training.epochs", "gives over 10^12 steps");
  WrittenJob counted = written;
  counted.job.mutable_training()->clear_epochs();
  counted.job.mutable_training()->set_steps(static_cast<std::int64_t>(steps));
  ResolvedJob whole = admission_.resolve(counted);
  *whole.job.mutable_data() = resolved.job.data();
  whole.notes = resolved.notes;
  whole.remade_sources = resolved.remade_sources;
  return whole;
}

std::int64_t Preparer::epoch_samples(const ResolvedJob& resolved) {
  const v1::Job& job = resolved.job;
  // A task builds its samples under the seed.
  const std::int64_t seed = job.model().has_entry() ? job.training().seed() : 0;
  return once(epoch_samples_,
              fmt::format("{} {} {}", to_json(job.model()), to_json(job.data()), seed),
              [&] { return helper_.plan(resolved).epoch_samples(); });
}

// A run that has its trackers already goes on whatever has become of them.
void Preparer::check_trackers(const WrittenJob& written) {
  if (earlier_.run != nullptr && !sets_key(earlier_.overrides, "report_to")) return;
  for (const std::string& name : written.job.report_to()) {
    if (checked_trackers_.insert(name).second) helper_.check_tracker(name, written.origins);
  }
}

// A run keeps the copy that it has, whatever the store holds by now.
void Preparer::fetch_data(WrittenJob& written) {
  google::protobuf::RepeatedPtrField<v1::Download> downloads;
  for (const JobPath& given : data_paths(written.job)) {
    const auto& before = written.job.data().downloads();
    const auto earlier = std::ranges::find(before, *given.path, &v1::Download::path);
    if (earlier == before.end() && !is_url(*given.path)) continue;
    const std::string url = earlier == before.end() ? *given.path : earlier->url();
    if (earlier == before.end() || !fs::exists(*given.path)) {
      *given.path =
          once(fetched_, url, [&] { return helper_.fetch(url, given.key, written.origins); });
    }
    v1::Download& download = *downloads.Add();
    download.set_url(url);
    download.set_path(*given.path);
  }
  if (written.job.has_data()) *written.job.mutable_data()->mutable_downloads() = downloads;
}

void Preparer::download(WrittenJob& written) {
  fetch_data(written);
  download_named(written);
  if (put_base_under_adapter(written)) download_named(written);
}

void Preparer::download_named(WrittenJob& written) {
  v1::Job& job = written.job;
  const v1::Model& model = job.model();
  const bool is_named = is_on_hub(model.from());
  if (is_named && !kind_of(model).is_language_model)
    written.origins.refuse("model.from", "there is no file or folder {}", model.from());
  if (model.has_revision() && !is_named && !model.has_hub_name())
    written.origins.refuse("model.revision", "goes with an OWNER/NAME on the Hub in model.from");
  const bool downloads = is_named || is_on_hub(job.data().tokenizer()) ||
                         (model.has_hub_name() && !fs::exists(model.from()));
  if (!downloads && (!job.data().has_tokenizer() || model.type() == "python")) return;

  if (!job.data().has_python()) {
    const std::string python = model.has_python() ? model.python() : written.python;
    if (python.empty())
      written.origins.refuse("data.python",
                             "is missing, and there is no `python` on the submitter's PATH");
    job.mutable_data()->set_python(python);
  }
  if (job.data().has_tokenizer() && !job.data().has_date())
    job.mutable_data()->set_date(absl::FormatTime("%F", absl::Now(), absl::LocalTimeZone()));
  if (!downloads) return;
  const std::string key = fmt::format("{}\n{}\n{}\n{}", model.from(), model.hub_name(),
                                      model.revision(), job.data().tokenizer());
  job.MergeFrom(once(downloads_, key, [&] { return helper_.download(job, written.origins); }));
}

void Preparer::tokenize(ResolvedJob& resolved) {
  v1::Job& job = resolved.job;
  if (!job.has_data()) return;
  job.mutable_data()->clear_tokenized();
  job.mutable_data()->clear_prompts();
  if (!job.data().has_tokenizer()) return;
  v1::Job asked = job;
  v1::Data& data = *asked.mutable_data();
  const bool is_new = earlier_.run == nullptr || sets_key(earlier_.overrides, "data.tokenizer");
  if (const RunFolder folder(is_new ? "" : earlier_.run->run_dir());
      !is_new && fs::exists(folder.tokenizer())) {
    data.set_tokenizer(folder.tokenizer());
    if (!sets_key(earlier_.overrides, "data.chat_template")) data.clear_chat_template();
  }
  if (!is_new && !asks_for_other_tokens(earlier_.overrides))
    *data.mutable_tokenized() = earlier_.run->job().data().tokenized();
  const bool checks_export =
      is_new && data.tokenizer() != job.model().from() && !has_rules_of_0_2(job);
  const std::string key = job.model().type() + to_json(data) + to_json(job.training().samples());
  const v1::HelperReply reply =
      once(tokens_, key, [&] { return helper_.tokenize(asked, resolved.origins, checks_export); });
  job.MergeFrom(reply.keys());
  resolved.remade_sources = {reply.remade_sources().begin(), reply.remade_sources().end()};
}

}  // namespace muond
