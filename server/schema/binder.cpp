#include "server/schema/binder.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <fmt/ranges.h>
#include <google/protobuf/struct.pb.h>

#include <algorithm>
#include <set>
#include <utility>

#include "common/formats/daemon_home.h"
#include "common/formats/urls.h"
#include "core/base/fail.h"
#include "server/schema/arguments.h"
#include "server/schema/keys.h"
#include "server/schema/scalars.h"
#include "server/schema/yaml_tree.h"

namespace muond {
namespace {

using google::protobuf::Message;
using google::protobuf::Reflection;
using Kind = YamlValue::Kind;

constexpr std::size_t kLongestText = 4096;
constexpr int kMostLabels = 64;

std::string shown(const YamlValue& value) {
  if (value.kind == Kind::kNull) return "an empty value";
  if (value.kind == Kind::kList) return "a list";
  if (value.kind == Kind::kMap) return "a block";
  return fmt::format("\"{:.60}\"", value.text);
}

void to_free_value(const YamlValue& from, google::protobuf::Value& to) {
  if (from.kind == Kind::kList) {
    auto& list = *to.mutable_list_value();
    for (const YamlValue& item : from.items) to_free_value(item, *list.add_values());
  } else if (const std::optional<double> number = parse_number(from.text)) {
    to.set_number_value(*number);
  } else {
    to.set_string_value(absl::AsciiStrToLower(from.text));
  }
}

class Binder {
 public:
  // An override has a place, where a document has lines.
  Binder(const Block& root, fs::path folder, Origins& origins, std::string override_place = "")
      : root_(root),
        folder_(std::move(folder)),
        origins_(origins),
        override_place_(std::move(override_place)),
        is_override_(!override_place_.empty()) {}

  void bind_block(const YamlValue& block, Message& message, const std::string& path, bool pasted) {
    std::set<const Field*> seen;
    for (const YamlValue& entry : block.items) {
      if (pasted && (entry.key.starts_with('_') || entry.kind == Kind::kNull) && !is_override_) {
        continue;
      }
      const Field* field = find_key(*message.GetDescriptor(), entry.key);
      const std::string key = child_key(path, field != nullptr ? field->name() : entry.key);
      record(key, entry);
      if (field == nullptr) {
        origins_.refuse(key, "unknown key; {}",
                        suggest_key(root_, *message.GetDescriptor(), entry.key));
      }
      if (!seen.insert(field).second) {
        origins_.refuse(key, "also given as {}; keep one", key_of(*field).alias());
      }
      bind_field(entry, message, *field, key);
    }
  }

  void bind_field(const YamlValue& value, Message& message, const Field& field,
                  const std::string& key) {
    const Reflection& reflection = *message.GetReflection();
    if (value.kind == Kind::kNull) {
      bind_null(message, field, key);
    } else if (field.is_map()) {
      bind_labels(value, message, field, key);
    } else if (!field.is_repeated()) {
      bind_item(value, message, field, key);
    } else {
      reflection.ClearField(&message, &field);
      if (value.kind != Kind::kList && key_of(field).has_length()) {
        origins_.refuse(key, "takes a list of {} values in square brackets, not {}",
                        key_of(field).length(), shown(value));
      }
      if (value.kind != Kind::kList) bind_item(value, message, field, key);
      for (std::size_t i = 0; value.kind == Kind::kList && i < value.items.size(); ++i) {
        const std::string item_key = fmt::format("{}[{}]", key, i);
        record(item_key, value.items[i]);
        bind_item(value.items[i], message, field, item_key);
      }
      const int length = reflection.FieldSize(message, &field);
      if (key_of(field).has_length() && length != key_of(field).length()) {
        origins_.refuse(key, "takes a list of {} values, not {}", key_of(field).length(), length);
      }
    }
  }

 private:
  void record(const std::string& key, const YamlValue& value) {
    origins_.record(
        key, is_override_ ? override_place_ : fmt::format("{}:{}", origins_.source(), value.line));
  }

  // An empty value could mean "the default" or "off", so it stands only where the two agree.
  void bind_null(Message& message, const Field& field, const std::string& key) const {
    if (is_override_) {
      message.GetReflection()->ClearField(&message, &field);
    } else if (is_block(field) && !field.is_repeated()) {
      message.GetReflection()->MutableMessage(&message, &field);
    } else if (key_of(field).has_default_()) {
      origins_.refuse(key, "has no value; give one, or remove the key to take its default");
    }
  }

