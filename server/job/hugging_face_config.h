#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "muond/v1/job.pb.h"

namespace muond {

// Reads a config.json as its family's class in `transformers` would. Every key must be one that the
// family takes, implements in one form, or knows to be harmless; the others are named in `unknown`.
// Throws kInvalid for a setting that would change the maths and is not implemented.
[[nodiscard]] v1::Model read_hugging_face_config(const std::filesystem::path& path,
                                                 std::vector<std::string>& unknown);

}  // namespace muond
