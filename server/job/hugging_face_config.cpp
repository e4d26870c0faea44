#include "server/job/hugging_face_config.h"

#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include "common/formats/text_file.h"
#include "core/base/error.h"
#include "models/families/family.h"
#include "server/schema/binder.h"
#include "server/schema/keys.h"
#include "server/schema/scalars.h"

namespace muond {
namespace {

using Kind = YamlValue::Kind;

constexpr const char* kWayOut =
    "; `model.type: transformers` trains any model that that library loads";

// Keys that any config may have, and that do not change what training computes.
bool is_harmless(const std::string& key) {
  static const std::set<std::string> keys{
      // About the file.
      "architectures", "dtype", "model_type", "torch_dtype", "transformers.js_config",
      "transformers_version", "unsloth_fixed", "unsloth_version",
      // About what a call returns or keeps.
      "attn_implementation", "chunk_size_feed_forward", "gradient_checkpointing", "is_decoder",
      "is_encoder_decoder", "output_attentions", "output_hidden_states", "output_past",
      "return_dict", "torchscript", "use_cache",
      // For other heads, and for generating.
      "do_sample", "finetuning_task", "id2label", "label2id", "max_length", "num_labels",
      "problem_type", "sep_token_id", "task_specific_params", "temperature", "tokenizer_class",
      "top_k", "top_p", "unk_token_id"};
  return key.starts_with('_') || keys.contains(key);
}

// Returns whether the entry is one of the family's fixed keys.
bool check_fixed(const Family& family, const YamlValue& entry, Origins& origins) {
  const auto rule = family.fixed.find(entry.key);
  if (rule == family.fixed.end()) return false;
  const auto is_allowed = [&](const YamlValue& value) {
    const std::optional<double> number = parse_number(value.text);
    return number ? number == parse_number(rule->second)
                  : absl::AsciiStrToLower(value.text) == rule->second;
  };
  if (entry.kind == Kind::kList ? std::ranges::all_of(entry.items, is_allowed) : is_allowed(entry))
    return true;
  origins.record(entry.key, fmt::format("{}:{}", origins.source(), entry.line));
  if (entry.key == "quantization_config")
    origins.refuse(entry.key, "the weights are quantized; start from a folder of unquantized ones");
  origins.refuse(entry.key, "would change the maths, and only {} is implemented{}", rule->second,
                 kWayOut);
}

// A later entry replaces an earlier one, since some versions write a key under both of its names.
void put(YamlValue& block, const YamlValue& entry) {
  const Block& model = *v1::Model::descriptor();
  std::erase_if(block.items, [&](const YamlValue& item) {
    return find_key(model, item.key) == find_key(model, entry.key);
  });
  if (entry.kind != Kind::kNull) block.items.push_back(entry);
}

// `rope_parameters` of transformers 5 holds both of the older `rope_theta` and `rope_scaling`.
void add_rope(const Family& family, const YamlValue& rope, YamlValue& block, Origins& origins) {
  YamlValue scaling{Kind::kMap, rope.line, "rope_scaling"};
  for (const YamlValue& entry : rope.items) {
    if (entry.kind == Kind::kNull || check_fixed(family, entry, origins)) continue;
    if (entry.key == "rope_theta") {
      put(block, entry);
    } else if (entry.key != "type" || rope.entry("rope_type") == nullptr) {
      scaling.items.push_back(entry);
    }
  }
  // The type goes first, so that a refusal names a type that is not implemented, not one of its
  // keys.
  std::ranges::stable_partition(scaling.items,
                                [](const YamlValue& entry) { return entry.key.ends_with("type"); });
  if (!scaling.items.empty() && scaling.items.front().text != "default") put(block, scaling);
}

// Qwen's files name a window whether or not they use it. The model gets one only if it does.
void apply_window_switch(const Family& family, const YamlValue& config, v1::Model& model) {
  const YamlValue* used = config.entry("use_sliding_window");
  const bool is_named = std::ranges::count(config.items, "sliding_window", &YamlValue::key) > 0;
  if (!is_named) model.set_sliding_window(4096);
  if (family.keys.contains("layer_types") && model.layer_types().empty()) {
    const YamlValue* given = config.entry("max_window_layers");
    const std::int64_t first = parse_integer(given != nullptr ? given->text : "").value_or(28);
    for (int layer = 0; layer < model.num_hidden_layers(); ++layer)
      model.add_layer_types(layer < first ? "full_attention" : "sliding_attention");
  }
  const bool has_layer = model.layer_types().empty() ||
                         std::ranges::count(model.layer_types(), "sliding_attention") > 0;
  if (used != nullptr && parse_switch(used->text) == true && has_layer &&
      model.has_sliding_window())
    return;
  model.clear_sliding_window();
  model.clear_layer_types();
}

const Family& family_of(const YamlValue& config, Origins& origins) {
  const YamlValue* type = config.entry("model_type");
  if (type == nullptr)
    origins.refuse("model_type", "is missing, so this is no Hugging Face config");
  const std::string name = absl::AsciiStrToLower(type->text);
  std::vector<std::string> known;
  for (const Family& family : all_families()) {
    if (family.type == name || family.published_types.contains(name)) return family;
    known.push_back(family.type);
  }
  origins.record("model_type", fmt::format("{}:{}", origins.source(), type->line));
  origins.refuse("model_type", "takes {}, not \"{:.100}\"{}", fmt::join(known, " or "), type->text,
                 kWayOut);
}

}  // namespace

v1::Model read_hugging_face_config(const fs::path& path, std::vector<std::string>& unknown) {
  Origins origins(path);
  const YamlValue config = parse_yaml(read_settings_file(path), path);
  const Family& family = family_of(config, origins);

  YamlValue block{.kind = Kind::kMap, .items = {{Kind::kScalar, 1, "type", family.type}}};
  for (const auto& [key, value] : family.config_defaults)
    put(block, {Kind::kScalar, 1, key, value});
  for (const YamlValue& entry : config.items) {
    if (entry.key == "rope_scaling" || entry.key == "rope_parameters") continue;
    const Field* field = find_key(*v1::Model::descriptor(), entry.key);
    if (field != nullptr && entry.key != "lora" &&
        family.keys.contains(std::string(field->name()))) {
      put(block, entry);
    } else if (entry.kind != Kind::kNull && !check_fixed(family, entry, origins) &&
               !is_harmless(entry.key) && !family.harmless.contains(entry.key)) {
      unknown.push_back(fmt::format("{:.60}", entry.key));
    }
  }
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    const YamlValue* rope = config.entry(key);
    if (rope != nullptr && rope->kind != Kind::kMap) origins.refuse(key, "takes a block of keys");
    if (rope == nullptr || rope->items.empty()) continue;
    add_rope(family, *rope, block, origins);
    break;
  }
  v1::Model model;
  try {
    read_tree(block, "model", model, origins);
  } catch (const Error& error) {
    throw Error(error.kind(), error.what() + std::string(kWayOut), error.key());
  }
  if (family.has_window_switch) apply_window_switch(family, config, model);
  return model;
}

}  // namespace muond
