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
    to.mutable_magma_scores()->Assign(from.shared.magma_scores.begin(),
                                      from.shared.magma_scores.end());
  }
}

std::string Snapshot::fingerprint(const std::vector<std::int64_t>& row_hashes) const {
  std::vector<std::pair<std::string, std::int64_t>> others;
  for (const v1::SchedulerState& own : manifest.schedulers())
    others.emplace_back(own.group(), own.steps_taken());
  if (!buffers.empty()) others.emplace_back("buffers", hash64(buffers, 0));
  return muond::fingerprint(state.parameters, row_hashes, others);
}

std::vector<SavedParameter> saved_parameters(const v1::Manifest& manifest) {
  std::vector<SavedParameter> parameters;
  for (const v1::SavedParameter& from : manifest.parameters()) {
    parameters.push_back(
        {from.name(),
         {from.shape().begin(), from.shape().end()},
         parse_word<Route>(from.route()),
         from.cols(),
         {from.matrix_rows().begin(), from.matrix_rows().end()},
         {from.updates(), {from.magma_scores().begin(), from.magma_scores().end()}}});
  }
  return parameters;
}

}  // namespace muond