  void bind_labels(const YamlValue& block, Message& message, const Field& field,
                   const std::string& key) {
    require_block(block, key);
    const Reflection& reflection = *message.GetReflection();
    const Field* name = field.message_type()->map_key();
    for (const YamlValue& entry : block.items) {
      const std::string label = child_key(key, entry.key);
      record(label, entry);
      for (int index = reflection.FieldSize(message, &field) - 1; index >= 0; --index) {
        const Message& old = reflection.GetRepeatedMessage(message, &field, index);
        if (old.GetReflection()->GetString(old, name) != entry.key) continue;
        reflection.SwapElements(&message, &field, index, reflection.FieldSize(message, &field) - 1);
        reflection.RemoveLast(&message, &field);
      }
      if (is_override_ && entry.kind == Kind::kNull) continue;
      if (reflection.FieldSize(message, &field) == kMostLabels)
        origins_.refuse(key, "takes at most {}", kMostLabels);
      Message& pair = *reflection.AddMessage(&message, &field);
      pair.GetReflection()->SetString(&pair, name, entry.key);
      bind_item(entry, pair, *field.message_type()->map_value(), label);
    }
  }

  void require_block(const YamlValue& value, const std::string& key) const {
    if (value.kind == Kind::kMap) return;
    origins_.refuse(key, "takes a block of `key: value` lines, not {}", shown(value));
  }

  // Sets a field, or adds to a repeated one.
  void bind_item(const YamlValue& value, Message& message, const Field& field,
                 const std::string& key) {
    const Reflection& reflection = *message.GetReflection();
    const auto put = [&](auto set, auto add, auto item) {
      field.is_repeated() ? (reflection.*add)(&message, &field, item)
                          : (reflection.*set)(&message, &field, item);
    };
    switch (field.cpp_type()) {
      case Field::CPPTYPE_BOOL:
        put(&Reflection::SetBool, &Reflection::AddBool,
            expect(parse_switch(value.text), "true or false", value, key));
        break;
      case Field::CPPTYPE_DOUBLE:
        put(&Reflection::SetDouble, &Reflection::AddDouble,
            bounded(expect(parse_number(value.text), "a finite number", value, key), field, key));
        break;
      case Field::CPPTYPE_INT64:
        put(&Reflection::SetInt64, &Reflection::AddInt64, integer<std::int64_t>(value, field, key));
        break;
      case Field::CPPTYPE_INT32:
        put(&Reflection::SetInt32, &Reflection::AddInt32, integer<std::int32_t>(value, field, key));
        break;
      case Field::CPPTYPE_STRING:
        field.is_repeated() ? reflection.AddString(&message, &field, text(value, field, key))
                            : reflection.SetString(&message, &field, text(value, field, key));
        break;
      default:
        bind_message(value,
                     field.is_repeated() ? *reflection.AddMessage(&message, &field)
                                         : *reflection.MutableMessage(&message, &field),
                     field, key);
    }
  }

  void bind_message(const YamlValue& value, Message& inner, const Field& field,
                    const std::string& key) {
    if (is_block(field)) {
      require_block(value, key);
      bind_block(value, inner, key, key_of(field).pasted());
      return;
    }
    if (field.message_type() == google::protobuf::Struct::descriptor()) {
      require_block(value, key);
      read_arguments(value, is_override_, static_cast<google::protobuf::Struct&>(inner));
      return;
    }
    google::protobuf::Value free_value;
    to_free_value(value, free_value);
    inner.CopyFrom(free_value);
  }

  template <typename Type>
  Type expect(std::optional<Type> parsed, std::string_view what, const YamlValue& value,
              const std::string& key) const {
    if (!parsed) origins_.refuse(key, "takes {}, not {}", what, shown(value));
    return *parsed;
  }

  template <typename Number>
  Number bounded(Number number, const Field& field, const std::string& key) const {
    const v1::Key& rule = key_of(field);
    const auto x = static_cast<double>(number);
    if ((rule.has_min() && x < rule.min()) || (rule.has_above() && x <= rule.above()) ||
        (rule.has_max() && x > rule.max()) || (rule.has_below() && x >= rule.below())) {
      origins_.refuse(key, "must be {}, not {}", describe_bounds(rule), number);
    }
    return number;
  }

