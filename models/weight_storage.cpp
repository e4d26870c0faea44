#include "models/weight_storage.h"

#include <ATen/core/functional.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

namespace muond {

std::vector<at::Tensor> allocate_weights(const Workload& workload, const SessionSettings& settings,
                                         at::TensorOptions options) {
  const std::vector<Parameter> parameters =
      route_parameters(workload.parameters(), settings.routing);
  const auto trains = [&](int index) { return parameters[index].route != Route::kFrozen; };
  const auto elements = [&](int index) {
    return c10::multiply_integers(parameters[index].spec.shape);
  };
  std::vector<at::Tensor> weights(parameters.size());
  const auto allocate = [&](const std::vector<int>& group) {
    const std::vector<std::int64_t> sizes = c10::fmap(group, elements);
    const at::Tensor all = at::empty({c10::sum_integers(sizes)}, options);
    for (std::size_t place = 0; const at::Tensor& flat : all.split_with_sizes(sizes)) {
      const int index = group[place++];
      weights[index] = flat.view(parameters[index].spec.shape).variable_data();
      weights[index].set_requires_grad(trains(index));
    }
    if (settings.memory.has_sharded_weights()) free_storage(all);
  };

  for (const std::vector<int>& group : workload.joined_parameters(options.device())) {
    if (std::ranges::all_of(group, trains) || std::ranges::none_of(group, trains)) allocate(group);
  }
  for (int index = 0; index < std::ssize(weights); ++index) {
    if (!weights[index].defined()) allocate({index});
  }
  return weights;
}

}  // namespace muond
