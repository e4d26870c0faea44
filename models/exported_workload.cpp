#include <ATen/Version.h>
#include <torch/csrc/inductor/aoti_runner/model_container_runner.h>
#include <torch/headeronly/version.h>

#include "core/base/fail.h"
#include "core/base/parts.h"
#include "core/base/stopwatch.h"
#include "core/optim/checks.h"
#include "models/data/json_input.h"
#include "models/data/tensor_dataset.h"
#include "models/workloads.h"

// docs/reference/formats.md describes the folder.
namespace muond {
namespace {

using Json = nlohmann::json;

constexpr int kExportFormatVersion = 3;

// One compiled function of the parameters and a batch. A plan never loads it.
class Program {
 public:
  Program(fs::path library, std::string device)
      : library_(std::move(library)), device_(std::move(device)) {
    if (!fs::is_regular_file(library_))
      refuse_key("model.from", "{} is missing", library_.string());
  }

  void load(at::Device device) const {
    if (runner_) return;
    // The compiled code names this library, which a wheel keeps where no search would find it.
    load_library(
        folder_of_library(reinterpret_cast<const void*>(&at::get_cpu_capability)) + "libtorch.so",
        "an exported model needs the whole of LibTorch");
    runner_ = torch::inductor::getAOTIModelRunnerRegistry().at(device_)(
        library_, 1, device.str(), library_.parent_path(), /*run_single_threaded=*/false);
  }

  [[nodiscard]] std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs,
                                            const std::string& data) const {
    load(inputs.front().device());
    try {
      return runner_->run(inputs);
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const std::exception& error) {
      // The compiled code prints its cause, and returns only that it has failed.
      const std::string_view message = error.what();
      fail(
          ErrorKind::kInvalid,
          "the exported model failed on a batch from {}, and `muonctl logs` shows what it said: {}",
          data, message.substr(0, message.find('\n')));
    }
  }