  template <typename Integer>
  Integer integer(const YamlValue& value, const Field& field, const std::string& key) const {
    if (const std::optional<bool> on = parse_switch(value.text); on && key_of(field).takes_switch())
      return *on ? 1 : 0;
    const std::int64_t number =
        bounded(expect(parse_integer(value.text), "a whole number", value, key), field, key);
    if (!std::in_range<Integer>(number)) origins_.refuse(key, "{} is too large", number);
    return static_cast<Integer>(number);
  }

  std::string text(const YamlValue& value, const Field& field, const std::string& key) const {
    const v1::Key& rule = key_of(field);
    const std::vector<std::string> choices(rule.choices().begin(), rule.choices().end());
    if (value.text == "None" && std::ranges::count(choices, "none") > 0) {
      origins_.refuse(key, "Python's None means one thing in PyTorch and another in Dion; write {}",
                      fmt::join(choices, " or "));
    }
    for (const std::string& choice : choices) {
      if (absl::EqualsIgnoreCase(choice, value.text)) return choice;
    }
    if (!choices.empty()) {
      // One letter makes another word of a short one: "gpu" is no slip for "cpu".
      const std::string close = value.text.size() > 3 ? closest_word(value.text, choices) : "";
      origins_.refuse(key, "takes {}, not {}{}", fmt::join(choices, " or "), shown(value),
                      close.empty() ? "" : fmt::format("; did you mean {}?", close));
    }
    if (value.kind != Kind::kScalar) origins_.refuse(key, "takes text, not {}", shown(value));
    if (value.text.size() > kLongestText || value.text.find('\0') != std::string::npos) {
      origins_.refuse(key, "takes up to {} bytes of text, none of them zero", kLongestText);
    }
    if (rule.hub() && is_hub_name(value.text)) return value.text;
    std::string text = rule.path() ? without_file_scheme(value.text) : value.text;
    if (rule.url() && is_url(text)) {
      if (const auto problem = url_problem(text)) origins_.refuse(key, "{}", *problem);
      return text;
    }
    if (rule.path() && is_url(text)) origins_.refuse(key, "takes a path on this host, and no URL");
    return rule.path() ? absolute_path(text, key) : text;
  }

  // OWNER/NAME, unless there is a folder OWNER.
  [[nodiscard]] bool is_hub_name(const std::string& text) const {
    const std::vector<std::string> parts = absl::StrSplit(text, '/');
    const auto is_name = [](const std::string& part) {
      return !part.empty() && std::isalnum(static_cast<unsigned char>(part.front())) != 0 &&
             std::ranges::all_of(part, [](unsigned char c) {
               return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
             });
    };
    std::error_code unreadable;
    return parts.size() == 2 && std::ranges::all_of(parts, is_name) &&
           !fs::exists(folder_ / parts[0], unreadable);
  }

  [[nodiscard]] std::string absolute_path(const std::string& text, const std::string& key) const {
    if (text.empty()) origins_.refuse(key, "the path is empty");
    const std::optional<std::string> home = environment_variable("HOME");
    const fs::path path =
        home && text.starts_with("~/") ? *home / fs::path(text.substr(2)) : folder_ / text;
    if (!path.is_absolute()) {
      origins_.refuse(key, "{} is relative, and the request names no folder to start from", text);
    }
    // `..` after a symbolic link is the file system's to resolve.
    const bool climbs = std::ranges::find(path, "..") != path.end();
    std::error_code unreadable;
    const fs::path folder = climbs ? fs::canonical(path.parent_path(), unreadable) : fs::path();
    return folder.empty() ? (climbs ? path : path.lexically_normal()) : folder / path.filename();
  }

