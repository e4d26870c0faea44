#pragma once

#include <google/protobuf/message.h>

#include <filesystem>
#include <string>

#include "server/schema/origins.h"
#include "server/schema/yaml_tree.h"

// Reads YAML into any message whose fields have the `key` option. Every function throws kInvalid
// with the place, the key and the likely fix.
namespace muond {

// Sets the keys that the text gives, and no others. Relative paths start at `folder`.
void read_yaml(const std::string& text, const std::filesystem::path& folder,
               google::protobuf::Message& message, Origins& origins);

// The same for a block that has been parsed, and that stands at `key`.
void read_tree(const YamlValue& block, const std::string& key, google::protobuf::Message& message,
               Origins& origins);

// Applies one `KEY=VALUE`. A block is merged, a list is replaced, and null unsets the key. `place`
// says who gave it, such as "--set".
void apply_override(const std::string& assignment, const std::filesystem::path& folder,
                    google::protobuf::Message& message, Origins& origins, const std::string& place);

// Gives unset keys their defaults under `preset`, which may also be a model family, and checks that
// each required key is there and that none belongs to another `type`. `key` is where `message`
// stands in its document.
void fill_defaults(google::protobuf::Message& message, const std::string& key,
                   const std::string& preset, const Origins& origins);

}  // namespace muond
