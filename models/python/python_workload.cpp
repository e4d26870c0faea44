#include <ATen/core/functional.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <nlohmann/json.hpp>
#include <set>

#include "core/base/fail.h"
#include "core/base/stopwatch.h"
#include "core/kernels/staging.h"
#include "models/data/safetensors.h"
#include "models/data/token_dataset.h"
#include "models/python/interpreter.h"
#include "models/qk_clip.h"
#include "models/workloads.h"

namespace muond {
namespace {

using Numbers = std::vector<std::int64_t>;
using Texts = std::vector<std::string>;
using Tensors = std::vector<at::Tensor>;

// The parameters of the model that Python has last described.
std::vector<ParameterSpec> read_specs(const Reply& described) {
  std::vector<ParameterSpec> specs;
  for (std::int64_t index = 0; index < described.get<std::int64_t>("parameters"); ++index) {
    const Reply spec = call_python("parameter", {index});
    specs.push_back({
        .name = spec.get<std::string>("name"),
        .shape = spec.get<Numbers>("shape"),
        .role = parse_word<Role>(spec.get<std::string>("role")),
        .aliases = spec.get<Texts>("aliases"),
        .blocks = spec.get<Numbers>("blocks"),
        .frozen = spec.get<bool>("frozen"),
        .axes = {spec.get<Numbers>("stack"), spec.get<Numbers>("outputs"),
                 spec.get<Numbers>("inputs")},
        .is_interleaved = spec.get<bool>("is_interleaved"),
        .has_unclear_axes = spec.get<bool>("has_unclear_axes"),
        .is_inferred = spec.get<bool>("is_inferred"),
        .is_turned = spec.get<bool>("is_turned"),
        .head_size = spec.get<std::int64_t>("head_size"),
    });
  }
  return specs;
}

at::Tensor tensor_of(const std::string& bytes) {
  at::Tensor tensor = at::empty({std::ssize(bytes)}, at::kByte);
  bytes.copy(static_cast<char*>(tensor.data_ptr()), bytes.size());
  return tensor;
}

Tensors tensors_of(const TokenBatch& batch) {
  if (!batch.inputs.defined()) return {};
  if (batch.lengths.empty()) return {batch.inputs, batch.targets};
  return {batch.inputs, batch.targets, batch.positions()};
}

void copy_code(const Texts& files, const Texts& places, const fs::path& copy) {
  constexpr std::uintmax_t kMostBytes = 256 << 20;
  std::uintmax_t bytes = 0;
  for (const std::string& file : files) bytes += fs::file_size(file);
  if (bytes > kMostBytes) {
    refuse_key("model.entry",
               "its own modules take {} MiB, and a run copies at most {}; install "
               "the large ones as packages",
               bytes >> 20, kMostBytes >> 20);
  }
  make_directories(copy);
  for (std::size_t index = 0; index < files.size(); ++index) {
    const fs::path place = copy / places.at(index);
    make_directories(place.parent_path());
    copy_file_durably(files[index], place);
    sync_directory(place.parent_path());
  }
}

// The files that decide what `transformers` loads, in the order of their names.
std::vector<InputFile> open_model_folder(const fs::path& folder) {
  std::set<fs::path> paths;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (path.filename() == "config.json" || path.extension() == ".safetensors" ||
        path.filename().native().starts_with("pytorch_model"))
      paths.insert(path);
  }
  if (paths.size() < 2)
    refuse_key("model.from", "{} has no weights; `model.config` alone starts from random ones",
               folder.string());
  std::vector<InputFile> files;
  files.reserve(paths.size());
  for (const fs::path& path : paths) files.emplace_back("model.from", path);
  return files;
}

std::vector<InputFile> open_adapter_folder(const std::optional<fs::path>& folder) {
  if (!folder) return {};
  return {{"model.lora.from", *folder / "adapter_config.json"},
          {"model.lora.from", *folder / "adapter_model.safetensors"}};
}

std::string digest_of(const std::vector<InputFile>& files) {
  Hasher all;
  for (const InputFile& file : files) all.add(file.digest());
  return all.hex();
}

class PythonWorkload final : public Workload {
 public:
  explicit PythonWorkload(PythonSpec spec)
      : is_pretrained_(spec.from.has_value()),
        has_lora_(spec.has_lora),
        qk_clip_(spec.qk_clip),
        model_files_(spec.from ? open_model_folder(*spec.from) : std::vector<InputFile>()),
        adapter_files_(open_adapter_folder(spec.adapter)),
        has_copy_(fs::exists(spec.code)),
        built_(call_python(
            "build",
            {spec.job, has_copy_ ? c10::IValue(spec.code.string()) : c10::IValue(), spec.trains})),
        parameters_(read_specs(built_)) {
    for (std::int64_t index = 0; index < built_.get<std::int64_t>("stages"); ++index) {
      const auto read = call_python("stage", {index}).get<Numbers>("parameters");
      stages_.emplace_back(read.begin(), read.end());
    }
    if (const auto files = built_.get<Texts>("code_files"); spec.keeps_code && !files.empty())
      copy_code(files, built_.get<Texts>("code_places"), spec.code);
    if (!spec.tokens) return;
    spec.tokens->vocab_size = built_.get<std::int64_t>("vocab_size");
    names_format_ = !spec.tokens->format.empty();
    tokens_.emplace(*spec.tokens, spec.batching);
    const auto shares = [](const ConversationCounts& counts) {
      return counts.conversations > counts.sequences;
    };
    if (spec.trains && std::ranges::any_of(tokens_->conversations(), shares))
      call_python("check_packing");
  }

