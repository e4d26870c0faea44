#include "worker/checkpoint/snapshot.h"

#include <map>

#include "core/base/hash.h"
#include "models/data/safetensors.h"

namespace muond {
namespace {

// A row's 128-bit hash is added as four 32-bit parts, so that the sums cannot overflow.
constexpr std::size_t kParts = 4;

}  // namespace

Snapshot take_snapshot(const ShardedOptimizer& optimizer, v1::Manifest position) {
  Snapshot snapshot{std::move(position), optimizer.state().rows(optimizer.plan())};
  for (StateRows& rows : snapshot.rows) {
    rows.values = rows.values.to(at::device(at::kCPU), /*non_blocking=*/false, /*copy=*/true);
  }
  for (std::size_t index = 0; const Parameter& parameter : optimizer.parameters()) {
    const SharedState& shared = optimizer.state().shared[index++];
    v1::SavedParameter& saved = *snapshot.manifest.add_parameters();
    saved.set_name(parameter.spec.name);
    saved.mutable_shape()->Assign(parameter.spec.shape.begin(), parameter.spec.shape.end());
    saved.set_route(std::string(route_name(parameter.route)));
    saved.set_cols(parameter.cols);
    saved.mutable_matrix_rows()->Assign(parameter.matrix_rows.begin(), parameter.matrix_rows.end());
    saved.set_updates(shared.updates);
    saved.mutable_magma_scores()->Assign(shared.magma_scores.begin(), shared.magma_scores.end());
  }
  return snapshot;
}

std::vector<std::int64_t> hash_rows(const Snapshot& snapshot) {
  std::vector<std::int64_t> sums(snapshot.manifest.parameters_size() * kParts);
  for (const StateRows& rows : snapshot.rows) {
    const std::string_view bytes = bytes_of(rows.values);
    const std::size_t row_bytes = rows.values.size(1) * sizeof(float);
    const std::uint64_t kind_seed = hash64(rows.kind, 0);
    for (std::int64_t row = 0; row < rows.values.size(0); ++row) {
      const auto hash =
          hash128(bytes.substr(row * row_bytes, row_bytes), kind_seed + rows.first_row + row);
      for (std::size_t part = 0; part < kParts; ++part) {
        sums[rows.parameter * kParts + part] +=
            static_cast<std::uint32_t>(hash.at(part / 2) >> (part % 2 * 32));
      }
    }
  }
  return sums;
}

std::string fingerprint(const v1::Manifest& manifest, const std::vector<std::int64_t>& row_hashes) {
  std::map<std::string, int> by_name;
  for (int index = 0; index < manifest.parameters_size(); ++index)
    by_name[manifest.parameters(index).name()] = index;

  Hasher hasher;
  for (const auto& [name, index] : by_name) {
    const v1::SavedParameter& saved = manifest.parameters(index);
    hasher.add(std::uint64_t{name.size()}).add(name).add(saved.updates());
    for (std::size_t part = 0; part < kParts; ++part) hasher.add(row_hashes[index * kParts + part]);
    for (const float score : saved.magma_scores()) hasher.add(score);
  }
  for (const v1::SchedulerState& scheduler : manifest.schedulers()) {
    hasher.add(scheduler.group()).add(scheduler.steps_taken());
  }
  return hasher.hex();
}

}  // namespace muond
