#include "common/formats/keys.h"

#include <fmt/ranges.h>

#include "core/optim/record.h"
#include "core/optim/words.h"
#include "models/families/family.h"
#include "muond/presets.h"
#include "muond/v1/job.pb.h"

namespace muond {
namespace {

using Block = google::protobuf::Descriptor;
using Field = google::protobuf::FieldDescriptor;
using Values = std::map<std::string, std::string>;

// A value as YAML spells it.
template <typename Value>
std::string text(const Value& value) {
  if constexpr (std::is_same_v<Value, std::vector<double>>) {
    return fmt::format("[{}]", fmt::join(value, ", "));
  } else {
    return fmt::format("{}", value);
  }
}

// The preset's values for the keys of one block, such as "muon.".
Values values_of(const Preset& defaults, std::string_view block) {
  Record record = record_of(defaults.settings, defaults.routing);
  record["muon.lr"] = defaults.lr_muon;
  record["adamw.lr"] = defaults.lr_adamw;
  record.erase("muon.preset");
  // Its default follows the coefficients.
  record.erase("muon.ns_steps");
  Values values;
  for (const auto& [key, setting] : record) {
    if (!key.starts_with(block)) continue;
    values[key.substr(block.size())] =
        std::visit([](const auto& value) { return text(value); }, setting);
  }
  return values;
}

class Keys {
 public:
  Keys() {
    for (const std::string_view name : kWords<Dialect>) {
      const Preset defaults = preset(parse_word<Dialect>(name));
      const std::string owner(name == kWords<Dialect>.front() ? "" : name);
      add_defaults(*v1::Muon::descriptor(), owner, values_of(defaults, "muon."));
      add_defaults(*v1::AdamW::descriptor(), owner, values_of(defaults, "adamw."));
    }
    add_defaults(*v1::Schedule::descriptor(), "",
                 {{"decay_steps", text(LrSchedule().decay_steps)},
                  {"decay_phase_ratio", text(LrSchedule().decay_phase_ratio)}});
    const Block& model = *v1::Model::descriptor();
    for (const Family& family : all_families()) {
      edit(model, "type").add_choices(family.type);
      for (const std::string& name : family.keys) edit(model, name).add_types(family.type);
      add_defaults(model, family.type, family.defaults);
    }
  }

  [[nodiscard]] const v1::Key& of(const Field& field) const {
    const auto edited = edited_.find(&field);
    return edited != edited_.end() ? edited->second : field.options().GetExtension(v1::key);
  }

 private:
  v1::Key& edit(const Block& block, const std::string& name) {
    const Field* field = block.FindFieldByName(name);
    if (field == nullptr) throw std::logic_error("job.proto has no key " + name);
    return edited_.try_emplace(field, of(*field)).first->second;
  }

  // With an empty `owner`, these are the general defaults, which must come first.
  void add_defaults(const Block& block, const std::string& owner, const Values& values) {
    for (const auto& [name, value] : values) {
      v1::Key& key = edit(block, name);
      if (owner.empty()) key.set_default_(value);
      if (value != key.default_()) (*key.mutable_default_for())[owner] = value;
    }
  }

  std::map<const Field*, v1::Key> edited_;
};

}  // namespace

const v1::Key& key_of(const Field& field) {
  static const Keys keys;
  return keys.of(field);
}

}  // namespace muond
