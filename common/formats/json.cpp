#include "common/formats/json.h"

#include <google/protobuf/util/json_util.h>

#include <map>
#include <nlohmann/json.hpp>

#include "core/base/fail.h"
#include "muond/v1/key.pb.h"

namespace muond {
namespace {

namespace pb = google::protobuf;
using Json = nlohmann::ordered_json;

Json message_json(const pb::Message& message);

// `index` is -1 for a singular field.
Json value_json(const pb::Message& message, const pb::FieldDescriptor* field, int index) {
  const pb::Reflection& reflection = *message.GetReflection();
#define MUOND_GET(Type)                             \
  (index < 0 ? reflection.Get##Type(message, field) \
             : reflection.GetRepeated##Type(message, field, index))
  switch (field->cpp_type()) {
    case pb::FieldDescriptor::CPPTYPE_INT32:
      return MUOND_GET(Int32);
    case pb::FieldDescriptor::CPPTYPE_INT64:
      return MUOND_GET(Int64);
    case pb::FieldDescriptor::CPPTYPE_UINT32:
      return MUOND_GET(UInt32);
    case pb::FieldDescriptor::CPPTYPE_UINT64:
      return MUOND_GET(UInt64);
    case pb::FieldDescriptor::CPPTYPE_DOUBLE:
      return MUOND_GET(Double);
    case pb::FieldDescriptor::CPPTYPE_FLOAT:
      return MUOND_GET(Float);
    case pb::FieldDescriptor::CPPTYPE_BOOL:
      return MUOND_GET(Bool);
    case pb::FieldDescriptor::CPPTYPE_ENUM:
      return std::string(MUOND_GET(Enum)->name());
    case pb::FieldDescriptor::CPPTYPE_STRING:
      return MUOND_GET(String);
    case pb::FieldDescriptor::CPPTYPE_MESSAGE:
      return message_json(MUOND_GET(Message));
  }
#undef MUOND_GET
  return nullptr;
}

Json field_json(const pb::Message& message, const pb::FieldDescriptor* field) {
  const pb::Reflection& reflection = *message.GetReflection();
  if (!field->is_repeated()) {
    const bool unset = field->has_presence() && !reflection.HasField(message, field);
    return unset ? Json(nullptr) : value_json(message, field, -1);
  }
  Json items = Json::array();
  for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
    items.push_back(value_json(message, field, i));
  }
  if (!field->is_map()) return items;
  std::map<std::string, Json> sorted;
  for (const Json& entry : items) sorted[entry.at("key")] = entry.value("value", Json());
  return sorted;
}

Json message_json(const pb::Message& message) {
  const pb::Descriptor& descriptor = *message.GetDescriptor();
  if (descriptor.well_known_type() != pb::Descriptor::WELLKNOWNTYPE_UNSPECIFIED) {
    std::string text;
    return pb::util::MessageToJsonString(message, &text).ok() ? Json::parse(text) : Json(nullptr);
  }
  Json object = Json::object();
  for (int i = 0; i < descriptor.field_count(); ++i) {
    const pb::FieldDescriptor* field = descriptor.field(i);
    Json value = field_json(message, field);
    if (value.empty() && field->options().HasExtension(v1::key)) continue;
    object[std::string(field->name())] = std::move(value);
  }
  return object;
}

}  // namespace

std::string to_json(const pb::Message& message, int indent) {
  return message_json(message).dump(indent, ' ', false, Json::error_handler_t::replace);
}

void from_json(std::string_view text, std::string_view source, pb::Message& message) {
  pb::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  const auto status = pb::util::JsonStringToMessage(std::string(text), &message, options);
  if (!status.ok()) fail(ErrorKind::kDamaged, "{} is damaged: {}", source, status.ToString());
}

}  // namespace muond