  const Block& root_;
  fs::path folder_;
  Origins& origins_;
  std::string override_place_;
  bool is_override_;
};

// Wraps `value` in one block per part of a dotted key. A label's name may itself have dots.
YamlValue nest(const Block* block, const std::string& key, YamlValue value) {
  const std::size_t dot = block == nullptr ? std::string::npos : key.find('.');
  if (dot != std::string::npos) {
    const Field* field = find_key(*block, key.substr(0, dot));
    const bool has_keys = field != nullptr && is_block(*field);
    value = nest(has_keys ? field->message_type() : nullptr, key.substr(dot + 1), std::move(value));
  }
  value.key = key.substr(0, dot);
  return {.kind = Kind::kMap, .items = {std::move(value)}};
}

const std::string* default_of(const v1::Key& rule, const std::string& preset) {
  if (rule.default_for().count(preset) > 0) return &rule.default_for().at(preset);
  return rule.has_default_() ? &rule.default_() : nullptr;
}

bool is_set(const Message& message, const Field& field) {
  const Reflection& reflection = *message.GetReflection();
  return field.is_repeated() ? reflection.FieldSize(message, &field) > 0
                             : reflection.HasField(message, &field);
}

void fill_field(Message& message, const Field& field, const std::string& key,
                const std::string& preset, const Origins& origins) {
  const v1::Key& rule = key_of(field);
  const Block& block = *message.GetDescriptor();
  if (!rule.types().empty()) {
    const std::string type = message.GetReflection()->GetString(message, find_key(block, "type"));
    if (std::ranges::count(rule.types(), type) == 0) {
      if (!is_set(message, field)) return;
      origins.refuse(key, "goes with `type: {}`, not with {}", fmt::join(rule.types(), " or "),
                     type);
    }
  }
  if (is_set(message, field)) return;
  if (rule.required()) origins.refuse(key, "is missing. {}", rule.doc());
  if (const std::string* text = default_of(rule, preset)) {
    Origins schema("the schema");
    Binder(block, {}, schema).bind_field(parse_yaml(*text, key), message, field, key);
  }
}

}  // namespace

void read_yaml(const std::string& text, const fs::path& folder, Message& message,
               Origins& origins) {
  YamlValue document = parse_yaml(text, origins.source());
  if (document.kind == Kind::kScalar || document.kind == Kind::kList) {
    fail(ErrorKind::kInvalid, "{}:{}: expected `key: value` lines, not {}", origins.source(),
         document.line, shown(document));
  }
  // As in Compose, the extension keys hold anchors.
  std::erase_if(document.items, [](const YamlValue& entry) { return entry.key.starts_with("x-"); });
  Binder(*message.GetDescriptor(), folder, origins).bind_block(document, message, "", false);
}

void read_tree(const YamlValue& block, const std::string& key, Message& message, Origins& origins) {
  Binder(*message.GetDescriptor(), {}, origins).bind_block(block, message, key, false);
}

void apply_override(const std::string& assignment, const fs::path& folder, Message& message,
                    Origins& origins, const std::string& place) {
  const std::size_t equals = assignment.find('=');
  if (equals == std::string::npos || equals == 0 || equals + 1 == assignment.size()) {
    fail(ErrorKind::kInvalid,
         "{} {}: write KEY=VALUE, such as resources.ranks=2; the value null unsets a key", place,
         assignment);
  }
  const std::string key = assignment.substr(0, equals);
  const std::string text = assignment.substr(equals + 1);
  // Only brackets and quotes call for YAML, so that `name=a: b #1` and `train=*.txt` stay text.
  const bool is_yaml = text == "null" || text.find_first_of("[{\"'") == 0;
  YamlValue value = is_yaml ? parse_yaml(text, place + " " + key)
                            : YamlValue{.kind = Kind::kScalar, .text = text};
  const Block& root = *message.GetDescriptor();
  Binder(root, folder, origins, place)
      .bind_block(nest(&root, key, std::move(value)), message, "", false);
}

void fill_defaults(Message& message, const std::string& key, const std::string& preset,
                   const Origins& origins) {
  const Reflection& reflection = *message.GetReflection();
  for (const Field* field : fields_of(*message.GetDescriptor())) {
    const std::string own_key = child_key(key, field->name());
    fill_field(message, *field, own_key, preset, origins);
    if (!is_block(*field) || !is_set(message, *field)) continue;
    if (!field->is_repeated()) {
      fill_defaults(*reflection.MutableMessage(&message, field), own_key, preset, origins);
      continue;
    }
    for (int index = 0; index < reflection.FieldSize(message, field); ++index) {
      fill_defaults(*reflection.MutableRepeatedMessage(&message, field, index),
                    fmt::format("{}[{}]", own_key, index), preset, origins);
    }
  }
}

}  // namespace muond
