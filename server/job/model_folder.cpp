#include "server/job/model_folder.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <map>

#include "common/text_file.h"
#include "server/schema/binder.h"
#include "server/schema/keys.h"
#include "server/schema/scalars.h"

namespace muond {
namespace {

using Kind = YamlValue::Kind;

const YamlValue* entry_of(const YamlValue& block, std::string_view key) {
  const auto found = std::ranges::find(block.items, key, &YamlValue::key);
  return found == block.items.end() || found->kind == Kind::kNull ? nullptr : &*found;
}

// Settings that `transformers` acts on and muond has in one form only.
void check_implemented(const YamlValue& entry, Origins& origins) {
  static const std::map<std::string, std::string> only{
      {"add_cross_attention", "false"},  {"is_causal", "true"},
      {"layer_types", "full_attention"}, {"partial_rotary_factor", "1"},
      {"quantization_config", "null"},   {"scale_attn_by_inverse_layer_idx", "false"},
      {"scale_attn_weights", "true"},    {"use_sliding_window", "false"},
  };
  const auto rule = only.find(entry.key);
  if (rule == only.end()) return;
  const auto is_allowed = [&](const YamlValue& value) {
    const std::optional<double> number = parse_number(value.text);
    return number ? number == parse_number(rule->second)
                  : absl::AsciiStrToLower(value.text) == rule->second;
  };
  if (entry.kind == Kind::kList ? std::ranges::all_of(entry.items, is_allowed) : is_allowed(entry))
    return;
  origins.record(entry.key, fmt::format("{}:{}", origins.source(), entry.line));
  origins.refuse(entry.key, "would change the maths, and only {} is implemented", rule->second);
}

// `rope_parameters` of transformers 5 holds both of the older `rope_theta` and `rope_scaling`.
void add_rope(const YamlValue& rope, YamlValue& block, Origins& origins) {
  YamlValue scaling{Kind::kMap, rope.line, "rope_scaling"};
  for (const YamlValue& entry : rope.items) {
    check_implemented(entry, origins);
    if (entry.key == "rope_theta") {
      std::erase_if(block.items, [](const YamlValue& own) { return own.key == "rope_theta"; });
      block.items.push_back(entry);
    } else if (entry.key != "partial_rotary_factor" && entry.kind != Kind::kNull &&
               (entry.key != "type" || entry_of(rope, "rope_type") == nullptr)) {
      scaling.items.push_back(entry);
    }
  }
  // First, so that a kind that is not implemented is what a refusal names.
  const auto is_type = [](const YamlValue& entry) { return entry.key.ends_with("type"); };
  std::ranges::stable_partition(scaling.items, is_type);
  if (!scaling.items.empty() && scaling.items.front().text != "default")
    block.items.push_back(scaling);
}

// Keeps the keys that a model of this type has. `transformers` passes over the others too.
v1::Model read_hugging_face_config(const fs::path& path) {
  Origins origins(path);
  const YamlValue config = parse_yaml(read_settings_text(path), path);
  const YamlValue* type = entry_of(config, "model_type");
  if (type == nullptr)
    origins.refuse("model_type", "is missing, so this is no Hugging Face config");

  YamlValue block{.kind = Kind::kMap, .items = {*type}};
  block.items.front().key = "type";
  for (const YamlValue& entry : config.items) {
    if (entry.kind == Kind::kNull || entry.key == "rope_scaling" || entry.key == "lora") continue;
    check_implemented(entry, origins);
    const Field* field = find_key(*v1::Model::descriptor(), entry.key);
    if (field != nullptr &&
        std::ranges::count(key_of(*field).types(), absl::AsciiStrToLower(type->text)) > 0) {
      // Some versions write a key under both of its names.
      std::erase_if(block.items, [&](const YamlValue& own) {
        return find_key(*field->containing_type(), own.key) == field;
      });
      block.items.push_back(entry);
    }
  }
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    const YamlValue* rope = entry_of(config, key);
    if (rope != nullptr && rope->kind != Kind::kMap) origins.refuse(key, "takes a block of keys");
    if (rope == nullptr || rope->items.empty()) continue;
    add_rope(*rope, block, origins);
    break;
  }

  v1::Model model;
  read_tree(block, "model", model, origins);
  return model;
}

void read_exported(const fs::path& folder, v1::Job& job, const Origins& origins) {
  const fs::path path = folder / "muond.json";
  if (!fs::exists(path))
    origins.refuse("model.from", "there is no {}, which `muond.export` writes", path.string());
  const YamlValue about = parse_yaml(read_settings_text(path), path);
  const YamlValue* size = entry_of(about, "micro_batch_size");
  const std::int64_t exported = size == nullptr ? 0 : parse_integer(size->text).value_or(0);
  if (exported < 1 || exported > INT32_MAX)
    origins.refuse("model.from", "{} is damaged; export again", path.string());
  if (job.training().has_micro_batch_size() && job.training().micro_batch_size() != exported) {
    origins.refuse("training.micro_batch_size",
                   "is {}, but the model was exported for {} samples at a time",
                   job.training().micro_batch_size(), exported);
  }
  job.mutable_training()->set_micro_batch_size(static_cast<int>(exported));
  if (const YamlValue* device = entry_of(about, "device");
      device != nullptr && (device->text == "cpu" || device->text == "cuda") &&
      (!job.resources().has_device() || job.resources().device() == "auto")) {
    job.mutable_resources()->set_device(device->text);
  }
}

}  // namespace

void read_model_folder(WrittenJob& written) {
  auto& [job, origins] = written;
  const v1::Model& given = job.model();
  if (!given.has_from() || given.type() == "replay") return;
  const fs::path folder = given.from();
  if (given.type() == "exported") {
    read_exported(folder, job, origins);
    return;
  }
  if (!fs::exists(folder / "config.json")) {
    origins.refuse(
        "model.from",
        "there is no config.json in {}; give a folder that holds a Hugging Face model, as "
        "`hf download NAME --local-dir FOLDER` makes, or give model.type",
        folder.string());
  }
  v1::Model model = read_hugging_face_config(folder / "config.json");
  if (given.has_type() && given.type() != model.type()) {
    origins.refuse("model.type", "is {}, but {} holds a {}", given.type(), folder.string(),
                   model.type());
  }
  if (!given.mlp_only_layers().empty()) model.clear_mlp_only_layers();
  if (!given.eos_token_id().empty()) model.clear_eos_token_id();
  model.MergeFrom(given);
  *job.mutable_model() = model;
}

std::vector<fs::path> tokenizer_files(const v1::Model& model, std::vector<std::string>& notes) {
  std::vector<fs::path> files;
  if (!model.has_from() || !model.has_hidden_size()) return files;
  if (!fs::exists(model.from())) {
    notes.push_back(fmt::format("{} has gone, so the export has no tokenizer", model.from()));
  }
  for (const char* name :
       {"added_tokens.json", "chat_template.jinja", "chat_template.json", "generation_config.json",
        "merges.txt", "special_tokens_map.json", "tokenizer.json", "tokenizer.model",
        "tokenizer_config.json", "vocab.json"}) {
    if (const fs::path path = fs::path(model.from()) / name; fs::exists(path))
      files.push_back(path);
  }
  return files;
}

}  // namespace muond
