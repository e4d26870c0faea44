#pragma once

#include <set>

#include "core/state/row_index.h"
#include "core/state/saved_state.h"

namespace muond {

// What a parameter takes from a saved state, beside its weights.
struct Inherited {
  // The saved kind that fills this one, if any. An average that was not saved starts at the master.
  [[nodiscard]] std::optional<std::string_view> source(std::string_view kind,
                                                       const RowIndex& rows) const {
    if (kind == kAverage.name && rows.extent(kind, saved->name).first == 0) return kMaster.name;
    if (kind == kAverage.name || kind == kMaster.name || !reset.contains(kind)) return kind;
    return std::nullopt;
  }

  const SavedParameter* saved;
  // The kinds that start afresh.
  std::set<std::string_view> reset;
};

// For a resume, which takes everything. Throws kRefused, naming each parameter that is missing or
// extra, or whose shape, route or matrices differ.
[[nodiscard]] std::vector<Inherited> inherit_all(const std::vector<SavedParameter>& saved,
                                                 const std::vector<Parameter>& parameters);

// For a fork, which takes the state that still means the same under the new settings. Throws
// kRefused for names or shapes that differ.
[[nodiscard]] std::vector<Inherited> inherit_compatible(const std::vector<SavedParameter>& saved,
                                                        const OptimizerSettings& before,
                                                        const std::vector<Parameter>& parameters,
                                                        const OptimizerSettings& settings);

// Says in sentences what a fork keeps and what it starts afresh.
[[nodiscard]] std::vector<std::string> describe_inherited(const std::vector<Inherited>& inherited,
                                                          const std::vector<Parameter>& parameters,
                                                          const OptimizerSettings& settings);

}  // namespace muond
