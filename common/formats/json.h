#pragma once

#include <google/protobuf/message.h>

#include <string>
#include <string_view>

#include "core/base/file.h"

namespace muond {

// Writes a message with its own field names and every field present. Unlike protobuf's JSON
// mapping, 64-bit integers are numbers, and an unset or non-finite value is null. A job leaves its
// unset keys out, so that the text is a valid job file. `indent` -1 gives one line.
[[nodiscard]] std::string to_json(const google::protobuf::Message& message, int indent = -1);

// Reads what `to_json` wrote, passing over fields that a later version added. `source` names the
// text in the kDamaged error.
void from_json(std::string_view text, std::string_view source, google::protobuf::Message& message);

template <typename Message>
[[nodiscard]] Message read_json_file(const fs::path& path) {
  Message message;
  from_json(read_file(path), path.native(), message);
  return message;
}

}  // namespace muond
