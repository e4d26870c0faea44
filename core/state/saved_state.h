#pragma once

#include "core/base/join_words.h"
#include "core/optim/optimizer_state.h"

namespace muond {

// The one state format. A parameter's FP32 state is rows under a key of its kind, its name and the
// first row's number, so no part of it depends on the ranks that held it. A job's checkpoint and
// muond::Optimizer::State are two containers of it.

// A parameter as it was saved. Every rank has the same list of these.
struct SavedParameter : FullRoute {
  std::string name;
  std::vector<std::int64_t> shape;
  SharedState shared;
};

// One rank's share, in memory of its part.
struct SavedState {
  std::vector<SavedParameter> parameters;
  std::vector<StateRows> rows;

  // "KIND/PARAMETER/FIRST".
  [[nodiscard]] std::string key_of(const StateRows& part) const {
    return join_words(part.kind, "/", parameters[part.parameter].name, "/", part.first_row);
  }
};

[[nodiscard]] inline SavedParameter saved_as(const Parameter& p, const SharedState& shared) {
  return {p, p.spec.name, p.spec.shape, shared};
}

}  // namespace muond