  [[nodiscard]] const std::vector<ParameterSpec>& parameters() const override {
    return parameters_;
  }
  [[nodiscard]] std::vector<std::vector<int>> stages() const override { return stages_; }

  [[nodiscard]] at::Tensor initial_values(int parameter, std::int64_t first,
                                          std::int64_t count) const override {
    return call_python("initial_values", {parameter, first, count}).get<at::Tensor>("values");
  }
  void drop_initial_values() const override { call_python("drop_initial_values"); }
  [[nodiscard]] std::vector<std::pair<std::string, at::Tensor>> initial_buffers() const override {
    std::vector<std::pair<std::string, at::Tensor>> buffers;
    const auto values = built_.get<Tensors>("buffers");
    for (const std::string& name : built_.get<Texts>("buffer_names"))
      buffers.emplace_back(name, values.at(buffers.size()));
    return buffers;
  }

  [[nodiscard]] bool runs_users_code() const override { return true; }
  [[nodiscard]] std::string why_batches_stay_whole() const override {
    return call_python("probe_loss").get<std::string>("why_batches_stay_whole");
  }
  [[nodiscard]] std::string disturb_outside_state(bool disturbs) const override {
    return call_python("disturb_outside_state", {disturbs}).get<std::string>("name");
  }
  [[nodiscard]] std::string model_config() const override {
    return built_.get<std::string>("model_config");
  }

  // Python starts its loading processes now, before the rank holds a lock that they would inherit.
  void load_code(at::Device /*device*/) const override { call_python("start_loaders"); }

  [[nodiscard]] std::string data_digest() const override {
    nlohmann::json sizes = nlohmann::json::array();
    for (const std::string& task : built_.get<Texts>("task_names")) {
      sizes.push_back(
          nlohmann::json::array({task, built_.get<Numbers>("train_samples")[sizes.size()],
                                 built_.get<Numbers>("validation_samples")[sizes.size()]}));
    }
    Hasher digest;
    digest.add(sizes.dump());
    if (has_streams()) digest.add(built_.get<std::string>("streams_digest"));
    for (const InputFile& file : model_files_) file.add_to_digest(digest);
    for (const InputFile& file : adapter_files_) file.add_to_digest(digest);
    if (tokens_) tokens_->add_to_digest(digest);
    return digest.hex();
  }

  [[nodiscard]] std::optional<SamplesDigest> digest_samples(std::int64_t most) const override {
    if (tokens_) return std::nullopt;
    const Reply found = call_python("digest_samples", {most});
    return SamplesDigest{found.get<std::int64_t>("count"), found.get<std::string>("digest")};
  }

  [[nodiscard]] std::optional<TaskData> task_data() const override {
    if (tokens_ || has_copy_) return std::nullopt;
    const Reply found = call_python("task_data");
    return TaskData{found.get<Texts>("own"), found.get<Texts>("elsewhere")};
  }

  [[nodiscard]] std::string base_digest() const override {
    return is_pretrained_ && has_lora_ ? digest_of(model_files_) : "";
  }

  [[nodiscard]] std::int64_t epoch_samples() const override {
    std::int64_t most = tokens_ ? tokens_->epoch_samples() : 0;
    for (const std::int64_t count : built_.get<Numbers>("train_samples"))
      most = std::max(most, count);
    return most;
  }
  [[nodiscard]] std::vector<ConversationCounts> conversations() const override {
    return tokens_ ? tokens_->conversations() : std::vector<ConversationCounts>();
  }

