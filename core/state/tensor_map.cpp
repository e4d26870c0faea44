#include "core/state/tensor_map.h"

#include <ATen/ops/tensor.h>

#include "core/base/join_words.h"
#include "core/base/require.h"
#include "core/optim/conventions.h"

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
  p.order = {};
  p.scales_as_transposed = false;
}

// The interleaved axis, the order of the axes, and the interleaved runs.
Numbers order_of(const SavedParameter& p) {
  Numbers order{p.order.interleaved_axis};
  order.insert(order.end(), p.order.axes.begin(), p.order.axes.end());
  order.insert(order.end(), p.order.interleaved.begin(), p.order.interleaved.end());
  return order;
}

// The order is only compared with the model's, so it needs no check.
void read_order(const Numbers& order, SavedParameter& p) {
  require(order.size() > p.shape.size(), "order/", p.name, " is damaged");
  const auto runs = order.begin() + 1 + std::ssize(p.shape);
  p.order = {p.shape, {order.begin() + 1, runs}, order[0], {runs, order.end()}};
}

void add_rows(const std::string& key, const at::Tensor& tensor, RowIndex& rows) {
  rows.add(key, tensor.sizes(),
           [flat = tensor.reshape(-1)](std::int64_t first, std::int64_t count) {
             return flat.narrow(0, first, count);
           });
  require(tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble, key,
          " must be FP32, as it was saved");
}

}  // namespace

std::int64_t total_updates(const std::vector<SavedParameter>& parameters) {
  std::int64_t total = 0;
  for (const SavedParameter& p : parameters) total += p.shared.updates;
  return total;
}

TensorMap to_tensor_map(const SavedState& state, int rank, Dialect dialect) {
  TensorMap tensors;
  tensors[join_words("share/", rank)] = at::tensor(
      Numbers{total_updates(state.parameters), conventions_of(dialect).averages_momentum ? 1 : 0});
  for (const StateRows& rows : state.rows) tensors[state.key_of(rows)] = rows.values;
  for (const SavedParameter& p : state.parameters) {
    tensors["updates/" + p.name] = at::tensor(Numbers{p.shared.updates});
    tensors["layout/" + p.name] = at::tensor(layout_of(p));
    if (p.order.moves_elements()) tensors["order/" + p.name] = at::tensor(order_of(p));
    if (p.scales_as_transposed) tensors["scaling/" + p.name] = at::tensor(Numbers{1});
    for (const auto& [kind, numbers] : p.shared.per_matrix)
      tensors[kind + "/" + p.name] = at::tensor(numbers);
  }
  return tensors;
}

std::vector<SavedParameter> from_tensor_map(const TensorMap& tensors,
                                            const std::vector<Parameter>& model,
                                            const OptimizerSettings& settings, RowIndex& rows) {
  std::vector<Numbers> shares;
  std::map<std::string, SavedParameter> by_name;
  for (const Parameter& p : model) {
    if (tensors.contains("updates/" + p.spec.name)) by_name[p.spec.name] = saved_as(p, {});
  }
  // "layout/NAME" sorts before "order/NAME" and "scaling/NAME", which complete it.
  for (const auto& [key, tensor] : tensors) {
    const std::string kind = key.substr(0, key.find('/'));
    const std::string name = key.substr(key.find('/') + 1);
    if (kind == "share") {
      shares.push_back(numbers_of<std::int64_t>(tensor));
      require(shares.back().size() == 2, key, " is damaged");
    } else if (tensor.dim() == 2) {
      add_rows(key, tensor, rows);
    } else {
      require(tensors.contains("updates/" + name), key,
              " is no part of an optimizer's state, or the state lacks updates/", name);
      SavedParameter& p = by_name[name];
      p.name = name;
      if (kind == "updates") {
        p.shared.updates = tensor.item<std::int64_t>();
        require(p.shared.updates >= 0, key, " is damaged");
      } else if (kind == "layout") {
        read_layout(numbers_of<std::int64_t>(tensor), p);
      } else if (kind == "order") {
        read_order(numbers_of<std::int64_t>(tensor), p);
      } else if (kind == "scaling") {
        p.scales_as_transposed = true;
      } else {
        p.shared.per_matrix[kind] = numbers_of<float>(tensor);
      }
    }
  }
  std::vector<SavedParameter> parameters;
  parameters.reserve(by_name.size());
  for (auto& [name, p] : by_name) parameters.push_back(std::move(p));
  for (const Numbers& share : shares) {
    require(share[0] == shares.front()[0], "the state's shares are of different steps");
    require((share[1] == 1) == conventions_of(settings.dialect).averages_momentum,
            "the state is of a preset that scales its momentum differently");
  }
  return parameters;
}

}  // namespace muond
