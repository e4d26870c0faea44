#include "server/runs/intake/preparer.h"

#include <algorithm>
#include <cmath>

#include "common/formats/model_kind.h"

namespace muond {
namespace {

// Every path of a job is absolute.
bool is_on_hub(const std::string& place) { return !place.empty() && place.front() != '/'; }

}  // namespace

ResolvedJob Preparer::prepare(WrittenJob& written) const {
  download(written);
  ResolvedJob resolved = admission_.resolve(written);
  tokenize(resolved);
  if (!written.job.training().has_epochs()) return resolved;

  const v1::Training& training = resolved.job.training();
  const auto samples = static_cast<double>(helper_.plan(resolved).epoch_samples());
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
  return whole;
}

void Preparer::download(WrittenJob& written) const {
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
  if (downloads) job.MergeFrom(helper_.download(job, written.origins));
}

void Preparer::tokenize(ResolvedJob& resolved) const {
  v1::Job& job = resolved.job;
  if (job.has_data()) job.mutable_data()->clear_tokenized();
  if (job.data().has_tokenizer()) job.MergeFrom(helper_.tokenize(job, resolved.origins));
  if (std::ranges::any_of(job.data().tokenized(), &v1::Tokenized::never_stops)) {
    resolved.notes.emplace_back(
        "the chat template writes no token after the last answer, so nothing teaches the model to "
        "stop; add one in data.chat_template");
  }
}

}  // namespace muond
