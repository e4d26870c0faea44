#pragma once

#include "models/data/safetensors.h"
#include "models/workload.h"

namespace muond {

// A module's buffers, such as BatchNorm's running statistics. Every rank holds all of them.
class Buffers {
 public:
  Buffers(const std::vector<std::pair<std::string, at::Tensor>>& initial, at::Device device);

  [[nodiscard]] std::span<const at::Tensor> values() const { return values_; }

  // Collective. Each becomes the mean, in their order, of what a step's micro-batches left in it.
  // One that holds no real numbers takes the first micro-batch's value.
  void end_step(std::span<const PassResult> own_results, std::int64_t first_micro_batch,
                int micro_batches, Communicator& comm);

  // A safetensors file, or nothing if there are no buffers.
  [[nodiscard]] std::string save() const;
  // Takes those that the file has under the same name, shape and type.
  void load(const SafetensorsFile& file);

 private:
  std::vector<NamedShape> layout_;
  std::vector<at::Tensor> values_;
};

}  // namespace muond
