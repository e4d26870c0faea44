#pragma once

#include <string>
#include <vector>

#include "core/session.h"
#include "worker/checkpoint/checkpoint_reader.h"

namespace muond {

// What a parameter takes from a checkpoint, beside its weights.
struct Carried {
  const v1::SavedParameter* saved;
  bool moments;
  bool magma;
  bool neuron_variance;
};

// For a resume, which takes everything. Throws kRefused, naming each parameter that is missing or
// extra, or whose shape, route or matrices differ.
[[nodiscard]] std::vector<Carried> carry_all(const v1::Manifest& manifest,
                                             const std::vector<Parameter>& parameters);

// For a fork, which takes the state that still means the same under the new settings. Throws
// kRefused for names or shapes that differ.
[[nodiscard]] std::vector<Carried> carry_compatible(const v1::Manifest& manifest,
                                                    const std::vector<Parameter>& parameters,
                                                    const OptimizerSettings& settings);

// Says in sentences what a fork keeps and what it starts afresh.
[[nodiscard]] std::vector<std::string> describe_carried(const std::vector<Carried>& carried,
                                                        const std::vector<Parameter>& parameters,
                                                        const OptimizerSettings& settings);

// Fills freshly allocated state, reading only the rows that this rank owns.
void restore_state(const CheckpointReader& reader, const std::vector<Carried>& carried,
                   ShardedOptimizer& optimizer);

}  // namespace muond