 private:
  fs::path library_;
  std::string device_;
  mutable std::unique_ptr<torch::inductor::AOTIModelContainerRunner> runner_;
};

struct Task {
  TaskSpec given;
  TensorDataset data;
  // Returns the mean loss, and then the gradients of the parameters that `gradients` lists.
  Program training;
  std::vector<int> gradients;
  // Returns the mean loss first.
  Program validation;
  // Both return the summed loss in place of the mean, and last the count of its targets.
  bool counts;
};

void check_compatible(const Json& about, const ExportedSpec& spec) {
  const auto require = [&](const char* key, const std::string& here) {
    if (about.at(key) == here) return;
    refuse_key("model.from",
               "{} was exported for {} {}, and here it is {}; export it again on this host, "
               "with the module on the job's device",
               spec.folder.string(), key, about.at(key).get<std::string>(), here);
  };
  if (about.at("format_version") > kExportFormatVersion) {
    refuse_key("model.from", "{} has a newer format than this muond knows", spec.folder.string());
  }
  require("torch", TORCH_VERSION);
  require("device", spec.device);
  require("cpu_capability", at::get_cpu_capability());
}

// Formats 1 and 2 have only the first five keys.
ParameterSpec spec_of(const Json& parameter) {
  using Numbers = std::vector<std::int64_t>;
  const auto numbers = [&](const char* key) { return parameter.value(key, Numbers()); };
  return {.name = parameter.at("name"),
          .shape = parameter.at("shape"),
          .role = parse_word<Role>(parameter.at("role").get<std::string>()),
          .aliases = parameter.at("aliases"),
          .blocks = numbers("blocks"),
          .frozen = parameter.at("frozen"),
          .axes = {numbers("stack"), numbers("outputs"), numbers("inputs")},
          .is_interleaved = parameter.value("is_interleaved", false),
          .is_inferred = parameter.value("is_inferred", true),
          .is_turned = parameter.value("is_turned", false),
          .head_size = parameter.value("head_size", std::int64_t{0})};
}

// A job with one task may give its files without naming it.
const Json& find_task(const TaskSpec& task, const Json& exported) {
  if (task.name.empty()) {
    if (exported.size() == 1) return exported.front();
    refuse_key("data", "the model has {} tasks; give each its files in data.tasks",
               exported.size());
  }
  if (exported.contains(task.name)) return exported.at(task.name);
  refuse_key("data.tasks", "the model has no task {}; one that it has is {}", task.name,
             exported.begin().key());
}

class ExportedWorkload final : public Workload {
 public:
  explicit ExportedWorkload(const ExportedSpec& spec)
      : batching_(spec.batching),
        folder_(spec.folder),
        weights_("model.from", folder_ / "weights.safetensors") {
    const Json about = read_json_input("model.from", folder_ / "muond.json");
    check_compatible(about, spec);
    for (const Json& parameter : about.at("parameters")) {
      const ParameterSpec& described = parameters_.emplace_back(spec_of(parameter));
      const auto stored = weights_.entries().find(described.name);
      if (stored == weights_.entries().end() || stored->second.shape != described.shape) {
        refuse_key("model.from", "weights.safetensors has no {} of shape {}", described.name,
                   shape_text(described.shape));
      }
    }
    check_specs(parameters_);
    for (const TaskSpec& task : spec.tasks) {
      const Json& exported = find_task(task, about.at("tasks"));
      if (exported.value("joins_samples", false) &&
          batching_.batch_size > batching_.micro_batch_size) {
        refuse_key(
            "training.batch_size",
            "is above the {} samples that the model was exported for, and its loss is no "
            "mean over independent samples. Export it for the whole batch; or if it is a mean "
            "under a mask, let it return (sum, count)",
            batching_.micro_batch_size);
      }
      std::vector<TensorDataset::Input> inputs;
      for (const Json& input : exported.at("inputs"))
        inputs.push_back({input.at("name"), input.at("dtype"), input.at("shape")});
      const auto program = [&](const char* key) {
        return Program(folder_ / exported.at(key).get<std::string>(), spec.device);
      };
      tasks_.push_back({task, TensorDataset(task, batching_, inputs), program("training"),
                        exported.at("gradients"), program("validation"),
                        exported.value("counts", false)});
    }
    code_digest_ = about.at("code_digest");
    if (about.contains("buffers"))
      buffers_.emplace("model.from", folder_ / about.at("buffers").get<std::string>());
  }

  [[nodiscard]] const std::vector<ParameterSpec>& parameters() const override {
    return parameters_;
  }

  [[nodiscard]] at::Tensor initial_values(int parameter, std::int64_t first,
                                          std::int64_t count) const override {
    return SafetensorsFile::read(weights_.entries().at(parameters_[parameter].name), first, count);
  }

  [[nodiscard]] const InputFile* buffers() const override {
    return buffers_ ? &buffers_->file() : nullptr;
  }

  void load_code(at::Device device) const override {
    for (const Task& task : tasks_) {
      task.training.load(device);
      task.validation.load(device);
    }
  }

  [[nodiscard]] std::string data_digest() const override {
    Hasher digest;
    weights_.file().add_to_digest(digest.add(code_digest_));
    for (const Task& task : tasks_) task.data.add_to_digest(digest);
    return digest.hex();
  }

  [[nodiscard]] std::int64_t epoch_samples() const override {
    std::int64_t most = 0;
    for (const Task& task : tasks_) most = std::max(most, task.data.epoch_samples());
    return most;
  }

