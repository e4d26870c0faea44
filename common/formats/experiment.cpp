#include "common/formats/experiment.h"

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <map>

#include "common/formats/text_file.h"
#include "core/base/fail.h"
#include "core/base/hash.h"

namespace muond {
namespace {

using google::protobuf::util::MessageDifferencer;

v1::Job experiment_of(v1::Job job) {
  job.clear_name();
  job.clear_priority();
  job.clear_labels();
  job.clear_checkpoint();
  job.clear_resources();
  job.clear_report_to();
  job.mutable_training()->clear_eval_every();
  job.mutable_training()->clear_stats_every();
  job.mutable_training()->clear_best();
  job.mutable_training()->clear_stop_after_evaluations();
  job.mutable_training()->clear_samples();
  job.mutable_data()->clear_prompts();
  job.mutable_training()->clear_kernels();
  job.mutable_training()->clear_profile_steps();
  job.mutable_training()->clear_activation_checkpointing();
  job.mutable_training()->clear_optimizer_cpu_offload();
  job.mutable_data()->clear_workers();
  job.mutable_model()->clear_python();
  job.mutable_data()->clear_python();
  // Files may move. Their digest tells whether they are the same.
  job.mutable_model()->clear_from();
  if (job.model().has_lora()) job.mutable_model()->mutable_lora()->clear_from();
  job.mutable_model()->clear_hub_name();
  job.mutable_model()->clear_revision();
  job.mutable_data()->clear_tokenizer();
  job.mutable_data()->clear_chat_template();
  job.mutable_data()->clear_tokenized();
  job.mutable_data()->clear_downloads();
  job.mutable_data()->clear_date();
  job.mutable_data()->clear_train();
  job.mutable_data()->clear_validation();
  for (v1::Source& source : *job.mutable_data()->mutable_mixture()) {
    source.clear_train();
    source.clear_validation();
  }
  for (v1::Task& task : *job.mutable_data()->mutable_tasks()) {
    task.clear_train();
    task.clear_validation();
  }
  return job;
}

}  // namespace

void set_peak_rates(v1::Run& run) {
  const v1::Training& training = run.job().training();
  if (training.has_muon()) run.set_peak_lr_muon(training.muon().lr());
  if (training.has_adamw()) run.set_peak_lr_adamw(training.adamw().lr() / adamw_divisor(training));
}

bool same_experiment(const v1::Job& a, const v1::Job& b) {
  return MessageDifferencer::Equals(experiment_of(a), experiment_of(b));
}

bool continues_experiment(const v1::Job& earlier, const v1::Job& later) {
  MessageDifferencer differencer;
  differencer.set_scope(MessageDifferencer::PARTIAL);
  // A partial comparison passes over a list's entries that only the later job has. The digest of
  // the data and the checkpoint's parameters tell of those in every list but these two.
  return earlier.training().routes_size() == later.training().routes_size() &&
         earlier.data().skipped_samples_size() == later.data().skipped_samples_size() &&
         differencer.Compare(experiment_of(earlier), experiment_of(later));
}

std::vector<std::string> changed_model_keys(const v1::Model& a, v1::Model b) {
  if (a.lora().has_from() && b.lora().has_from()) b.mutable_lora()->set_from(a.lora().from());
  // A change of the last that matters also changes a parameter's shape, which is refused anyway.
  constexpr std::array kHarmless{"from",
                                 "hub_name",
                                 "revision",
                                 "python",
                                 "bos_token_id",
                                 "eos_token_id",
                                 "max_position_embeddings"};
  std::vector<std::string> keys;
  for (int index = 0; index < v1::Model::descriptor()->field_count(); ++index) {
    const auto* field = v1::Model::descriptor()->field(index);
    const std::string name(field->name());
    if (std::ranges::count(kHarmless, name) == 0 &&
        !MessageDifferencer().CompareWithFields(a, b, {field}, {field})) {
      keys.push_back("model." + name);
    }
  }
  return keys;
}

void write_inputs(const fs::path& path, const v1::Inputs& inputs) {
  const std::string bytes = inputs.SerializeAsString();
  replace_file(path, bytes + Hasher().add(bytes).hex());
}

v1::Inputs read_inputs(const fs::path& path) {
  constexpr std::size_t kChecksumDigits = 32;
  v1::Inputs inputs;
  if (!fs::exists(path)) return inputs;
  const std::string whole = read_file(path);
  const std::string bytes = whole.substr(0, whole.size() - kChecksumDigits);
  if (whole != bytes + Hasher().add(bytes).hex() || !inputs.ParseFromString(bytes)) {
    fail(ErrorKind::kDamaged, "{} is damaged; remove it to go on with the files as they are now",
         path.string());
  }
  return inputs;
}

std::optional<std::string> changed_input(const v1::Inputs& recorded, const v1::Inputs& now) {
  if (recorded.samples().count() > 0 && now.has_samples() &&
      recorded.samples().digest() != now.samples().digest())
    return "model.entry gives other samples, or gives them in another order";
  if (recorded.files().empty()) return std::nullopt;
  using Files = std::vector<const v1::Inputs::File*>;
  std::map<std::string, std::pair<Files, Files>> by_key;
  for (const auto& file : recorded.files()) by_key[file.key()].first.push_back(&file);
  for (const auto& file : now.files()) by_key[file.key()].second.push_back(&file);
  for (const auto& [key, files] : by_key) {
    const auto& [old_files, new_files] = files;
    if (old_files.size() != new_files.size())
      return fmt::format("{} has {} files, and had {}", key, new_files.size(), old_files.size());
    const auto differs = std::ranges::mismatch(old_files, new_files, {}, &v1::Inputs::File::digest,
                                               &v1::Inputs::File::digest)
                             .in2;
    if (differs != new_files.end())
      return as_utf8(fmt::format("{} ({}) has other contents", (*differs)->path(), key));
  }
  return std::nullopt;
}

v1::Inputs inputs_under(const v1::Inputs& inputs,
                        const std::function<bool(const std::string&)>& keeps) {
  v1::Inputs kept;
  for (const v1::Inputs::File& file : inputs.files()) {
    if (keeps(file.key())) *kept.add_files() = file;
  }
  if (inputs.has_samples() && keeps("model.entry")) *kept.mutable_samples() = inputs.samples();
  return kept;
}

}  // namespace muond
