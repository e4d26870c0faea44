#pragma once

#include <string>

// What job.proto and the presets say of the optimizer's keys, for code that has no daemon to ask.
// Both results are committed, and a test holds them current.
namespace muond {

// python/muond/optim/tables.json.
[[nodiscard]] std::string optimizer_tables();

// core/optim/key_ranges.inc.
[[nodiscard]] std::string key_ranges();

}  // namespace muond
