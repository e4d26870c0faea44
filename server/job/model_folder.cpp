#include "server/job/model_folder.h"

#include <algorithm>
#include <regex>

#include "common/formats/experiment.h"
#include "common/formats/model_kind.h"
#include "common/formats/text_file.h"
#include "core/base/wording.h"
#include "models/families/family.h"
#include "server/job/hugging_face_config.h"
#include "server/schema/scalars.h"
#include "server/schema/yaml_tree.h"

namespace muond {
namespace {

void read_exported(const fs::path& folder, v1::Job& job, const Origins& origins) {
  const fs::path path = folder / "muond.json";
  if (!fs::exists(path))
    origins.refuse("model.from", "there is no {}, which `muond.export` writes", path.string());
  const YamlValue about = parse_yaml(read_settings_file(path), path);
  const YamlValue* size = about.entry("micro_batch_size");
  const std::int64_t exported = size == nullptr ? 0 : parse_integer(size->text).value_or(0);
  if (exported < 1 || exported > INT32_MAX)
    origins.refuse("model.from", "{} is damaged; export again", path.string());
  if (job.training().has_micro_batch_size() && job.training().micro_batch_size() != exported) {
    origins.refuse("training.micro_batch_size",
                   "is {}, but the model was exported for {} samples at a time",
                   job.training().micro_batch_size(), exported);
  }
  job.mutable_training()->set_micro_batch_size(static_cast<int>(exported));
  if (const YamlValue* device = about.entry("device");
      device != nullptr && (device->text == "cpu" || device->text == "cuda") &&
      (!job.resources().has_device() || job.resources().device() == "auto")) {
    job.mutable_resources()->set_device(device->text);
  }
}

constexpr std::string_view kAdapterConfig = "adapter_config.json";

YamlValue read_adapter_config(const fs::path& folder) {
  return parse_yaml(read_settings_file(folder / kAdapterConfig), folder / kAdapterConfig);
}

std::string text_of(const YamlValue& config, const std::string& key) {
  const YamlValue* value = config.entry(key);
  return value == nullptr ? "" : value->text;
}

// peft reads the adapter's config. The job repeats its sizes, for whoever inspects the run.
void take_adapters_keys(v1::Model& model, const Origins& origins) {
  v1::Lora& lora = *model.mutable_lora();
  if (!fs::exists(fs::path(lora.from()) / kAdapterConfig))
    origins.refuse("model.lora.from", "there is no {} in {}", kAdapterConfig, lora.from());
  if (model.has_type() && model.type() != "transformers")
    origins.refuse("model.type", "an adapter trains on through peft; give `transformers`");
  model.set_type("transformers");
  const YamlValue config = read_adapter_config(lora.from());
  const auto rank = static_cast<int>(parse_integer(text_of(config, "r")).value_or(0));
  const double alpha = parse_number(text_of(config, "lora_alpha")).value_or(0);
  if (text_of(config, "peft_type") != "LORA" || rank < 1 || alpha <= 0)
    origins.refuse("model.lora.from", "{} holds no LoRA adapter", lora.from());
  if ((lora.has_rank() && lora.rank() != rank) || (lora.has_alpha() && lora.alpha() != alpha) ||
      !lora.targets().empty()) {
    origins.refuse("model.lora",
                   "the adapter in {} has its own rank, alpha and targets; remove these",
                   lora.from());
  }
  lora.set_rank(rank);
  lora.set_alpha(alpha);
  if (!lora.has_dropout())
    lora.set_dropout(parse_number(text_of(config, "lora_dropout")).value_or(0));
}

}  // namespace

bool stops_at(const fs::path& folder, int token) {
  const auto is_token = [&](const YamlValue& value) { return parse_integer(value.text) == token; };
  return std::ranges::any_of(
      std::array{"generation_config.json", "config.json"}, [&](const char* name) {
        if (!fs::exists(folder / name)) return false;
        const YamlValue config = parse_yaml(read_settings_file(folder / name), folder / name);
        const YamlValue* ends = config.entry("eos_token_id");
        return ends != nullptr && (is_token(*ends) || std::ranges::any_of(ends->items, is_token));
      });
}

bool put_base_under_adapter(WrittenJob& written) {
  v1::Job& job = written.job;
  const fs::path folder = job.model().from();
  if (!kind_of(job.model()).is_language_model || !folder.is_absolute() ||
      !fs::exists(folder / kAdapterConfig) || fs::exists(folder / "config.json"))
    return false;
  const YamlValue config = read_adapter_config(folder);
  const std::string base = text_of(config, "base_model_name_or_path");
  const bool is_here = !base.empty() && fs::exists(folder.parent_path() / base / "config.json");
  static const std::regex hub_name(R"(\w[\w.-]*(/[\w.-]+)?)");
  if (!is_here && !std::regex_match(base, hub_name)) {
    written.origins.refuse("model.from",
                           "{} holds an adapter, whose base \"{}\" is not there; give the base "
                           "here, and the adapter in model.lora.from",
                           folder.string(), base);
  }
  v1::Model& model = *job.mutable_model();
  model.mutable_lora()->set_from(folder);
  model.set_from(is_here ? (folder.parent_path() / base).lexically_normal().string() : base);
  model.clear_hub_name();
  model.clear_revision();
  if (const std::string revision = text_of(config, "revision"); !is_here && !revision.empty())
    model.set_revision(revision);
  if (job.data().tokenizer() == folder && !fs::exists(folder / "tokenizer_config.json"))
    job.mutable_data()->set_tokenizer(model.from());
  return true;
}

void read_model_folder(WrittenJob& written) {
  v1::Job& job = written.job;
  const Origins& origins = written.origins;
  const v1::Model& given = job.model();
  if (!given.has_from() || given.type() == "replay" || given.type() == "python") return;
  const fs::path folder = given.from();
  if (given.type() == "exported") {
    read_exported(folder, job, origins);
    return;
  }
  if (!fs::exists(folder / "config.json")) {
    origins.refuse(
        "model.from",
        "there is no config.json in {}; give a folder that holds a Hugging Face model or an "
        "OWNER/NAME on the Hub, or give model.type",
        folder.string());
  }
  if (given.lora().has_from()) {
    take_adapters_keys(*job.mutable_model(), origins);
    written.default_python();
  }
  if (given.type() == "transformers") return;
  std::vector<std::string> unknown;
  v1::Model model = read_hugging_face_config(folder / "config.json", unknown);
  if (!unknown.empty() && !has_rules_of_0_2(job)) {
    origins.refuse(
        "model.from",
        "{}/config.json has keys that muond does not know for {}, and that may change the "
        "maths: {}. `model.type: transformers` trains the model as that library reads it; "
        "or remove the keys, if they mean nothing",
        folder.string(), model.type(), as_utf8(first_few(unknown, 12)));
  }
  if (given.has_type() && given.type() != model.type()) {
    origins.refuse("model.type", "is {}, but {} holds a {}", given.type(), folder.string(),
                   model.type());
  }
  // As in `transformers`, a folder's own config says whether its experts are balanced, unless the
  // job gives the weight. python/muond/_worker/language.py has the same rule.
  if (find_family(model.type())->keys.contains("router_aux_loss_coef") && !has_rules_of_0_2(job)) {
    const YamlValue config =
        parse_yaml(read_settings_file(folder / "config.json"), folder / "config.json");
    const YamlValue* balances = config.entry("output_router_logits");
    if (balances == nullptr || parse_switch(balances->text) != true)
      model.set_router_aux_loss_coef(0);
  }
  if (!given.mlp_only_layers().empty()) model.clear_mlp_only_layers();
  if (!given.layer_types().empty()) model.clear_layer_types();
  if (!given.eos_token_id().empty()) model.clear_eos_token_id();
  model.MergeFrom(given);
  *job.mutable_model() = model;
}

}  // namespace muond
