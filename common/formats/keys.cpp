#include "common/formats/keys.h"

#include <fmt/format.h>

#include "core/optim/words.h"
#include "models/families/family.h"
#include "muond/presets.h"
#include "muond/v1/job.pb.h"

namespace muond {
namespace {

using Block = google::protobuf::Descriptor;
using Field = google::protobuf::FieldDescriptor;
using Values = std::map<std::string, std::string>;

template <typename Value>
std::string text(Value value) {
  return fmt::format("{}", value);
}

Values muon_values(const Preset& own) {
  const MuonSettings& muon = own.settings.muon;
  Values values{{"lr", text(own.lr_muon)},
                {"weight_decay", text(muon.weight_decay)},
                {"momentum", text(muon.momentum)},
                {"nesterov", text(muon.nesterov)},
                {"dampening", text(muon.dampening)},
                {"adjust_lr_fn", word_of(muon.scale_rule)},
                {"lr_adjust_coeff", text(muon.rms_coefficient)},
                {"ns_coefficients", word_of(muon.ns_schedule)},
                {"ns_precision", word_of(muon.ns_precision)},
                {"eps", text(muon.eps)},
                {"enable_gram", text(muon.enable_gram)},
                {"magma", text(muon.magma)},
                {"cautious_weight_decay", text(own.settings.cautious_weight_decay)}};
  if (own.routing.muon_mode) values["muon_mode"] = word_of(*own.routing.muon_mode);
  return values;
}

Values adamw_values(const Preset& own) {
  const AdamSettings& adam = own.settings.adam;
  return {{"lr", text(own.lr_adamw)},
          {"betas", fmt::format("[{}, {}]", adam.beta1, adam.beta2)},
          {"eps", text(adam.eps)},
          {"weight_decay", text(adam.weight_decay)}};
}

class Keys {
 public:
  Keys() {
    for (const std::string_view name : kWords<Dialect>) {
      const Preset own = preset(parse_word<Dialect>(name));
      const std::string owner(own.settings.dialect == Dialect::kTorch ? "" : name);
      add_defaults(*v1::Muon::descriptor(), owner, muon_values(own));
      add_defaults(*v1::AdamW::descriptor(), owner, adamw_values(own));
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
