#include "common/formats/optimizer_keys.h"

#include "core/optim/record.h"

namespace muond {
namespace {

namespace pb = google::protobuf;
using Field = pb::FieldDescriptor;

void add_numbers(const pb::Value& value, std::vector<double>& numbers) {
  if (value.has_number_value()) numbers.push_back(value.number_value());
  for (const pb::Value& item : value.list_value().values()) add_numbers(item, numbers);
}

Setting setting_of(const pb::Value& value) {
  if (value.has_string_value()) return std::string(value.string_value());
  std::vector<double> numbers;
  add_numbers(value, numbers);
  return numbers;
}

// `index` is -1 for a field that is no list.
double number_of(const pb::Message& block, const Field* field, int index) {
  const pb::Reflection& get = *block.GetReflection();
  if (field->cpp_type() == Field::CPPTYPE_DOUBLE)
    return index < 0 ? get.GetDouble(block, field) : get.GetRepeatedDouble(block, field, index);
  if (field->cpp_type() == Field::CPPTYPE_INT32)
    return index < 0 ? get.GetInt32(block, field) : get.GetRepeatedInt32(block, field, index);
  return static_cast<double>(index < 0 ? get.GetInt64(block, field)
                                       : get.GetRepeatedInt64(block, field, index));
}

// Passes over lists of blocks and of texts.
void add_keys(const pb::Message& block, const std::string& prefix, Record& record) {
  const pb::Reflection& get = *block.GetReflection();
  std::vector<const Field*> given;
  get.ListFields(block, &given);
  for (const Field* field : given) {
    const std::string key = prefix + std::string(field->name());
    if (field->message_type() == pb::Value::descriptor()) {
      record[key] = setting_of(static_cast<const pb::Value&>(get.GetMessage(block, field)));
    } else if (field->message_type() != nullptr) {
      if (!field->is_repeated()) add_keys(get.GetMessage(block, field), key + ".", record);
    } else if (field->is_repeated()) {
      if (field->cpp_type() == Field::CPPTYPE_STRING) continue;
      std::vector<double> numbers(get.FieldSize(block, field));
      for (int index = 0; double& number : numbers) number = number_of(block, field, index++);
      record[key] = numbers;
    } else if (field->cpp_type() == Field::CPPTYPE_STRING) {
      record[key] = get.GetString(block, field);
    } else if (field->cpp_type() == Field::CPPTYPE_BOOL) {
      record[key] = get.GetBool(block, field);
    } else {
      record[key] = number_of(block, field, -1);
    }
  }
}

Record keys_of(const pb::Message& block) {
  Record record;
  add_keys(block, "", record);
  return record;
}

}  // namespace

OptimizerSettings optimizer_settings(const v1::Job& job) {
  return optimizer_settings(keys_of(job.training()));
}

RoutingSettings routing_settings(const v1::Job& job) {
  RoutingSettings routing = routing_settings(keys_of(job.training()));
  for (const v1::Route& route : job.training().routes()) routing.rules.push_back(route_rule(route));
  return routing;
}

RouteRule route_rule(const v1::Route& route) { return route_rule(keys_of(route)); }

}  // namespace muond
