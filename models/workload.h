#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <span>

#include "core/comm/communicator.h"
#include "core/optim/routing.h"
#include "core/sharding/expert_places.h"
#include "models/data/data_spec.h"
#include "models/data/sample.h"

namespace muond {

class InputFile;
class TokenDataset;
namespace ops {
struct SelfCheck;
}

// What all passes of a step share. In validation it is that of the step before.
struct StepState {
  // From 1; 0 in a validation before any training.
  std::int64_t number = 0;
  double lr_muon = 0;
  double lr_adamw = 0;
  // A measured step may take longer, to report more.
  bool is_measured = false;
  // The module's buffers as the step began, in the order of `initial_buffers`. Passes only read
  // them.
  std::span<const at::Tensor> buffers;
};

// The ranks that share a mixture's experts, as one pass sees them. They all walk through the stages
// together, and each multiplies the others' tokens by its own experts.
class ExpertGroup {
 public:
  virtual ~ExpertGroup() = default;

  [[nodiscard]] virtual const ExpertPlaces& places() const = 0;
  // Its ranks are the places.
  [[nodiscard]] virtual Communicator& comm() = 0;
  // As Pass::sums, for the lane that the rank at `place` runs.
  [[nodiscard]] virtual std::span<at::Tensor> sums_of(int place) = 0;
  // The pass adds no more to those sums of the current stage's experts.
  virtual void finish_sums(int place) = 0;
};

// One batch's way through the model, as the model sees it. The model announces each stage before
// it reads that stage's weights: forward in order, and then in training backward in reverse. It may
// leave stages out, and one with a single stage need announce nothing.
class Pass {
 public:
  virtual ~Pass() = default;

  virtual void forward(int stage) = 0;
  // The gradients of the later stages must be in their sums by now.
  virtual void backward(int stage) = 0;

  // A model with a single stage may say that the pass adds no more to a parameter's sum, which can
  // then start to travel.
  virtual void finish_gradient(int parameter) = 0;

  // The sum may keep `gradient`, and write to it.
  void add_gradient(int parameter, const at::Tensor& gradient) const;

  // A micro-batch's number from the start of the run, or a validation batch's.
  std::int64_t index = 0;
  StepState step;
  // Weights that do not require a gradient get none.
  std::span<const at::Tensor> weights;
  // By parameter: the lane's FP32 sum, undefined until it has a term. A model adds the gradient of
  // its summed loss, and the step divides once, by all of its targets. Empty in validation,
  // and in a rehearsal, which stops after the forward pass.
  std::span<at::Tensor> sums;
  // By parameter: whether it lies with the rest of one of `joined_parameters` that this rank holds.
  std::span<const std::uint8_t> is_joined;
  // Null unless experts lie across ranks. The weights of other ranks' experts have no memory.
  ExpertGroup* group = nullptr;
};

// What a pass found.
struct PassResult {
  // The sum over the batch's targets, still on the device, and how many targets there were. A model
  // without a loss leaves both as they are.
  at::Tensor loss;
  double targets = 0;
  // The host's time in making the batch.
  double data_ms = 0;
  // Whatever the workload's own `row_factors` and `metrics` want to see.
  std::map<std::string, at::Tensor> notes;
  // What the model logged, by name: a mean, and the count of targets that it is over.
  std::map<std::string, std::pair<double, double>> scalars;
  // By number: the buffers that the pass left with other values.
  std::map<int, at::Tensor> buffers;
  // The pass's own.
  std::int64_t index = 0;

  // Logs the loss as that of a mixture's source, unless `source` is empty.
  void log_loss_of(const std::string& source);
  // Moves the tensors to the host, which may read them once it has waited for the device.
  void fetch_later();
};

// The tokens that each expert of one layer had in a step, on all ranks.
struct ExpertLoads {
  // The parameter.
  int router = 0;
  std::vector<std::int64_t> counts;
};

// What a task's `evaluate` gave, by name.
struct Judgement {
  std::vector<std::pair<std::string, double>> numbers;
  std::vector<std::pair<std::string, std::string>> texts;
};

// A model together with its data. Every result is a pure function of its spec and the arguments,
// never of the rank. It holds no weights, so making one allocates nothing of the model's size.
class Workload {
 public:
  virtual ~Workload() = default;

