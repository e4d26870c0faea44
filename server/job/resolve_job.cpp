#include "server/job/resolve_job.h"

#include <algorithm>
#include <set>

#include "common/formats/data_position.h"
#include "common/formats/experiment.h"
#include "common/formats/model_kind.h"
#include "core/base/fail.h"
#include "models/families/family.h"
#include "server/job/deepmd_blocks.h"
#include "server/job/model_folder.h"
#include "server/job/resolve_decoder.h"
#include "server/job/resolve_evaluation.h"
#include "server/job/resolve_optimizer.h"
#include "server/job/resolve_python.h"
#include "server/schema/binder.h"

namespace muond {
namespace {

constexpr int kUsualMicroBatch = 8;

void resolve_length(v1::Training& training, const Origins& origins) {
  if (training.has_steps() && training.has_epochs())
    origins.refuse("training.epochs", "stands beside training.steps; keep one");
  if (training.has_epochs()) training.set_steps(kMostSteps);
  if (!training.has_steps())
    origins.refuse("training.steps",
                   "is missing. Optimizer steps in all; or give training.epochs.");
}

void check_tokenizer_keys(const v1::Data& data, const Origins& origins) {
  if (data.has_tokenizer() && data.has_format())
    origins.refuse("data.format", "is for files that need no data.tokenizer; keep one");
  for (const auto& [key, is_given] :
       {std::pair{"data.chat_template", data.has_chat_template()},
        std::pair{"data.text_field", data.has_text_field()},
        std::pair{"data.date", data.has_date()}, std::pair{"data.bos", data.has_bos()}}) {
    if (is_given && !data.has_tokenizer()) origins.refuse(key, "needs data.tokenizer");
  }
}

void check_sources(const v1::Data& data, const Origins& origins) {
  std::set<std::string> names;
  for (int index = 0; const v1::Source& source : data.mixture()) {
    const std::string key = fmt::format("data.mixture[{}].", index++);
    if (!source.validation().empty() && data.validation_fraction() > 0)
      origins.refuse("data.validation_fraction", "stands beside {}validation; keep one", key);
    if (!source.has_name()) continue;
    const std::string& name = source.name();
    const auto fits = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; };
    if (name.empty() || name.size() > 40 || !std::ranges::all_of(name, fits))
      origins.refuse(key + "name", "takes up to 40 letters, digits, _ and -");
    if (!names.insert(name).second) origins.refuse(key + "name", "is that of an earlier source");
  }
}

void resolve_batches(v1::Training& training, const Origins& origins) {
  if (!training.has_batch_size()) {
    origins.refuse("training.batch_size", "is missing. Sequences per step, over all ranks.");
  }
  if (!training.has_micro_batch_size()) {
    int size = kUsualMicroBatch;
    while (training.batch_size() % size != 0) --size;
    training.set_micro_batch_size(size);
  }
  if (training.batch_size() % training.micro_batch_size() != 0) {
    origins.refuse("training.micro_batch_size", "{} does not divide batch_size ({})",
                   training.micro_batch_size(), training.batch_size());
  }
  const int micro_batches = training.batch_size() / training.micro_batch_size();
  if (!training.has_lanes()) training.set_lanes(micro_batches);
  if (training.lanes() > micro_batches) {
    origins.refuse("training.lanes", "{} is more than the {} micro-batches of a step",
                   training.lanes(), micro_batches);
  }
}

void check_data(const v1::Job& job, const Origins& origins) {
  const v1::Data& data = job.data();
  const bool exported = job.model().type() == "exported";
  const auto given =
      std::array{!data.train().empty(), !data.mixture().empty(), !data.tasks().empty()};
  if (std::ranges::count(given, true) == 0)
    origins.refuse("data.train", "is missing. The files to train on.");
  if (std::ranges::count(given, true) > 1)
    origins.refuse("data", "takes only one of train, mixture and tasks");
  if (!data.validation().empty() && data.validation_fraction() > 0) {
    origins.refuse("data.validation_fraction", "stands beside data.validation; keep one");
  }
  if (!exported) {
    check_tokenizer_keys(data, origins);
    check_sources(data, origins);
    if (!data.tasks().empty())
      origins.refuse("data.tasks", "is for an exported model; use data.mixture");
    if (!data.has_sequence_length())
      origins.refuse("data.sequence_length", "is missing. Tokens per sequence.");
    return;
  }
  if (!data.mixture().empty() || data.has_sequence_length() || data.has_format() ||
      data.has_tokenizer() || data.has_loss_on() || data.has_packing()) {
    origins.refuse("data",
                   "an exported model takes no mixture, format or sequence_length, and no "
                   "tokenizer, loss_on or packing");
  }
  if (data.train_size() > 1 || data.validation_size() > (data.tasks().empty() ? 1 : 0)) {
    origins.refuse("data", "an exported model takes one train and one validation file per task");
  }
}

void resolve_workload(v1::Job& job, const Origins& origins) {
  const std::string& type = job.model().type();
  const bool is_built_in = find_family(type) != nullptr;
  const bool is_python = kind_of(job.model()).runs_in_python;
  if (is_python) resolve_python(job, origins);
  if (type != "python" && job.data().has_workers())
    origins.refuse("data.workers", "is for a `python` model; the others read their files directly");
  if (!is_built_in && !is_python && !job.model().has_from()) {
    origins.refuse("model.from", "is missing, and a model of type {} has nothing else", type);
  }
  if (!kind_of(job.model()).is_language_model && job.training().muon().has_qk_clip()) {
    origins.refuse("training.muon.qk_clip",
                   "needs a built-in model or `type: transformers`, whose attention it can see");
  }
  if (job.model().has_lora() && job.training().muon().has_qk_clip())
    origins.refuse("training.muon.qk_clip", "would scale weights that model.lora freezes");
  if (job.model().has_lora() && !job.model().lora().has_from() && job.training().muon().hyperball())
    origins.refuse("training.muon.hyperball",
                   "cannot go with model.lora, whose second factors start at zero");
  if (type == "replay") {
    if (job.has_data()) origins.refuse("data", "a replay model reads no data; remove this block");
    if (job.training().has_epochs())
      origins.refuse("training.epochs", "a replay model has no samples; give training.steps");
    return;
  }
  if (type == "exported" && job.training().precision() != "fp32") {
    origins.refuse("training.precision",
                   "an exported model computes as it was exported; remove this key");
  }
  if (type != "python") check_data(job, origins);
  if (is_built_in) resolve_decoder(job, origins);
  resolve_batches(*job.mutable_training(), origins);
}

void check_memory_keys(const v1::Job& job, const Origins& origins) {
  const v1::Training& training = job.training();
  if (training.optimizer_cpu_offload() && training.has_muon()) {
    origins.refuse(
        "training.optimizer_cpu_offload",
        "cannot go with `training.optimizer: muon`, whose state Newton-Schulz needs on the GPU");
  }
  if (training.optimizer_cpu_offload() && job.resources().device() != "cuda") {
    origins.refuse("training.optimizer_cpu_offload",
                   "needs `resources.device: cuda`, and this job's device is cpu");
  }
  const bool sharded = job.resources().weights() != "replicated";
  if (!kind_of(job.model()).has_layers && (sharded || training.activation_checkpointing())) {
    origins.refuse(
        sharded ? "resources.weights" : "training.activation_checkpointing",
        "works layer by layer, so it needs a built-in model, or `type: python` or `transformers`");
  }
  if (sharded && training.lanes() * training.micro_batch_size() != training.batch_size()) {
    origins.refuse("resources.weights",
                   "{} needs one micro-batch per lane; remove training.lanes, or set it to {}",
                   job.resources().weights(), training.batch_size() / training.micro_batch_size());
  }
}

// A fork has its own by now, which follow its parent's steps.
void resolve_skips(v1::Job& job, const Origins& origins) {
  const auto ranges = steps_to_skip(job.data(), origins);
  if (ranges.empty() || !job.data().skipped_samples().empty()) return;
  if (ranges.back().first > job.training().steps())
    origins.refuse("data.skip_steps", "has {}, which is after the last step", ranges.back().first);
  set_skipped_samples(*job.mutable_data(), job, {});
}

void check_ranks(const v1::Resources& resources, const Origins& origins) {
  if (resources.min_ranks() > resources.ranks()) {
    origins.refuse("resources.min_ranks", "{} is above resources.ranks ({})", resources.min_ranks(),
                   resources.ranks());
  }
}

void check_expert_ranks(const v1::Job& job, const Origins& origins) {
  const char* key = "resources.expert_ranks";
  const int group = job.resources().expert_ranks();
  if (group <= 1) return;
  if (!kind_of(job.model()).is_built_in || routed_experts(job.model()) == 0) {
    origins.refuse(
        key,
        "needs a built-in mixture, `qwen3_moe` or `deepseek_v3`, and this model's type is `{}`",
        job.model().type());
  }
  if (job.resources().ranks() % group != 0)
    origins.refuse(key, "{} does not divide resources.ranks ({})", group, job.resources().ranks());
  if (job.model().lora().dropout() > 0) {
    origins.refuse(
        key,
        "cannot go with model.lora.dropout, whose draws would depend on where the experts lie");
  }
}

std::vector<std::string> notes_on(const v1::Job& job) {
  std::vector<std::string> notes;
  if (job.learning_rate().has_scale_by_worker()) {
    notes.emplace_back(
        "learning_rate.scale_by_worker has no effect: the batch is global, so the rate never "
        "depends on the rank count");
  }
  if (job.training().has_muon() && job.training().optimizer() == "adamw") {
    notes.emplace_back("training.muon has no effect, since training.optimizer is adamw");
  }
  if (const v1::Muon& muon = job.training().muon();
      muon.enable_gram() && (muon.has_ns_steps() || muon.has_ns_coefficients()) &&
      muon.ns_coefficients().string_value() != "two_stage") {
    notes.emplace_back(
        "training.muon.enable_gram replaces ns_coefficients and ns_steps with five Polar Express "
        "steps on every matrix that is not square, and under `dion` on all");
  }
  return notes;
}

}  // namespace

