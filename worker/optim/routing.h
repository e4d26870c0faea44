#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "worker/optim/settings.h"

namespace muond {

// What a parameter does in its model.
enum class Role : std::uint8_t {
  kUndeclared,
  kHidden,
  kConvolution,
  kEmbedding,
  kHead,
  kNorm,
  kBias,
  kRouter,
};

// A parameter as its model declares it, before anything is sharded.
struct ParameterSpec {
  std::string name;
  std::vector<std::int64_t> shape;
  Role role = Role::kUndeclared;
  // Other names of the same tensor.
  std::vector<std::string> aliases;
  // For a fused matrix, the row count of each of its parts.
  std::vector<std::int64_t> blocks;
  // The model does not train it, unless a rule says so.
  bool frozen = false;
};

enum class Route : std::uint8_t { kMuon, kAdamw, kAdam, kFrozen };

[[nodiscard]] std::string_view route_name(Route route);

// How Muon reads a tensor of three or more dimensions.
enum class StackView : std::uint8_t { kSlice, kFlat, kLeaveToAdamw };

struct RouteRule {
  std::string match;  // A glob over whole names.
  Route to = Route::kMuon;
  std::vector<std::int64_t> split;
  std::optional<std::int64_t> heads;
  std::optional<StackView> view;
};

struct RoutingSettings {
  bool use_muon = false;
  Dialect dialect = Dialect::kTorch;
  std::optional<StackView> muon_mode;
  std::vector<RouteRule> rules;
};

// A parameter with its route, seen as `rows` rows of `cols` elements in storage order.
struct Parameter {
  ParameterSpec spec;
  Route route = Route::kAdamw;
  std::string reason;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  // On the Muon route, the row count of each matrix; they sum to `rows`.
  std::vector<std::int64_t> matrix_rows;
  // Whether a row holds all of the stored dimensions after the first.
  bool flattened = false;
};

// Gives each parameter exactly one route. It never sees the rank count. Throws kInvalid, with the
// names, for a rule that matches nothing or cannot apply.
[[nodiscard]] std::vector<Parameter> route_parameters(const std::vector<ParameterSpec>& specs,
                                                      const RoutingSettings& settings);

// "[3, 4]".
[[nodiscard]] std::string shape_text(const std::vector<std::int64_t>& shape);

}  // namespace muond
