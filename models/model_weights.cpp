#include "models/model_weights.h"

#include <ATen/core/functional.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/accumulate.h>

#include "core/sharding/weight_publisher.h"

namespace muond {

ModelWeights::ModelWeights(const Workload& workload, const std::vector<Parameter>& parameters,
                           bool is_sharded, const ExpertPlaces& places, int rank,
                           at::TensorOptions options)
    : is_sharded_(is_sharded), of_model_(parameters.size()), is_joined_(parameters.size()) {
  const auto is_elsewhere = [&](int index) { return !places.holds(rank, index); };
  const auto trains = [&](int index) { return parameters[index].route != Route::kFrozen; };
  const auto is_copy = [&](int index) { return parameters[index].order.moves_elements(); };
  const auto elements = [&](int index) { return parameters[index].rows * parameters[index].cols; };
  const auto allocate = [&](const std::vector<int>& group, std::vector<at::Tensor>& weights) {
    const std::vector<std::int64_t> sizes = c10::fmap(group, elements);
    const at::Tensor all = at::empty({c10::sum_integers(sizes)}, options);
    for (std::size_t place = 0; const at::Tensor& flat : all.split_with_sizes(sizes)) {
      const int index = group[place++];
      weights[index] = flat.view(parameters[index].spec.shape).variable_data();
      weights[index].set_requires_grad(trains(index));
    }
    if (is_sharded) resize_storage(all, 0);
  };

  for (std::vector<int>& group : workload.joined_parameters(options.device())) {
    const bool is_alike = std::ranges::all_of(group, trains) || std::ranges::none_of(group, trains);
    if (!is_alike || std::ranges::any_of(group, is_copy)) continue;
    for (const int index : group) is_joined_[index] = 1;
    std::erase_if(group, is_elsewhere);
    if (!group.empty()) allocate(group, of_model_);
  }
  for (int index = 0; index < std::ssize(parameters); ++index) {
    if (is_elsewhere(index)) {
      // It never has memory, which even for a moment would leave a hole in the heap.
      of_model_[index] = at::empty({0}, options).set_requires_grad(trains(index));
      of_model_[index].unsafeGetTensorImpl()->set_sizes_contiguous(parameters[index].spec.shape);
    } else if (!of_model_[index].defined()) {
      allocate({index}, of_model_);
    }
  }
  of_session_ = of_model_;
  for (int index = 0; index < std::ssize(parameters); ++index) {
    if (!is_copy(index) || is_elsewhere(index)) continue;
    allocate({index}, of_session_);
    copies_[index].order = parameters[index].order;
  }
}

void ModelWeights::outdate() {
  for (auto& [index, copy] : copies_) copy.is_current = false;
}

void ModelWeights::show(std::span<const int> stage) {
  for (auto& [index, copy] : copies_) {
    // A graph may have saved the weight, and must not take this for a change.
    const at::Tensor weight = of_model_[index].variable_data();
    const bool is_read = std::ranges::count(stage, index) > 0;
    if (is_read && !copy.is_current) {
      if (is_sharded_) resize_storage(weight, weight.nbytes());
      copy.order.to_stored(of_session_[index].variable_data(), weight);
      copy.is_current = true;
    } else if (!is_read && is_sharded_ && copy.is_current) {
      resize_storage(weight, 0);
      copy.is_current = false;
    }
  }
}

void ModelWeights::reorder_gradient(int parameter, at::Tensor& gradient) const {
  const auto copy = copies_.find(parameter);
  if (copy == copies_.end() || !gradient.defined()) return;
  const at::Tensor stored = gradient.contiguous();
  gradient = at::empty_like(stored);
  copy->second.order.to_rows(stored, gradient);
}

}  // namespace muond
