#pragma once

#include <string>

namespace muond {

// The manual's page of job and daemon keys, in Markdown, from the schema.
[[nodiscard]] std::string key_reference();

}  // namespace muond
