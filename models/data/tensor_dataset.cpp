#include "models/data/tensor_dataset.h"

#include <ATen/ops/empty.h>

#include <numeric>

#include "core/base/fail.h"
#include "core/optim/routing.h"

namespace muond {

TensorDataset::TensorDataset(const TaskSpec& task, const Batching& batching,
                             const std::vector<Input>& inputs)
    : batch_size_(batching.micro_batch_size), seed_(batching.seed) {
  const bool is_named = !task.name.empty();
  const std::string key = is_named ? "data.tasks" : "data.train";
  training_ = open(key, task.train, inputs);
  if (task.validation) {
    validation_ = open(is_named ? key : "data.validation", *task.validation, inputs);
  } else {
    const auto held =
        static_cast<std::int64_t>(static_cast<double>(training_.count) * task.validation_fraction);
    training_.split = {training_.count, held, task.holds_out_end};
    training_.count -= held;
    validation_ = {training_.tensors, training_.count, held, training_.split};
  }
  if (validation_.count == 0 && (task.validation || task.validation_fraction > 0)) {
    refuse_key("data", "there is not one sample to validate on beside {}", task.train);
  }
  if (training_.count < batching.batch_size) {
    refuse_key(key, "{} has {} samples to train on, but one batch takes {}", task.train,
               training_.count, batching.batch_size);
  }
}

TensorDataset::Samples TensorDataset::open(const std::string& key, const std::string& path,
                                           const std::vector<Input>& inputs) {
  const auto& entries = files_.emplace_back(key, path).entries();
  Samples samples;
  for (const Input& input : inputs) {
    const auto found = entries.find(input.name);
    if (found == entries.end()) {
      refuse_key(key, "{} has no tensor named {}, which `forward` takes", path, input.name);
    }
    const SafetensorsFile::Entry& entry = found->second;
    if (samples.tensors.empty() && !entry.shape.empty()) samples.count = entry.shape.front();
    std::vector<std::int64_t> shape = input.shape;
    shape.insert(shape.begin(), samples.count);
    if (entry.shape != shape || safetensors_type_name(entry.type) != input.type) {
      refuse_key(key, "{} in {} is {} {}, and should be {} {}", input.name, path,
                 safetensors_type_name(entry.type), shape_text(entry.shape), input.type,
                 shape_text(shape));
    }
    samples.tensors.push_back(entry);
  }
  return samples;
}

std::vector<at::Tensor> TensorDataset::gather(const Samples& samples,
                                              const std::vector<std::int64_t>& chosen) {
  std::vector<at::Tensor> batch;
  for (const SafetensorsFile::Entry& entry : samples.tensors) {
    std::vector<std::int64_t> shape = entry.shape;
    const std::int64_t bytes = entry.size / std::exchange(shape.front(), std::ssize(chosen));
    auto* next = static_cast<char*>(batch.emplace_back(at::empty(shape, entry.type)).data_ptr());
    for (const std::int64_t sample : chosen) {
      entry.file.read(entry.offset + samples.split.sample(samples.first + sample) * bytes,
                      std::span(next, bytes));
      next += bytes;
    }
  }
  return batch;
}

std::vector<std::int64_t> TensorDataset::chosen_for(std::int64_t index) const {
  std::vector<std::int64_t> chosen(batch_size_);
  for (std::int64_t position = index * batch_size_; std::int64_t& sample : chosen) {
    sample = sample_at(position++, training_.count, seed_);
  }
  return chosen;
}

std::vector<at::Tensor> TensorDataset::training_batch(std::int64_t index) const {
  return gather(training_, chosen_for(index));
}

std::vector<std::int64_t> TensorDataset::places(std::int64_t index) const {
  std::vector<std::int64_t> chosen = chosen_for(index);
  for (std::int64_t& sample : chosen) sample = training_.split.sample(sample);
  return chosen;
}

std::vector<at::Tensor> TensorDataset::sample_batch(std::int64_t index, std::int64_t sample) const {
  return gather(training_, std::vector(batch_size_, chosen_for(index).at(sample)));
}

std::pair<std::vector<at::Tensor>, double> TensorDataset::validation_batch(
    std::int64_t index) const {
  const std::int64_t full = validation_.count / batch_size_;
  std::vector<std::int64_t> chosen(batch_size_, full * batch_size_ + index - full);
  if (index < full) std::iota(chosen.begin(), chosen.end(), index * batch_size_);
  return {gather(validation_, chosen), static_cast<double>(index < full ? batch_size_ : 1) /
                                           static_cast<double>(validation_.count)};
}

void TensorDataset::add_to_digest(Hasher& digest) const {
  for (const SafetensorsFile& file : files_) file.file().add_to_digest(digest);
}

}  // namespace muond