  void read_ahead(std::int64_t micro_batch) const override {
    if (tokens_) tokens_->read_ahead(micro_batch);
  }

  [[nodiscard]] PassResult train(Pass& pass) const override {
    return run(/*is_training=*/true, pass, &TokenDataset::training_batch);
  }

  [[nodiscard]] bool has_after_step() const override { return built_.get<bool>("has_after_step"); }
  void after_step(Pass& pass) const override {
    call_in(pass, "after_step", {pass.step.number, pass.step.lr_muon, pass.step.lr_adamw});
  }

  [[nodiscard]] bool has_streams() const override {
    return !built_.get<std::string>("streams_digest").empty();
  }
  [[nodiscard]] std::string save_streams(bool is_first_rank) const override {
    return std::string(
        bytes_of(call_python("save_streams", {is_first_rank}).get<at::Tensor>("saved")));
  }
  void load_streams(const std::string& saved, std::int64_t micro_batch) const override {
    call_python("load_streams", {tensor_of(saved), micro_batch});
  }

  [[nodiscard]] std::vector<Sample> samples(std::int64_t micro_batch) const override {
    const Reply found = call_python("list_samples", {micro_batch});
    const auto streams = found.get<Numbers>("streams");
    const auto indices = found.get<Numbers>("indices");
    const auto texts = found.get<Texts>("texts");
    std::vector<Sample> all;
    for (const std::string& task : found.get<Texts>("tasks")) {
      const std::size_t at = all.size();
      all.push_back({.source = task, .index = indices[at], .text = texts[at]});
      if (streams[at] >= 0) all.back().stream = streams[at];
    }
    return all;
  }

  [[nodiscard]] PassResult score_sample(Pass& pass, std::int64_t sample) const override {
    const StepState& step = pass.step;
    const TokenBatch batch = tokens_ ? tokens_->sample_batch(pass.index, sample) : TokenBatch();
    const Reply found =
        call_in(pass, "score_sample",
                {pass.index, sample, step.number, step.lr_muon, step.lr_adamw, tensors_of(batch)});
    return {found.get<at::Tensor>("loss"), found.get<double>("targets")};
  }

  [[nodiscard]] bool judges() const override { return built_.get<bool>("judges"); }
  [[nodiscard]] std::string take_collected() const override {
    return std::string(bytes_of(call_python("take_collected").get<at::Tensor>("collected")));
  }
  [[nodiscard]] Judgement judge(Pass& pass, const Texts& collected,
                                bool is_of_average) const override {
    const StepState& step = pass.step;
    const Reply found = call_in(
        pass, "judge",
        {step.number, step.lr_muon, step.lr_adamw, c10::fmap(collected, tensor_of), is_of_average});
    Judgement judgement;
    const auto numbers = found.get<std::vector<double>>("numbers");
    for (const std::string& name : found.get<Texts>("number_names"))
      judgement.numbers.emplace_back(name, numbers.at(judgement.numbers.size()));
    const auto texts = found.get<Texts>("texts");
    for (const std::string& name : found.get<Texts>("text_names"))
      judgement.texts.emplace_back(name, texts.at(judgement.texts.size()));
    return judgement;
  }

  [[nodiscard]] const TokenDataset* tokens() const override {
    return tokens_ ? &*tokens_ : nullptr;
  }
  [[nodiscard]] std::int64_t next_token(Pass& pass,
                                        std::span<const std::int64_t> tokens) const override {
    const at::Tensor given = at::tensor(at::IntArrayRef(tokens.data(), tokens.size()));
    return call_in(pass, "next_token", {given}).get<std::int64_t>("token");
  }

  void save_tokenizer(const std::string& folder) const override {
    if (!has_copy_) call_python("save_tokenizer", {folder});
  }

  [[nodiscard]] std::map<int, at::Tensor> row_factors(std::span<const PassResult> passes,
                                                      at::Device device,
                                                      Communicator& device_comm) const override {
    if (!qk_clip_) return {};
    const at::Tensor logits = largest_logits(passes, key_heads(), device, device_comm);
    const at::Tensor by_head = at::constant_pad_nd(qk_clip_factor(logits, *qk_clip_), {1, 0}, 1);
    std::map<int, at::Tensor> factors;
    const auto heads = built_.get<Tensors>("heads_by_row");
    for (const std::int64_t parameter : built_.get<Numbers>("clipped")) {
      factors.emplace(parameter,
                      by_head.index_select(0, send_to(device, heads.at(factors.size()))));
    }
    return factors;
  }

