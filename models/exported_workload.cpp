#include <ATen/Version.h>
#include <torch/csrc/inductor/aoti_runner/model_container_runner.h>
#include <torch/headeronly/version.h>

#include <nlohmann/json.hpp>

#include "core/base/fail.h"
#include "core/base/stopwatch.h"
#include "models/data/input_file.h"
#include "models/data/tensor_dataset.h"
#include "models/whole_pass.h"

// A PyTorch module, as `muond.export` compiled it. docs/models.md describes the folder.
namespace muond {
namespace {

using Json = nlohmann::json;

constexpr int kExportFormatVersion = 1;

// One compiled function of the parameters and a batch. It is loaded on first use, so never in a
// plan.
class Program {
 public:
  Program(fs::path library, std::string device)
      : library_(std::move(library)), device_(std::move(device)) {
    if (!fs::is_regular_file(library_))
      fail(ErrorKind::kInvalid, "model.from: {} is missing", library_.string());
  }

  [[nodiscard]] std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs,
                                            const std::string& data) const {
    if (!runner_) {
      runner_ = torch::inductor::getAOTIModelRunnerRegistry().at(device_)(
          library_, 1, inputs.front().device().str(), library_.parent_path(),
          /*run_single_threaded=*/false);
    }
    try {
      return runner_->run(inputs);
    } catch (const std::exception& error) {
      const std::string_view message = error.what();
      fail(ErrorKind::kInvalid,
           "the exported model failed on a batch from {}; is an index or a label out of range? {}",
           data, message.substr(0, message.find('\n')));
    }
  }

 private:
  fs::path library_;
  std::string device_;
  mutable std::unique_ptr<torch::inductor::AOTIModelContainerRunner> runner_;
};

struct Task {
  v1::Task given;
  TensorDataset data;
  // Returns the mean loss, and then the gradients of the parameters that `gradients` lists.
  Program training;
  std::vector<int> gradients;
  // Returns the mean loss first.
  Program validation;
};

void check_compatible(const Json& about, const v1::Job& job) {
  const auto require = [&](const char* key, const std::string& here) {
    if (about.at(key) == here) return;
    fail(ErrorKind::kInvalid,
         "model.from: {} was exported for {} {}, and here it is {}; export it again on this host, "
         "with the module on the job's device",
         job.model().from(), key, about.at(key).get<std::string>(), here);
  };
  if (about.at("format_version") > kExportFormatVersion) {
    fail(ErrorKind::kInvalid, "model.from: {} has a newer format than this muond knows",
         job.model().from());
  }
  require("torch", TORCH_VERSION);
  require("device", job.resources().device());
  require("cpu_capability", at::get_cpu_capability());
}

ParameterSpec spec_of(const Json& parameter, bool use_roles) {
  static const std::map<std::string, Role> roles{{"undeclared", Role::kUndeclared},
                                                 {"hidden", Role::kHidden},
                                                 {"convolution", Role::kConvolution},
                                                 {"embedding", Role::kEmbedding},
                                                 {"head", Role::kHead},
                                                 {"norm", Role::kNorm},
                                                 {"bias", Role::kBias}};
  return {.name = parameter.at("name"),
          .shape = parameter.at("shape"),
          .role = use_roles ? roles.at(parameter.at("role")) : Role::kUndeclared,
          .aliases = parameter.at("aliases"),
          .frozen = parameter.at("frozen")};
}

// A job with one task may give its files without naming it.
std::vector<v1::Task> tasks_of(const v1::Data& data, const Json& exported) {
  if (!data.tasks().empty()) return {data.tasks().begin(), data.tasks().end()};
  if (exported.size() != 1)
    fail(ErrorKind::kInvalid, "data: the model has {} tasks; give each its files in data.tasks",
         exported.size());
  v1::Task task;
  task.set_name(exported.begin().key());
  task.set_train(data.train(0));
  if (!data.validation().empty()) task.set_validation(data.validation(0));
  task.set_weight(1);
  return {task};
}

class ExportedWorkload final : public Workload {
 public:
  explicit ExportedWorkload(const v1::Job& job)
      : job_(job),
        folder_(job.model().from()),
        weights_(open_safetensors("model.from", folder_ / "weights.safetensors")) {
    const Json about = Json::parse(read_file(folder_ / "muond.json"));
    check_compatible(about, job);
    // DeePMD-kit's rules know only names and shapes.
    const bool use_roles = job.training().muon().preset() != "deepmd";
    for (const Json& parameter : about.at("parameters")) {
      const ParameterSpec& spec = parameters_.emplace_back(spec_of(parameter, use_roles));
      const auto stored = weights_.entries().find(spec.name);
      if (stored == weights_.entries().end() || stored->second.shape != spec.shape) {
        fail(ErrorKind::kInvalid, "model.from: weights.safetensors has no {} of shape {}",
             spec.name, shape_text(spec.shape));
      }
    }
    const Json& exported = about.at("tasks");
    for (const v1::Task& task : tasks_of(job.data(), exported)) {
      if (!exported.contains(task.name())) {
        fail(ErrorKind::kInvalid, "data.tasks: the model has no task {}; one that it has is {}",
             task.name(), exported.begin().key());
      }
      const Json& own = exported.at(task.name());
      std::vector<TensorDataset::Input> inputs;
      for (const Json& input : own.at("inputs"))
        inputs.push_back({input.at("name"), input.at("dtype"), input.at("shape")});
      const auto program = [&](const char* key) {
        return Program(folder_ / own.at(key).get<std::string>(), job.resources().device());
      };
      tasks_.push_back({task, TensorDataset(job, task, inputs), program("training"),
                        own.at("gradients"), program("validation")});
    }
    code_digest_ = about.at("code_digest");
  }