  [[nodiscard]] virtual const std::vector<ParameterSpec>& parameters() const = 0;
  // The parameters that each stage reads. Default: one stage, with all of them.
  [[nodiscard]] virtual std::vector<std::vector<int>> stages() const;

  // Matrices of one stage that the model multiplies faster on this device if they lie one after the
  // other, in this order.
  [[nodiscard]] virtual std::vector<std::vector<int>> joined_parameters(
      at::Device /*device*/) const {
    return {};
  }
  // For a model whose experts may lie across ranks, by parameter: its expert, or -1.
  [[nodiscard]] virtual std::vector<int> experts() const { return {}; }
  // Takes this rank's part in its group's pass, without a batch of its own.
  virtual void serve_experts(Pass& /*pass*/) const {}
  // The elements that a micro-batch's training pass sends to its experts. As many come back.
  [[nodiscard]] virtual std::int64_t routed_elements() const { return 0; }
  // Adds the model's own kernels to the check.
  virtual void check_kernels(ops::SelfCheck& /*check*/, at::ScalarType /*weight_type*/) const {}

  // Elements `first` to `first + count` of a parameter before training, as FP32 on the CPU.
  [[nodiscard]] virtual at::Tensor initial_values(int parameter, std::int64_t first,
                                                  std::int64_t count) const = 0;
  // Under LoRA on a pretrained model: a digest of that model's files, from which the parameters
  // that it freezes can be read again. Otherwise empty.
  [[nodiscard]] virtual std::string base_digest() const { return {}; }
  // No call of `initial_values` follows.
  virtual void drop_initial_values() const {}

  // The tensors beside the weights that passes may change, with their names, on the CPU.
  [[nodiscard]] virtual std::vector<std::pair<std::string, at::Tensor>> initial_buffers() const {
    return {};
  }
  // Code of the user's may log scalars, and may break the rule that results are pure functions.
  [[nodiscard]] virtual bool runs_users_code() const { return false; }
  // Runs the loss on a few samples. Empty if it is a mean over independent ones.
  [[nodiscard]] virtual std::string why_batches_stay_whole() const { return {}; }
  // Until the next call, passes see other values in those tensors outside the model that have
  // changed since the first call. Returns the name of one, if there are any.
  [[nodiscard]] virtual std::string disturb_outside_state(bool /*disturbs*/) const { return {}; }
  // What an export needs beside the weights, as text for the checkpoint.
  [[nodiscard]] virtual std::string model_config() const { return {}; }

  // Writes the tokenizer that a task has for its export, if it has one.
  virtual void save_tokenizer(const std::string& /*folder*/) const {}

  // A safetensors file of the model's tensors that training leaves as they are, or null.
  [[nodiscard]] virtual const InputFile* buffers() const { return nullptr; }
  // Loads any compiled code now, so that replacing its files later cannot change the run.
  virtual void load_code(at::Device /*device*/) const {}

  // A digest of the data, and of any weights that the run starts from.
  [[nodiscard]] virtual std::string data_digest() const = 0;
  // For a task, whose samples are in no file that muond reads. It loads `most` of them, or for 0 as
  // many as a few seconds allow. The count is 0 if they differ from one reading to the next.
  struct SamplesDigest {
    std::int64_t count = 0;
    std::string digest;
  };
  [[nodiscard]] virtual std::optional<SamplesDigest> digest_samples(std::int64_t /*most*/) const {
    return std::nullopt;
  }

  // What a new task has been seen to read. stored_run.proto describes the two lists.
  struct TaskData {
    std::vector<std::string> own;
    std::vector<std::string> elsewhere;
  };
  [[nodiscard]] virtual std::optional<TaskData> task_data() const { return std::nullopt; }

  // The training samples of one epoch; with several tasks, of the largest. 0 without data.
  [[nodiscard]] virtual std::int64_t epoch_samples() const { return 0; }
  [[nodiscard]] virtual std::vector<ConversationCounts> conversations() const { return {}; }

