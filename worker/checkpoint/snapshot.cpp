#include "worker/checkpoint/snapshot.h"

#include "core/base/hash.h"
#include "core/state/fingerprint.h"

namespace muond {

Snapshot::Snapshot(v1::Manifest position, SavedState saved)
    : manifest(std::move(position)), state(std::move(saved)) {
  for (const SavedParameter& from : state.parameters) {
    v1::SavedParameter& to = *manifest.add_parameters();
    to.set_name(from.name);
    to.mutable_shape()->Assign(from.shape.begin(), from.shape.end());
    to.set_route(word_of(from.route));
    to.set_cols(from.cols);
    to.mutable_matrix_rows()->Assign(from.matrix_rows.begin(), from.matrix_rows.end());
    to.set_updates(from.shared.updates);
    for (const auto& [kind, numbers] : from.shared.per_matrix) {
      v1::SavedParameter::PerMatrix& entry = *to.add_per_matrix();
      entry.set_kind(kind);
      entry.mutable_numbers()->Assign(numbers.begin(), numbers.end());
    }
    write_order(from.order, to);
    to.set_neuron_size(from.neuron_size);
    to.set_neuron_group(from.neuron_group);
    to.set_scales_as_transposed(from.scales_as_transposed);
  }
}

std::string Snapshot::fingerprint(const std::vector<std::int64_t>& row_hashes) const {
  std::vector<std::pair<std::string, std::int64_t>> others;
  for (const v1::SchedulerState& scheduler : manifest.schedulers())
    others.emplace_back(scheduler.group(), scheduler.steps_taken());
  if (!buffers.empty()) others.emplace_back("buffers", hash64(buffers, 0));
  return muond::fingerprint(state.parameters, row_hashes, others);
}

std::vector<SavedParameter> saved_parameters(const v1::Manifest& manifest) {
  std::vector<SavedParameter> parameters;
  for (const v1::SavedParameter& from : manifest.parameters()) {
    SavedParameter& to = parameters.emplace_back();
    to.name = from.name();
    to.shape.assign(from.shape().begin(), from.shape().end());
    to.route = parse_word<Route>(from.route());
    to.cols = from.cols();
    if (!from.axes().empty()) {
      to.order = {to.shape,
                  {from.axes().begin(), from.axes().end()},
                  from.interleaved_axis(),
                  {from.interleaved().begin(), from.interleaved().end()}};
    }
    to.matrix_rows.assign(from.matrix_rows().begin(), from.matrix_rows().end());
    to.neuron_size = from.neuron_size();
    to.neuron_group = from.neuron_group();
    to.scales_as_transposed = from.scales_as_transposed();
    to.shared.updates = from.updates();
    for (const v1::SavedParameter::PerMatrix& entry : from.per_matrix())
      to.shared.per_matrix[entry.kind()].assign(entry.numbers().begin(), entry.numbers().end());
  }
  return parameters;
}

void write_order(const ElementOrder& order, v1::SavedParameter& saved) {
  saved.mutable_axes()->Assign(order.axes.begin(), order.axes.end());
  saved.mutable_interleaved()->Assign(order.interleaved.begin(), order.interleaved.end());
  saved.set_interleaved_axis(order.interleaved_axis);
}

}  // namespace muond
