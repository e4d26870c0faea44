#include "common/formats/upgrade.h"

#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <numeric>

#include "common/formats/experiment.h"
#include "common/formats/optimizer_keys.h"
#include "core/optim/conventions.h"

namespace muond {
namespace {

void upgrade(v1::Job& job) {
  if (job.has_training() && !job.training().has_deterministic())
    job.mutable_training()->set_deterministic(true);
}

void upgrade_from_0_1(v1::StoredRun& record) {
  v1::Run& run = *record.mutable_run();
  if (run.has_job()) upgrade(*run.mutable_job());
  if (!run.has_peak_lr_adamw()) set_peak_rates(run);
  if (!record.has_saved_step() && !run.fingerprint().empty()) record.set_saved_step(0);
  // Such a run's plan made no choice, so it may have no memory to spare.
  if (record.partial_sums().empty()) record.set_partial_sums("all");
  if (record.has_launch() && record.launch().tag().empty()) {
    record.clear_launch();
    run.clear_workers();
    run.set_state(v1::Run::paused);
    run.add_warnings("paused, since its workers were those of release 0.1.0");
  }
}

void upgrade_from_0_2(v1::StoredRun& record) {
  v1::Run& run = *record.mutable_run();
  const std::string day = google::protobuf::util::TimeUtil::ToString(run.created_at());
  for (v1::Job* job : {run.mutable_job(), record.mutable_written_job()}) {
    job->set_rules_of("0.2");
    if (job->data().has_tokenizer()) job->mutable_data()->set_date(day.substr(0, day.find('T')));
  }
  // That release told a diverged run by these words.
  const auto says_so = [](const std::string& warning) { return warning.starts_with("diverged:"); };
  const bool lacks_a_loss = !run.has_loss() && run.job().has_data();
  if (run.state() == v1::Run::succeeded &&
      (lacks_a_loss || std::ranges::any_of(run.warnings(), says_so)))
    run.set_diverged(true);
  if (run.state() == v1::Run::failed && run.error().find("steps in a row") != std::string::npos)
    run.set_diverged(true);
}

// Formats 1 and 2 left the neurons to the router, and had a field for Magma alone.
void upgrade_parameter(v1::SavedParameter& saved, bool flattens) {
  const auto& shape = saved.shape();
  saved.set_neuron_size(saved.matrix_rows().empty() ? 1 : saved.cols());
  if (flattens && shape.size() > 2 && saved.matrix_rows_size() == 1 &&
      saved.matrix_rows(0) == shape[0]) {
    saved.set_neuron_size(shape[shape.size() - 1]);
    saved.set_neuron_group(shape[shape.size() - 2]);
  }
  if (saved.magma_scores().empty()) return;
  v1::SavedParameter::PerMatrix& scores = *saved.add_per_matrix();
  scores.set_kind("magma_scores");
  scores.mutable_numbers()->Swap(saved.mutable_magma_scores());
}

}  // namespace

void upgrade(v1::StoredRun& record) {
  if (record.format_version() >= kRecordFormatVersion) return;
  upgrade_from_0_1(record);
  upgrade_from_0_2(record);
  record.set_format_version(kRecordFormatVersion);
}

void upgrade(v1::Manifest& manifest) {
  if (manifest.format_version() >= 3) return;
  upgrade(*manifest.mutable_job());
  manifest.mutable_job()->set_rules_of("0.2");
  const bool flattens = !conventions_of(routing_settings(manifest.job()).dialect).routes_by_name;
  for (v1::SavedParameter& saved : *manifest.mutable_parameters())
    upgrade_parameter(saved, flattens);
}

}  // namespace muond
