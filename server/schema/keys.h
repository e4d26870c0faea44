#pragma once

#include <google/protobuf/descriptor.h>

#include <string>
#include <string_view>
#include <vector>

#include "common/formats/keys.h"

// The fields of a message, seen as the keys of a YAML file.
namespace muond {

using Field = google::protobuf::FieldDescriptor;
using Block = google::protobuf::Descriptor;

[[nodiscard]] std::vector<const Field*> fields_of(const Block& block);

// By name or alias; null if there is none.
[[nodiscard]] const Field* find_key(const Block& block, std::string_view name);

// Whether the field's value, or each item of it, is a block of further keys.
[[nodiscard]] bool is_block(const Field& field);

// "at least 0 and below 1"; empty for a key without bounds.
[[nodiscard]] std::string describe_bounds(const v1::Key& key);

// The likely fix for `name`, which is no key of `block`, itself a part of `root`.
[[nodiscard]] std::string suggest_key(const Block& root, const Block& block, std::string_view name);

// The word that a slip of one or two letters would turn into `typed`, or an empty string.
[[nodiscard]] std::string closest_word(std::string_view typed,
                                       const std::vector<std::string>& words);

}  // namespace muond
