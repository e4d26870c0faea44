#include "worker/checkpoint/export.h"

#include <c10/util/accumulate.h>
#include <fcntl.h>

#include <nlohmann/json.hpp>

#include "common/json.h"
#include "models/families/family.h"
#include "models/weights_file.h"
#include "models/workloads.h"
#include "worker/checkpoint/checkpoint_reader.h"
#include "worker/job/job_workload.h"

namespace muond {
namespace {

std::string hugging_face_config(const v1::Model& model) {
  const Family& family = *find_family(model.type());
  nlohmann::json config = nlohmann::json::parse(to_json(model));
  for (const char* own : {"type", "from", "lora"}) config.erase(own);
  config["model_type"] = model.type();
  config["architectures"] = {family.architecture};
  config["dtype"] = "float32";
  // These are written as null. Left out, they would take the class's defaults, and an ordinary byte
  // could then end a generated text.
  for (const char* token : {"bos_token_id", "eos_token_id"}) config.emplace(token, nullptr);
  if (model.eos_token_id_size() == 1) config["eos_token_id"] = model.eos_token_id(0);
  if (model.has_rope_scaling()) config["rope_scaling"]["rope_type"] = model.rope_scaling().type();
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

}  // namespace

void export_model(const fs::path& checkpoint, const fs::path& folder) {
  const CheckpointReader reader(checkpoint);
  make_directories(folder);
  File weights(folder / "model.safetensors", O_WRONLY | O_CREAT | O_TRUNC);
  if (const v1::Model& model = reader.manifest().job().model(); model.has_hidden_size()) {
    write_decoder(reader.rows(), DecoderLayout(decoder_spec(model)), weights);
    replace_file(folder / "config.json", hugging_face_config(model));
    return;
  }
  std::vector<ParameterSpec> parameters;
  for (const v1::SavedParameter& saved : reader.manifest().parameters()) {
    parameters.push_back({.name = saved.name(),
                          .shape = {saved.shape().begin(), saved.shape().end()},
                          .aliases = {saved.aliases().begin(), saved.aliases().end()}});
  }
  std::optional<SafetensorsFile> buffers;
  if (reader.manifest().has_buffers())
    buffers.emplace("", checkpoint / reader.manifest().buffers().name());
  write_module(reader.rows(), parameters, buffers ? &*buffers : nullptr, weights);
  if (const v1::Manifest& manifest = reader.manifest(); !manifest.model_config().empty())
    export_through_transformers(to_json(manifest.job()), manifest.model_config(), folder);
}

}  // namespace muond
