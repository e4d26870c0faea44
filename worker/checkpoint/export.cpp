#include "worker/checkpoint/export.h"

#include <c10/util/accumulate.h>
#include <fcntl.h>

#include <nlohmann/json.hpp>

#include "common/json.h"
#include "core/optim/optimizer_state.h"
#include "models/decoder/decoder_layout.h"
#include "worker/checkpoint/checkpoint_reader.h"

namespace muond {
namespace {

constexpr std::int64_t kChunkElements = std::int64_t{1} << 20;

std::string hugging_face_config(const v1::Model& model) {
  static const std::map<std::string, std::string> classes{{"llama", "LlamaForCausalLM"},
                                                          {"qwen2", "Qwen2ForCausalLM"},
                                                          {"qwen3", "Qwen3ForCausalLM"},
                                                          {"qwen3_moe", "Qwen3MoeForCausalLM"},
                                                          {"gpt2", "GPT2LMHeadModel"}};
  nlohmann::json config = nlohmann::json::parse(to_json(model));
  for (const char* own : {"type", "from", "lora"}) config.erase(own);
  config["model_type"] = model.type();
  config["architectures"] = {classes.at(model.type())};
  config["dtype"] = "float32";
  // Left out, they would take the class's defaults, and a byte could stop generation.
  for (const char* token : {"bos_token_id", "eos_token_id"}) config.emplace(token, nullptr);
  if (model.eos_token_id_size() == 1) config["eos_token_id"] = model.eos_token_id(0);
  if (model.has_rope_scaling()) config["rope_scaling"]["rope_type"] = model.rope_scaling().type();
  if (model.type() != "gpt2") return config.dump(2) + "\n";

  // GPT-2's config goes by the keys' other names.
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

void copy_master(const CheckpointReader& reader, const NamedShape& tensor, File& to) {
  const std::int64_t elements = c10::multiply_integers(tensor.shape);
  for (std::int64_t first = 0; first < elements; first += kChunkElements) {
    to.write(bytes_of(
        reader.read(kMasterKind, tensor.name, first, std::min(kChunkElements, elements - first))));
  }
}

// Holds one matrix at a time.
void write_decoder(const CheckpointReader& reader, const DecoderLayout& layout, File& to) {
  std::vector<NamedShape> tensors;
  std::vector<int> indices;
  for (int index = 0; index < std::ssize(layout.parameters); ++index) {
    if (layout.starts[index].is_adapter) continue;
    indices.push_back(index);
    tensors.push_back({layout.parameters[index].name, layout.parameters[index].shape});
    if (layout.starts[index].is_stored_transposed) std::ranges::reverse(tensors.back().shape);
  }
  to.write(safetensors_header(tensors));

  const auto whole = [&](int index) {
    const ParameterSpec& spec = layout.parameters[index];
    return reader.read(kMasterKind, spec.name, 0, c10::multiply_integers(spec.shape))
        .view(spec.shape);
  };
  for (std::size_t place = 0; const int index : indices) {
    const NamedShape& tensor = tensors[place++];
    const auto adapted = std::ranges::find(layout.adapted, index, &DecoderLayout::Linear::weight);
    const bool is_transposed = layout.starts[index].is_stored_transposed;
    if (adapted == layout.adapted.end() && !is_transposed) {
      copy_master(reader, tensor, to);
      continue;
    }
    const at::Tensor weight = whole(index);
    if (adapted != layout.adapted.end()) {
      weight.addmm_(whole(adapted->lora_b.value_or(0)), whole(adapted->lora_a.value_or(0)), 1,
                    layout.lora_scale());
    }
    to.write(bytes_of(is_transposed ? weight.t().contiguous() : weight));
  }
}

}  // namespace

void export_model(const fs::path& checkpoint, const fs::path& folder) {
  const CheckpointReader reader(checkpoint);
  make_directories(folder);
  File weights(folder / "model.safetensors", O_WRONLY | O_CREAT | O_TRUNC);
  if (const v1::Model& model = reader.manifest().job().model(); model.has_hidden_size()) {
    write_decoder(reader, DecoderLayout(model), weights);
    replace_file(folder / "config.json", hugging_face_config(model));
    return;
  }
  std::vector<NamedShape> tensors;
  for (const v1::SavedParameter& saved : reader.manifest().parameters()) {
    tensors.push_back({saved.name(), {saved.shape().begin(), saved.shape().end()}});
  }
  weights.write(safetensors_header(tensors));
  for (const NamedShape& tensor : tensors) copy_master(reader, tensor, weights);
}

}  // namespace muond