  [[nodiscard]] PassResult train(Pass& pass) const override {
    const std::int64_t index = pass.index;
    const std::span<const at::Tensor> weights = pass.weights;
    std::vector<at::Tensor> gradients(weights.size());
    PassResult result{.targets = static_cast<double>(batching_.micro_batch_size)};
    const auto add = [](at::Tensor& sum, const at::Tensor& term) {
      sum = sum.defined() ? sum.add(term) : term;
    };
    for (int number = 0; const Task& task : tasks_) {
      const Stopwatch reading;
      const std::vector<at::Tensor> inputs = arguments(weights, task.data.training_batch(index));
      result.data_ms += reading.milliseconds();
      seed_dropout(weights.front().device(), batching_.seed, index, number++);
      const std::vector<at::Tensor> outputs = task.training.run(inputs, task.given.train);

      // Only a model's one task may count its own targets.
      if (task.counts) result.targets = outputs.back().item<double>();
      const double samples = task.given.weight * (task.counts ? 1 : result.targets);
      add(result.loss, outputs.front().mul(samples));
      for (std::size_t output = 1; const int parameter : task.gradients) {
        const at::Tensor& gradient = outputs.at(output++);
        if (weights[parameter].requires_grad()) add(gradients[parameter], gradient.mul(samples));
      }
    }
    for (int parameter = 0; parameter < std::ssize(gradients); ++parameter) {
      if (gradients[parameter].defined()) pass.add_gradient(parameter, gradients[parameter]);
    }
    return result;
  }

  [[nodiscard]] std::vector<Sample> samples(std::int64_t micro_batch) const override {
    std::vector<Sample> all;
    for (const Task& task : tasks_) {
      for (const std::int64_t place : task.data.places(micro_batch))
        all.push_back({.source = task.given.name, .file = task.given.train, .index = place});
    }
    return all;
  }

  [[nodiscard]] PassResult score_sample(Pass& pass, std::int64_t sample) const override {
    const std::int64_t size = batching_.micro_batch_size;
    const Task& task = tasks_.at(sample / size);
    seed_dropout(pass.weights.front().device(), batching_.seed, pass.index, sample / size);
    const std::vector<at::Tensor> outputs = task.validation.run(
        arguments(pass.weights, task.data.sample_batch(pass.index, sample % size)),
        task.given.train);
    const at::Tensor loss = outputs.front().mul(task.given.weight);
    if (!task.counts) return {loss, 1};
    return {loss.div(size), outputs.back().item<double>() / static_cast<double>(size)};
  }

  [[nodiscard]] std::int64_t validation_batches() const override {
    std::int64_t batches = 0;
    for (const Task& task : tasks_) batches += task.data.validation_batches();
    return batches;
  }

  [[nodiscard]] PassResult validate(Pass& pass) const override {
    std::int64_t index = pass.index;
    const std::span<const at::Tensor> weights = pass.weights;
    auto task = tasks_.begin();
    for (; index >= task->data.validation_batches(); ++task)
      index -= task->data.validation_batches();
    seed_dropout(weights.front().device(), batching_.seed, -1 - index, task - tasks_.begin());
    const auto [batch, share] = task->data.validation_batch(index);
    const std::vector<at::Tensor> outputs = task->validation.run(
        arguments(weights, batch), task->given.validation.value_or(task->given.train));
    const at::Tensor loss = outputs.front().to(at::kDouble).mul(task->given.weight * share);
    if (task->counts) return {loss, share * outputs.back().item<double>()};
    // The counts add up to 1, so the result is the weighted sum of the tasks' mean losses.
    const auto validated = std::ranges::count_if(
        tasks_, [](const Task& other) { return other.data.validation_batches() > 0; });
    return {loss, share / static_cast<double>(validated)};
  }

 private:
  static std::vector<at::Tensor> arguments(std::span<const at::Tensor> weights,
                                           const std::vector<at::Tensor>& batch) {
    std::vector<at::Tensor> all;
    for (const at::Tensor& weight : weights) all.push_back(weight.detach());
    for (const at::Tensor& input : batch) all.push_back(input.to(weights.front().device()));
    return all;
  }

  Batching batching_;
  fs::path folder_;
  SafetensorsFile weights_;
  std::optional<SafetensorsFile> buffers_;
  std::string code_digest_;
  std::vector<ParameterSpec> parameters_;
  std::vector<Task> tasks_;
};

}  // namespace

std::unique_ptr<Workload> make_exported_workload(const ExportedSpec& spec) {
  try {
    return std::make_unique<ExportedWorkload>(spec);
  } catch (const Json::exception& error) {
    refuse_key("model.from", "muond.json in {} is damaged: {}", spec.folder.string(), error.what());
  }
}

}  // namespace muond
