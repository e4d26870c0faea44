#pragma once

#include "models/workload.h"

namespace muond {

// A workload's weights, as the session writes them and as the model reads them. The two are one
// tensor, but for a parameter whose elements the optimizer reorders: the model then reads a copy.
class ModelWeights {
 public:
  // They have no values yet. Those that the workload wants joined share one storage, provided that
  // all of them train or none does. Sharded weights, and those that `rank` does not hold, come with
  // their storage freed.
  ModelWeights(const Workload& workload, const std::vector<Parameter>& parameters, bool is_sharded,
               const ExpertPlaces& places, int rank, at::TensorOptions options);

  [[nodiscard]] std::span<const at::Tensor> of_session() const { return of_session_; }
  [[nodiscard]] std::span<const at::Tensor> of_model() const { return of_model_; }
  // See Pass::is_joined.
  [[nodiscard]] std::span<const std::uint8_t> is_joined() const { return is_joined_; }

  // The session may have written its rows since the last `show`.
  void outdate();
  // Brings the copies among `stage` up to date, once the session holds that stage. With sharded
  // weights it frees the others.
  void show(std::span<const int> stage);
  // Puts a gradient of the model's weight into the session's order.
  void reorder_gradient(int parameter, at::Tensor& gradient) const;

 private:
  struct Copy {
    ElementOrder order;
    bool is_current = false;
  };

  bool is_sharded_;
  std::vector<at::Tensor> of_session_;
  std::vector<at::Tensor> of_model_;
  std::vector<std::uint8_t> is_joined_;
  // By parameter.
  std::map<int, Copy> copies_;
};

}  // namespace muond
