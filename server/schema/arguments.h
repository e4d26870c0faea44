#pragma once

#include <google/protobuf/struct.pb.h>

#include "server/schema/yaml_tree.h"

namespace muond {

// Puts a block whose keys no schema knows into `to`, for Python. A value is a number, true or false
// if it reads as one and is not quoted. An override's keys may be dotted, and its nulls remove
// keys.
void read_arguments(const YamlValue& block, bool is_override, google::protobuf::Struct& to);

}  // namespace muond
