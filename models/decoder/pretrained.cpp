#include "models/decoder/pretrained.h"

#include <set>

#include "core/base/fail.h"
#include "core/base/wording.h"
#include "models/data/json_input.h"

namespace muond {
namespace {

constexpr std::int64_t kMostExperts = 100'000;

std::set<std::string> weight_files(const fs::path& folder) {
  if (fs::exists(folder / "model.safetensors")) return {"model.safetensors"};
  const fs::path index = folder / "model.safetensors.index.json";
  if (!fs::exists(index)) {
    refuse_key("model.from",
               "{} has neither model.safetensors nor {}; `save_pretrained` in transformers "
               "converts a pytorch_model.bin",
               folder.string(), index.filename().string());
  }
  std::set<std::string> names;
  try {
    const nlohmann::json map = read_json_input("model.from", index).at("weight_map");
    for (const nlohmann::json& name : map) names.insert(name.get<std::string>());
  } catch (const nlohmann::json::exception& error) {
    refuse_key("model.from", "{} is damaged: {}", index.string(), error.what());
  }
  return names;
}

// Buffers that older versions of `transformers` saved.
bool is_derived(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with(".inv_freq");
}

using Entry = SafetensorsFile::Entry;

// `torch.compile` leaves its wrapper in the names of a model, or of each block.
std::string without_wrappers(std::string name) {
  constexpr std::string_view kWrapper = "_orig_mod.";
  for (std::size_t at = name.find(kWrapper); at != std::string::npos; at = name.find(kWrapper))
    name.erase(at, kWrapper.size());
  return name;
}

// Each expert's own matrices, where all experts are saved as one tensor. Otherwise the entry
// itself.
std::map<std::string, Entry> unstacked(const std::string& name, const Entry& entry) {
  const std::string block = name.substr(0, name.rfind('.') + 1);
  std::vector<std::string> parts{"down_proj"};
  if (name.ends_with(".experts.gate_up_proj")) parts = {"gate_proj", "up_proj"};
  const bool is_stack = parts.size() == 2 || name.ends_with(".experts.down_proj");
  if (!is_stack || entry.shape.size() != 3 || entry.size == 0 || entry.shape[0] > kMostExperts ||
      entry.shape[1] % std::ssize(parts) != 0)
    return {{name, entry}};
  Entry matrix = entry;
  matrix.shape = {entry.shape[1] / std::ssize(parts), entry.shape[2]};
  matrix.size = entry.size / entry.shape[0] / std::ssize(parts);
  std::map<std::string, Entry> matrices;
  for (std::int64_t expert = 0; expert < entry.shape[0]; ++expert) {
    for (const std::string& part : parts) {
      matrices.emplace(fmt::format("{}{}.{}.weight", block, expert, part), matrix);
      matrix.offset += matrix.size;
    }
  }
  return matrices;
}

// DeepSeek's files end with a layer that predicts a further token, which `transformers` drops too.
void drop_further_prediction(const DecoderSpec& spec, std::map<std::string, Entry>& entries) {
  const std::string layer = fmt::format("{}.{}.", spec.names.layers, spec.layers);
  if (!entries.contains(layer + "eh_proj.weight")) return;
  std::erase_if(entries, [&](const auto& entry) { return entry.first.starts_with(layer); });
}

// Compares blocks that are spread from the first value to the last.
bool look_alike(const Entry& one, const Entry& other) {
  constexpr std::int64_t kBlocks = 64;
  if (one.shape != other.shape || !at::isFloatingType(one.type) || !at::isFloatingType(other.type))
    return false;
  const std::int64_t all = one.size / static_cast<std::int64_t>(at::elementSize(one.type));
  const std::int64_t count = std::min<std::int64_t>(all, 1 << 14);
  for (std::int64_t block = 0; block <= kBlocks; ++block) {
    const std::int64_t first = (all - count) * block / kBlocks;
    if (!SafetensorsFile::read(one, first, count).equal(SafetensorsFile::read(other, first, count)))
      return false;
  }
  return true;
}

}  // namespace

Pretrained::Pretrained(const fs::path& folder, const DecoderLayout& layout)
    : sources_(layout.parameters.size()) {
  std::map<std::string, Entry> unused;
  for (const std::string& name : weight_files(folder)) {
    for (const auto& [key, entry] : files_.emplace_back("model.from", folder / name).entries()) {
      if (!is_derived(key)) unused.merge(unstacked(without_wrappers(key), entry));
    }
  }

  std::vector<std::string> differences;
  for (std::size_t index = 0; index < sources_.size(); ++index) {
    if (layout.starts[index].is_adapter) continue;
    const ParameterSpec& spec = layout.parameters[index];
    // A model that was saved without its head lacks the first part of each name.
    std::vector<std::string> names = spec.aliases;
    names.push_back(spec.name);
    if (!spec.name.starts_with(layout.spec.names.head))
      names.push_back(spec.name.substr(spec.name.find('.') + 1));
    Source& source = sources_[index];
    source.is_transposed = layout.starts[index].is_stored_transposed;
    for (const std::string& name : names) {
      const auto node = unused.extract(name);
      if (!node) continue;
      if (source.entry && !look_alike(*source.entry, node.mapped())) {
        differences.push_back(fmt::format(
            "{} is tied to the head, but saved with other values; set `model.tie_word_embeddings: "
            "false` to keep both",
            name));
      }
      source.entry = node.mapped();
    }

    std::vector<std::int64_t> shape = spec.shape;
    if (source.is_transposed) std::ranges::reverse(shape);
    if (!source.entry) {
      differences.push_back(spec.name + " is missing");
    } else if (source.entry->shape != shape) {
      differences.push_back(fmt::format("{} has shape {}, not {}", spec.name,
                                        shape_text(source.entry->shape), shape_text(shape)));
    } else if (!at::isFloatingType(source.entry->type)) {
      differences.push_back(spec.name + " is quantized");
    }
  }
  for (const std::string& name : layout.router_biases) {
    const auto node = unused.extract(name);
    if (node && node.mapped().shape == std::vector{layout.spec.experts} &&
        at::isFloatingType(node.mapped().type)) {
      router_biases_.push_back(node.mapped());
    } else {
      differences.push_back(name + " is missing, or is not a number for each expert");
    }
  }
  drop_further_prediction(layout.spec, unused);
  for (const auto& [name, entry] : unused)
    differences.push_back(name + " has no place in the model");
  if (differences.empty()) return;
  refuse_key("model.from", "the weights in {} do not fit the model's keys: {}", folder.string(),
             first_few(differences, 6, "; "));
}

at::Tensor Pretrained::read(int parameter, std::int64_t first, std::int64_t count) const {
  const auto& [entry, is_transposed] = sources_[parameter];
  TORCH_CHECK(entry, "an adapter has no pretrained values");
  if (!is_transposed) return SafetensorsFile::read(*entry, first, count);
  const at::Tensor stored = SafetensorsFile::read(*entry, 0, entry->shape[0] * entry->shape[1]);
  return stored.view(entry->shape).t().flatten().narrow(0, first, count);
}

at::Tensor Pretrained::router_bias(std::size_t number) const {
  const Entry& entry = router_biases_.at(number);
  at::Tensor bias = SafetensorsFile::read(entry, 0, entry.shape.front());
  // No loss or gradient would show it, since the bias only chooses.
  if (bias.isnan().any().item<bool>()) refuse_key("model.from", "a router's bias has a NaN");
  return bias;
}

bool Pretrained::is_bf16() const {
  return std::ranges::all_of(sources_, [](const Source& source) {
    return !source.entry || source.entry->type == at::kBFloat16;
  });
}

void Pretrained::add_to_digest(Hasher& digest) const {
  for (const SafetensorsFile& file : files_) file.file().add_to_digest(digest);
}

std::string Pretrained::digest() const {
  Hasher all;
  for (const SafetensorsFile& file : files_) all.add(file.file().digest());
  return all.hex();
}

}  // namespace muond