  [[nodiscard]] std::map<std::string, double> metrics(std::span<const PassResult> passes,
                                                      bool /*is_measured*/,
                                                      Communicator& host) const override {
    if (!qk_clip_) return {};
    return {{"max_attention_logit",
             largest_logits(passes, key_heads(), at::kCPU, host).max().item<double>()}};
  }

  [[nodiscard]] std::int64_t validation_batches() const override {
    return tokens_ ? tokens_->validation_batches() : built_.get<std::int64_t>("validation_batches");
  }
  [[nodiscard]] PassResult validate(Pass& pass) const override {
    return run(/*is_training=*/false, pass, &TokenDataset::validation_batch);
  }

  [[nodiscard]] std::vector<std::string> warnings() const override {
    std::vector<std::string> all;
    if (tokens_)
      all = tokens_->warnings(is_pretrained_ && built_.get<std::int64_t>("vocab_size") > 256 &&
                              !names_format_);
    for (const std::string& note : built_.get<Texts>("warnings")) all.push_back(note);
    return all;
  }

 private:
  [[nodiscard]] std::int64_t key_heads() const { return built_.get<std::int64_t>("key_heads"); }

  // For a call that uses the module.
  Reply call_in(Pass& pass, const std::string& name, std::vector<c10::IValue> arguments) const {
    if (!std::exchange(is_bound_, true)) {
      call_python("bind", {Tensors(pass.weights.begin(), pass.weights.end()),
                           Tensors(pass.step.buffers.begin(), pass.step.buffers.end())});
    }
    return call_python(name, std::move(arguments), &pass);
  }

  PassResult run(bool is_training, Pass& pass,
                 TokenBatch (TokenDataset::*read)(std::int64_t) const) const {
    const StepState& step = pass.step;
    const Stopwatch reading;
    const TokenBatch batch = tokens_ ? std::invoke(read, *tokens_, pass.index) : TokenBatch();
    const Tensors tokens = tensors_of(batch);
    const double data_ms = reading.milliseconds();

    const Reply found = call_in(pass, "run",
                                {pass.index, step.number, step.lr_muon, step.lr_adamw, is_training,
                                 !pass.sums.empty(), tokens});
    PassResult result{.loss = found.get<at::Tensor>("loss"),
                      .targets = found.get<double>("targets"),
                      .data_ms = data_ms + found.get<double>("data_ms")};
    const auto means = found.get<std::vector<double>>("scalar_means");
    const auto counts = found.get<std::vector<double>>("scalar_counts");
    for (std::size_t place = 0; const std::string& name : found.get<Texts>("scalar_names")) {
      result.scalars[name] = {means[place], counts[place]};
      ++place;
    }
    const auto values = found.get<Tensors>("buffer_values");
    for (std::size_t place = 0; const std::int64_t buffer : found.get<Numbers>("changed_buffers"))
      result.buffers[static_cast<int>(buffer)] = values.at(place++);
    if (qk_clip_) result.notes[kLargestLogits] = found.get<Tensors>("largest_logits").at(0);
    result.log_loss_of(batch.source);
    return result;
  }

  bool is_pretrained_;
  bool has_lora_;
  std::optional<double> qk_clip_;
  bool names_format_ = false;
  std::vector<InputFile> model_files_;
  std::vector<InputFile> adapter_files_;
  bool has_copy_;
  Reply built_;
  std::vector<ParameterSpec> parameters_;
  std::vector<std::vector<int>> stages_;
  std::optional<TokenDataset> tokens_;
  // Whether the module's tensors are the rank's own yet.
  mutable bool is_bound_ = false;
};

}  // namespace

std::unique_ptr<Workload> make_python_workload(PythonSpec spec) {
  return std::make_unique<PythonWorkload>(std::move(spec));
}

std::string transformers_digest(const fs::path& folder) {
  return digest_of(open_model_folder(folder));
}

std::vector<ParameterSpec> reordered_in_format_2(const std::string& job,
                                                 const std::string& model_config) {
  if (!is_python_process()) return {};
  return read_specs(call_python("describe_as_in_format_2", {job, model_config}));
}

void export_through_transformers(const TransformersExport& how, const fs::path& folder) {
  call_python("export", {how.job, how.model_config, how.dtype, how.max_shard_bytes, how.adapter,
                         how.reads_base, folder.string()});
}

}  // namespace muond
