#include "core/state/tensor_map.h"

#include <ATen/ops/tensor.h>

#include "core/base/require.h"
#include "core/optim/settings.h"

namespace muond {
namespace {

using Numbers = std::vector<std::int64_t>;

template <typename Number>
std::vector<Number> numbers_of(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.to(at::kCPU, c10::CppTypeToScalarType<Number>::value).contiguous();
  return {flat.const_data_ptr<Number>(), flat.const_data_ptr<Number>() + flat.numel()};
}

// The route, the columns, the number of dimensions, the shape, and each matrix's rows.
Numbers layout_of(const SavedParameter& p) {
  Numbers layout{static_cast<std::int64_t>(p.route), p.cols, std::ssize(p.shape)};
  layout.insert(layout.end(), p.shape.begin(), p.shape.end());
  layout.insert(layout.end(), p.matrix_rows.begin(), p.matrix_rows.end());
  return layout;
}

void read_layout(const Numbers& layout, SavedParameter& p) {
  require(layout.size() >= 3 && layout[0] >= 0 && layout[0] < std::ssize(kWords<Route>) &&
              layout[2] >= 0 && layout[2] <= std::ssize(layout) - 3,
          "layout/", p.name, " is damaged");
  p.route = static_cast<Route>(layout[0]);
  p.cols = layout[1];
  p.shape.assign(layout.begin() + 3, layout.begin() + 3 + layout[2]);
  p.matrix_rows.assign(layout.begin() + 3 + layout[2], layout.end());
}

}  // namespace

std::int64_t total_updates(const std::vector<SavedParameter>& parameters) {
  std::int64_t total = 0;
  for (const SavedParameter& p : parameters) total += p.shared.updates;
  return total;
}

TensorMap to_tensor_map(const SavedState& state, int rank, Dialect dialect) {
  TensorMap tensors;
  tensors[c10::str("share/", rank)] =
      at::tensor(Numbers{total_updates(state.parameters), averages_momentum(dialect) ? 1 : 0});
  for (const StateRows& own : state.rows) tensors[state.key_of(own)] = own.values;
  for (const SavedParameter& p : state.parameters) {
    tensors["updates/" + p.name] = at::tensor(Numbers{p.shared.updates});
    tensors["layout/" + p.name] = at::tensor(layout_of(p));
    if (!p.shared.magma_scores.empty())
      tensors["magma_scores/" + p.name] = at::tensor(p.shared.magma_scores);
  }
  return tensors;
}

std::vector<SavedParameter> from_tensor_map(const TensorMap& tensors,
                                            const std::vector<Parameter>& own, Dialect dialect,
                                            RowIndex& rows) {
  std::vector<Numbers> shares;
  std::map<std::string, SavedParameter> by_name;
  for (const Parameter& p : own) {
    if (tensors.contains("updates/" + p.spec.name)) by_name[p.spec.name] = saved_as(p, {});
  }
  for (const auto& [key, tensor] : tensors) {
    const std::string kind = key.substr(0, key.find('/'));
    if (kind == "share") {
      shares.push_back(numbers_of<std::int64_t>(tensor));
      require(shares.back().size() == 2, key, " is damaged");
      continue;
    }
    if (kind != "updates" && kind != "layout" && kind != "magma_scores") {
      require(kind == kMasterKind || kind == kMomentumKind || kind == kVarianceKind ||
                  kind == kNeuronVarianceKind,
              key, " is no part of an optimizer's state");
      require(tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble, key,
              " must be FP32, as it was saved");
      rows.add(key, tensor.sizes(),
               [flat = tensor.reshape(-1)](std::int64_t first, std::int64_t count) {
                 return flat.narrow(0, first, count);
               });
      continue;
    }
    const std::string name = key.substr(key.find('/') + 1);
    require(tensors.contains("updates/" + name), "the state lacks updates/", name);
    SavedParameter& p = by_name[name];
    p.name = name;
    if (kind == "updates") p.shared.updates = tensor.item<std::int64_t>();
    require(p.shared.updates >= 0, key, " is damaged");
    if (kind == "layout") read_layout(numbers_of<std::int64_t>(tensor), p);
    if (kind == "magma_scores") p.shared.magma_scores = numbers_of<float>(tensor);
  }
  std::vector<SavedParameter> parameters;
  parameters.reserve(by_name.size());
  for (auto& [name, p] : by_name) parameters.push_back(std::move(p));
  for (const Numbers& share : shares) {
    require(share[0] == shares.front()[0], "the state's shares are of different steps");
    require((share[1] == 1) == averages_momentum(dialect),
            "the state is of a preset that scales its momentum differently");
  }
  return parameters;
}

}  // namespace muond