  [[nodiscard]] const std::vector<ParameterSpec>& parameters() const override {
    return parameters_;
  }

  [[nodiscard]] at::Tensor initial_values(int parameter, std::int64_t first,
                                          std::int64_t count) const override {
    return SafetensorsFile::read(weights_.entries().at(parameters_[parameter].name), first, count);
  }

  [[nodiscard]] std::string data_digest() const override {
    Hasher digest;
    add_file_to_digest(weights_.bytes(), digest.add(code_digest_));
    for (const Task& task : tasks_) task.data.add_to_digest(digest);
    return digest.hex();
  }

  [[nodiscard]] std::int64_t targets_per_step() const override {
    return job_.training().batch_size();
  }

  [[nodiscard]] std::unique_ptr<Pass> training_pass(std::int64_t index,
                                                    std::span<const at::Tensor> weights,
                                                    bool /*measure_logits*/) const override {
    std::vector<at::Tensor> gradients(weights.size());
    Pass::Figures figures;
    const auto add = [](at::Tensor& sum, const at::Tensor& term) {
      sum = sum.defined() ? sum.add(term) : term;
    };
    for (int number = 0; const Task& task : tasks_) {
      const Stopwatch reading;
      const std::vector<at::Tensor> inputs = arguments(weights, task.data.training_batch(index));
      figures.data_ms += reading.milliseconds();
      seed_dropout(weights.front().device(), job_.training().seed(), index, number++);
      const std::vector<at::Tensor> outputs = task.training.run(inputs, task.given.train());

      const double samples = task.given.weight() * job_.training().micro_batch_size();
      add(figures.loss, outputs.front().mul(samples));
      for (std::size_t output = 1; const int parameter : task.gradients) {
        const at::Tensor& gradient = outputs.at(output++);
        if (weights[parameter].requires_grad())
          add(gradients[parameter], gradient.mul(samples / job_.training().batch_size()));
      }
    }
    return std::make_unique<WholePass>(std::move(gradients), figures);
  }

  [[nodiscard]] std::int64_t validation_batches() const override {
    std::int64_t batches = 0;
    for (const Task& task : tasks_) batches += task.data.validation_batches();
    return batches;
  }

  [[nodiscard]] std::unique_ptr<Pass> validation_pass(
      std::int64_t index, std::span<const at::Tensor> weights) const override {
    auto task = tasks_.begin();
    for (; index >= task->data.validation_batches(); ++task)
      index -= task->data.validation_batches();
    seed_dropout(weights.front().device(), job_.training().seed(), -1 - index,
                 task - tasks_.begin());
    const auto [batch, share] = task->data.validation_batch(index);
    const at::Tensor loss =
        task->validation
            .run(arguments(weights, batch),
                 task->given.has_validation() ? task->given.validation() : task->given.train())
            .front()
            .to(at::kDouble)
            .mul(task->given.weight() * share);
    return std::make_unique<WholePass>(std::vector<at::Tensor>(), Pass::Figures{loss});
  }

 private:
  static std::vector<at::Tensor> arguments(std::span<const at::Tensor> weights,
                                           const std::vector<at::Tensor>& batch) {
    std::vector<at::Tensor> all;
    for (const at::Tensor& weight : weights) all.push_back(weight.detach());
    for (const at::Tensor& input : batch) all.push_back(input.to(weights.front().device()));
    return all;
  }

  v1::Job job_;
  fs::path folder_;
  SafetensorsFile weights_;
  std::string code_digest_;
  std::vector<ParameterSpec> parameters_;
  std::vector<Task> tasks_;
};

}  // namespace

std::unique_ptr<Workload> make_exported_workload(const v1::Job& job) {
  try {
    return std::make_unique<ExportedWorkload>(job);
  } catch (const Json::exception& error) {
    fail(ErrorKind::kInvalid, "model.from: muond.json in {} is damaged: {}", job.model().from(),
         error.what());
  }
}

}  // namespace muond
