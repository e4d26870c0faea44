#pragma once

#include "models/data/data_spec.h"
#include "models/data/safetensors.h"
#include "models/data/sample_order.h"

namespace muond {

// One task's samples for an exported model: named tensors, with the samples along the first
// dimension. Every batch is a pure function of the job.
class TensorDataset {
 public:
  struct Input {
    std::string name;
    // The type, as safetensors names it.
    std::string type;
    // The shape of one sample.
    std::vector<std::int64_t> shape;
  };

  // Throws kInvalid for a file that does not hold `inputs`, or cannot fill a batch.
  TensorDataset(const TaskSpec& task, const Batching& batching, const std::vector<Input>& inputs);

  // `index` counts micro-batches from the start of the run.
  [[nodiscard]] std::vector<at::Tensor> training_batch(std::int64_t index) const;
  // Where its samples are in the file, and a batch that repeats one of them.
  [[nodiscard]] std::vector<std::int64_t> places(std::int64_t index) const;
  [[nodiscard]] std::vector<at::Tensor> sample_batch(std::int64_t index, std::int64_t sample) const;

  // A batch, and its share of the validation samples. Since a batch has a fixed size, each sample
  // beyond the last full one is repeated to fill a batch of its own.
  [[nodiscard]] std::pair<std::vector<at::Tensor>, double> validation_batch(
      std::int64_t index) const;
  [[nodiscard]] std::int64_t validation_batches() const {
    return validation_.count / batch_size_ + validation_.count % batch_size_;
  }

  [[nodiscard]] std::int64_t epoch_samples() const { return training_.count; }
  void add_to_digest(Hasher& digest) const;

 private:
  struct Samples {
    std::vector<SafetensorsFile::Entry> tensors;
    std::int64_t first = 0;
    std::int64_t count = 0;
    Split split;
  };

  [[nodiscard]] std::vector<std::int64_t> chosen_for(std::int64_t index) const;
  Samples open(const std::string& key, const std::string& path, const std::vector<Input>& inputs);
  [[nodiscard]] static std::vector<at::Tensor> gather(const Samples& samples,
                                                      const std::vector<std::int64_t>& chosen);

  std::int64_t batch_size_;
  std::uint64_t seed_;
  std::vector<SafetensorsFile> files_;
  Samples training_;
  Samples validation_;
};

}  // namespace muond
