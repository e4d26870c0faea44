#include "server/schema/arguments.h"

#include "server/schema/scalars.h"

namespace muond {
namespace {

using Kind = YamlValue::Kind;

void read_value(const YamlValue& from, google::protobuf::Value& to) {
  const bool is_plain = from.kind == Kind::kScalar && !from.is_quoted;
  if (from.kind == Kind::kMap) {
    read_arguments(from, /*is_override=*/false, *to.mutable_struct_value());
  } else if (from.kind == Kind::kList) {
    auto& list = *to.mutable_list_value();
    for (const YamlValue& item : from.items) read_value(item, *list.add_values());
  } else if (from.kind == Kind::kNull) {
    to.set_null_value(google::protobuf::NULL_VALUE);
  } else if (const std::optional<double> number = parse_number(from.text); number && is_plain) {
    to.set_number_value(*number);
  } else if (const std::optional<bool> word = parse_switch(from.text); word && is_plain) {
    to.set_bool_value(*word);
  } else {
    to.set_string_value(from.text);
  }
}

}  // namespace

void read_arguments(const YamlValue& block, bool is_override, google::protobuf::Struct& to) {
  for (const YamlValue& entry : block.items) {
    google::protobuf::Struct* parent = &to;
    std::string key = entry.key;
    for (std::size_t dot = 0; is_override && (dot = key.find('.')) != std::string::npos;
         key.erase(0, dot + 1))
      parent = (*parent->mutable_fields())[key.substr(0, dot)].mutable_struct_value();
    parent->mutable_fields()->erase(key);
    if (!is_override || entry.kind != Kind::kNull)
      read_value(entry, (*parent->mutable_fields())[key]);
  }
}

}  // namespace muond
