#pragma once

#include <map>
#include <variant>

#include "muond/settings.h"

// Between the core's settings and a job's keys. This is the only code that knows which key a field
// stands for. It resolves nothing, and needs no LibTorch.
namespace muond {

using Setting = std::variant<bool, double, std::string, std::vector<double>>;

// By key within `training`, such as "muon.momentum". A list of lists is flat.
using Record = std::map<std::string, Setting, std::less<>>;

// A key that the record lacks leaves its field empty, and one that the core has no use for is
// passed over.
[[nodiscard]] OptimizerSettings optimizer_settings(const Record& record);
[[nodiscard]] RoutingSettings routing_settings(const Record& record);
// From the keys of one of `training.routes`.
[[nodiscard]] RouteRule route_rule(const Record& record);

[[nodiscard]] Record record_of(const OptimizerSettings& settings, const RoutingSettings& routing);
[[nodiscard]] Record record_of(const RouteRule& rule);

// Why a rule's keys cannot go together, if they cannot.
[[nodiscard]] std::optional<std::string> conflict_in(const RouteRule& rule, bool use_muon);

// The same for the settings, after the key that is to blame.
[[nodiscard]] std::optional<std::pair<std::string, std::string>> conflict_in(
    const OptimizerSettings& settings);

}  // namespace muond
