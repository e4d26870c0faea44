#include "worker/checkpoint/export_config.h"

#include <nlohmann/json.hpp>
#include <set>

#include "common/formats/json.h"
#include "models/families/family.h"

namespace muond {

std::string hugging_face_config(const v1::Model& model, const std::string& dtype) {
  const Family& family = *find_family(model.type());
  nlohmann::json config = nlohmann::json::parse(to_json(model));
  for (const char* key : {"type", "from", "hub_name", "revision", "lora", "router_bias_rate"})
    config.erase(key);
  config["model_type"] = model.type();
  config["architectures"] = {family.architecture};
  config["dtype"] = dtype;
  // These are written as null. Left out, they would take the class's defaults, and an ordinary byte
  // could then end a generated text.
  for (const char* token : {"bos_token_id", "eos_token_id"}) config.emplace(token, nullptr);
  if (family.keys.contains("q_lora_rank")) config.emplace("q_lora_rank", nullptr);
  if (model.eos_token_id_size() == 1) config["eos_token_id"] = model.eos_token_id(0);
  if (model.has_rope_scaling()) config["rope_scaling"]["rope_type"] = model.rope_scaling().type();
  if (family.has_window_switch && model.has_sliding_window()) {
    config["use_sliding_window"] = true;
    config["max_window_layers"] = 0;
  } else if (family.keys.contains("sliding_window")) {
    config.emplace("sliding_window", nullptr);
  }
  if (!family.config_uses_aliases) return config.dump(2) + "\n";

  for (int index = 0; index < v1::Model::descriptor()->field_count(); ++index) {
    const auto* field = v1::Model::descriptor()->field(index);
    const std::string name(field->name());
    const std::string& alias = field->options().GetExtension(v1::key).alias();
    if (alias.empty() || !config.contains(name)) continue;
    config[alias] = config[name];
    config.erase(name);
  }
  return config.dump(2) + "\n";
}

std::string adapter_config(const v1::Model& model, const DecoderLayout& layout) {
  nlohmann::json config{
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", model.has_hub_name() ? model.hub_name() : model.from()},
      {"r", model.lora().rank()},
      {"lora_alpha", model.lora().alpha()},
      {"lora_dropout", model.lora().dropout()},
      {"fan_in_fan_out", layout.spec.is_stored_transposed},
      {"inference_mode", true}};
  if (model.has_hub_name()) config["revision"] = model.revision();
  for (const DecoderLayout::Linear& linear : layout.adapted) {
    const std::string& name = layout.parameters[linear.weight].name;
    config["target_modules"].push_back(name.substr(0, name.rfind('.')));
  }
  std::set<std::string> saved;
  for (std::size_t index = 0; const ParameterSpec& spec : layout.parameters) {
    if (layout.starts[index++].is_adapter || spec.frozen) continue;
    saved.insert(spec.name.substr(0, spec.name.rfind('.')));
    for (const std::string& alias : spec.aliases) saved.insert(alias.substr(0, alias.rfind('.')));
  }
  if (!saved.empty()) config["modules_to_save"] = saved;
  return config.dump(2) + "\n";
}

}  // namespace muond