  [[nodiscard]] virtual PassResult train(Pass& pass) const = 0;

  // A task's own work after each update, on every rank. It may write to frozen weights and to the
  // step's buffers.
  [[nodiscard]] virtual bool has_after_step() const { return false; }
  virtual void after_step(Pass& /*pass*/) const {}

  // Where a task's streams stand. A rank saves those of its own lanes, and loads what all ranks
  // have saved, joined in their order.
  [[nodiscard]] virtual bool has_streams() const { return false; }
  [[nodiscard]] virtual std::string save_streams(bool /*is_first_rank*/) const { return {}; }
  virtual void load_streams(const std::string& /*saved*/, std::int64_t /*micro_batch*/) const {}

  // The samples of a training micro-batch, and the loss of one of them alone and without dropout.
  // A language model's are those of its `tokens`.
  [[nodiscard]] virtual std::vector<Sample> samples(std::int64_t /*micro_batch*/) const {
    return {};
  }
  [[nodiscard]] virtual PassResult score_sample(Pass& pass, std::int64_t sample) const;

  // The host has time, and `train` is likely to be asked for this micro-batch next.
  virtual void read_ahead(std::int64_t /*micro_batch*/) const {}

  // These two are collective, take the results of this rank's passes in a step, and give the same
  // on all ranks. The first comes before the update and does not wait for the device: by parameter,
  // a factor for each row, applied after the update. The second comes after it: metrics, by name.
  [[nodiscard]] virtual std::map<int, at::Tensor> row_factors(
      std::span<const PassResult> /*passes*/, at::Device /*device*/,
      Communicator& /*device_comm*/) const {
    return {};
  }
  [[nodiscard]] virtual std::map<std::string, double> metrics(
      std::span<const PassResult> /*passes*/, bool /*is_measured*/, Communicator& /*host*/) const {
    return {};
  }

  // Collective, after the update. `balance` may then write to the step's buffers.
  [[nodiscard]] virtual std::vector<ExpertLoads> expert_loads(
      std::span<const PassResult> /*passes*/, Communicator& /*host*/) const {
    return {};
  }
  virtual void balance(const std::vector<ExpertLoads>& /*loads*/, const StepState& /*step*/) const {
  }

  [[nodiscard]] virtual std::int64_t validation_batches() const { return 0; }
  [[nodiscard]] virtual PassResult validate(Pass& pass) const;
  // For a task with an `evaluate`: what this rank's validation passes have collected, and then on
  // one rank the result for all ranks' collections.
  [[nodiscard]] virtual bool judges() const { return false; }
  [[nodiscard]] virtual std::string take_collected() const { return {}; }
  [[nodiscard]] virtual Judgement judge(Pass& /*pass*/,
                                        const std::vector<std::string>& /*collected*/,
                                        bool /*is_of_average*/) const {
    return {};
  }

  // For a language model: its data, and the likeliest token to follow these.
  [[nodiscard]] virtual const TokenDataset* tokens() const { return nullptr; }
  [[nodiscard]] virtual std::int64_t next_token(Pass& pass,
                                                std::span<const std::int64_t> tokens) const;

  // What looks like a mistake in the job, but may be meant.
  [[nodiscard]] virtual std::vector<std::string> warnings() const { return {}; }

  // What a training pass holds at its peak, beside the weights and their FP32 gradients.
  [[nodiscard]] virtual std::int64_t activation_bytes(at::ScalarType /*weight_type*/,
                                                      bool /*on_gpu*/, bool /*is_measured*/) const {
    return 0;
  }
  // Whether BF16 holds every initial value exactly.
  [[nodiscard]] virtual bool starts_in_bf16() const { return false; }
  // The matmuls of one micro-batch's training pass, or 0 if they are not known.
  [[nodiscard]] virtual double flops(std::span<const at::Tensor> /*weights*/) const { return 0; }
};

// Makes the random numbers that follow, on `device`, a function of the other three arguments alone.
void seed_dropout(at::Device device, std::uint64_t seed, std::int64_t micro_batch,
                  std::int64_t stage);

}  // namespace muond