std::vector<std::pair<std::int64_t, std::int64_t>> steps_to_skip(const v1::Data& data,
                                                                 const Origins& origins) {
  try {
    return steps_to_skip(data);
  } catch (const Error& error) {
    fail(ErrorKind::kInvalid, "{}: {}", origins.place_of(error.key()), error.what());
  }
}

ResolvedJob resolve_job(WrittenJob written, bool has_gpus) {
  std::vector<std::string> notes = notes_on(written.job);
  v1::Job& job = written.job;
  Origins& origins = written.origins;
  resolve_length(*job.mutable_training(), origins);
  translate_deepmd_blocks(written);
  resolve_optimizer(*job.mutable_training(), origins);
  read_model_folder(written);
  if (job.has_model())
    fill_defaults(*job.mutable_model(), "model", std::string(job.model().type()), origins);
  fill_defaults(job, "", std::string(job.training().muon().preset()), origins);
  const bool leaves_micro_batch = !job.training().has_micro_batch_size();
  const bool names_lanes = job.training().has_lanes();
  resolve_workload(job, origins);
  const bool probes_loss = leaves_micro_batch && job.model().has_entry() &&
                           !has_rules_of_0_2(job) &&
                           job.training().micro_batch_size() < job.training().batch_size();
  const bool device_was_auto = job.resources().device() == "auto";
  if (device_was_auto) job.mutable_resources()->set_device(has_gpus ? "cuda" : "cpu");
  keep_one_decay_length(*job.mutable_training());
  if (const v1::Model& model = job.model();
      model.type() == "llama" && model.hidden_size() % model.num_attention_heads() != 0) {
    notes.push_back(fmt::format(
        "`transformers` will not load this model's export: a llama's num_attention_heads ({}) must "
        "divide its hidden_size ({}) there, and a mistral's need not",
        model.num_attention_heads(), model.hidden_size()));
  }
  resolve_evaluation(job, origins);
  resolve_skips(job, origins);
  check_ranks(job.resources(), origins);
  check_expert_ranks(job, origins);
  check_memory_keys(job, origins);
  return {std::move(job),  std::move(origins), std::move(notes),
          device_was_auto, probes_loss,        names_lanes};
}

}  // namespace muond
