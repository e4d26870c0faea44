#include "server/schema/optimizer_tables.h"

#include <fmt/format.h>
#include <google/protobuf/util/json_util.h>

#include <nlohmann/json.hpp>

#include "core/optim/conventions.h"
#include "core/optim/words.h"
#include "muond/presets.h"
#include "muond/v1/job.pb.h"
#include "server/schema/keys.h"

namespace muond {
namespace {

// Its keys are sorted, so the text is the same at every run.
using Json = nlohmann::json;

constexpr std::array kBlocks{"muon", "adamw", "routes", "max_grad_norm", "kernels"};

const char* type_of(const Field& field) {
  if (is_block(field)) return "block";
  if (field.cpp_type() == Field::CPPTYPE_MESSAGE) return "any";
  if (field.cpp_type() == Field::CPPTYPE_STRING) return "text";
  if (field.cpp_type() == Field::CPPTYPE_BOOL) return "switch";
  return field.cpp_type() == Field::CPPTYPE_DOUBLE ? "number" : "integer";
}

// Schedules are a job's alone.
std::vector<const Field*> keys_within(const Field& field) {
  if (!is_block(field) || field.message_type() == v1::Schedule::descriptor()) return {};
  return fields_of(*field.message_type());
}

Json describe(const Field& field) {
  v1::Key key = key_of(field);
  key.clear_doc();
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string text;
  std::ignore = google::protobuf::util::MessageToJsonString(key, &text, options);
  Json entry = Json::parse(text);
  entry["type"] = type_of(field);
  if (field.is_repeated()) entry["is_list"] = true;
  for (const Field* inner : keys_within(field))
    entry["keys"][std::string(inner->name())] = describe(*inner);
  return entry;
}

void add_ranges(const Field& field, const std::string& prefix, std::string& lines) {
  const std::string name = prefix + std::string(field.name());
  for (const Field* inner : keys_within(field)) add_ranges(*inner, name + ".", lines);
  const v1::Key& key = key_of(field);
  if (!key.has_min() && !key.has_above()) return;
  const bool has_high = key.has_max() || key.has_below();
  lines += fmt::format(
      "{{\"{}\", {}, {}, {}, {}}},\n", name, key.has_min() ? key.min() : key.above(), key.has_min(),
      has_high ? fmt::format("{:e}", key.has_max() ? key.max() : key.below()) : "kAny",
      !key.has_below());
}

}  // namespace

std::string optimizer_tables() {
  Json tables{{"generated_by", "muond --optimizer-tables"}};
  for (const char* name : kBlocks)
    tables["training"][name] = describe(*find_key(*v1::Training::descriptor(), name));
  tables["deepmd"] = describe(*find_key(*v1::Job::descriptor(), "optimizer"));
  for (const std::string_view name : kWords<Dialect>) {
    const auto dialect = parse_word<Dialect>(name);
    tables["ns_steps"][std::string(name)] = preset(dialect).settings.muon.ns_steps;
    Json& conventions = tables["conventions"][std::string(name)];
    conventions["adamw_follows_muon"] = preset(dialect).adamw_follows_muon;
    each_convention(conventions_of(dialect),
                    [&](const char* convention, bool holds) { conventions[convention] = holds; });
  }
  return tables.dump(1) + "\n";
}

std::string key_ranges() {
  std::string lines = "// Generated from job.proto by `muond --key-ranges`.\n";
  for (const char* name : kBlocks)
    add_ranges(*find_key(*v1::Training::descriptor(), name), "", lines);
  return lines;
}

}  // namespace muond
