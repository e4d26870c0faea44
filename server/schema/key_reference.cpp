#include "server/schema/key_reference.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>

#include "muond/v1/config.pb.h"
#include "muond/v1/job.pb.h"
#include "server/schema/keys.h"
#include "server/schema/origins.h"

namespace muond {
namespace {

std::string describe_value(const Field& field) {
  const v1::Key& key = key_of(field);
  if (!key.choices().empty()) return fmt::format("`{}`", fmt::join(key.choices(), "`, `"));
  if (field.is_map()) return "names and texts";
  std::string type = key.path() ? "path" : "text";
  if (field.cpp_type() == Field::CPPTYPE_MESSAGE) type = is_block(field) ? "block" : "name or list";
  if (field.message_type() != nullptr && field.message_type()->name() == "Struct")
    type = "block of any keys";
  if (field.cpp_type() == Field::CPPTYPE_BOOL) type = "true or false";
  if (field.cpp_type() == Field::CPPTYPE_DOUBLE) type = "number";
  if (field.cpp_type() == Field::CPPTYPE_INT32 || field.cpp_type() == Field::CPPTYPE_INT64) {
    type = "integer";
  }
  if (field.is_repeated()) type = fmt::format("list of {}s", type);
  const std::string bounds = describe_bounds(key);
  return bounds.empty() ? type : fmt::format("{}, {}", type, bounds);
}

std::string describe_default(const Field& field) {
  const v1::Key& key = key_of(field);
  if (key.required()) return "required";
  std::vector<std::string> parts;
  if (key.has_default_() && !is_block(field)) parts.push_back(fmt::format("`{}`", key.default_()));
  for (const auto& [owner, value] :
       std::map<std::string, std::string>(key.default_for().begin(), key.default_for().end())) {
    parts.push_back(fmt::format("{}: `{}`", owner, value));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

// `written` has the key under which each kind of block was first described.
std::string describe_block(const Block& block, const std::string& path,
                           std::map<const Block*, std::string>& written) {
  std::string text = path.empty() ? "" : fmt::format("\n### `{}`\n", path);
  if (const auto [first, is_new] = written.emplace(&block, path); !is_new) {
    return text + fmt::format("\nThe keys of `{}`.\n", first->second);
  }
  text += "\n| Key | Value | Default | Meaning |\n|---|---|---|---|\n";
  std::string inner;
  for (const Field* field : fields_of(block)) {
    const v1::Key& key = key_of(*field);
    const std::string name(field->name());
    text += fmt::format(
        "| `{}`{} | {} | {} | {}{} |\n", name,
        key.alias().empty() ? "" : fmt::format(" or `{}`", key.alias()), describe_value(*field),
        describe_default(*field),
        key.types().empty() ? "" : fmt::format("For {}. ", fmt::join(key.types(), ", ")),
        key.doc());
    if (is_block(*field)) {
      inner += describe_block(*field->message_type(), child_key(path, name), written);
    }
  }
  return text + inner;
}

}  // namespace

std::string key_reference() {
  std::map<const Block*, std::string> written;
  std::string page =
      "# Keys\n\n"
      "`muond --keys` prints this page from the schema in `proto/`. [Jobs](jobs.md) says how a "
      "file "
      "is read.\n\n## A job\n";
  page += describe_block(*v1::Job::descriptor(), "", written);
  page += "\n## The daemon's config\n";
  return page + describe_block(*v1::DaemonConfig::descriptor(), "", written);
}

}  // namespace muond
