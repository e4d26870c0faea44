#include "models/weights_file.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>
#include <fcntl.h>

#include <nlohmann/json.hpp>

#include "core/base/fail.h"
#include "core/optim/optimizer_state.h"

namespace muond {
namespace {

using Take = OutgoingTensor::Take;

constexpr std::int64_t kChunkElements = std::int64_t{1} << 20;

OutgoingTensor master(const RowIndex& reader, const ParameterSpec& spec, std::string name,
                      at::ScalarType type) {
  return {{std::move(name), spec.shape, type}, [&reader, &spec](const Take& take) {
            const std::int64_t elements = c10::multiply_integers(spec.shape);
            for (std::int64_t first = 0; first < elements; first += kChunkElements)
              take(reader.read(kMaster.name, spec.name, first,
                               std::min(kChunkElements, elements - first)));
          }};
}

OutgoingTensor stored(const std::string& name, const SafetensorsFile::Entry& entry) {
  return {{name, entry.shape, entry.type}, [&entry](const Take& take) {
            for (std::int64_t done = 0; done < entry.size; done += kChunkElements) {
              std::string bytes =
                  entry.file.read(entry.offset + done, std::min(kChunkElements, entry.size - done));
              take(at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).view(entry.type));
            }
          }};
}

void write_file(std::span<const OutgoingTensor> tensors, const fs::path& path) {
  std::vector<NamedShape> shapes;
  for (const OutgoingTensor& tensor : tensors) shapes.push_back(tensor.about);
  File file(path, O_WRONLY | O_CREAT | O_TRUNC);
  file.write(safetensors_header(shapes));
  for (const OutgoingTensor& tensor : tensors) {
    tensor.produce([&](const at::Tensor& part) {
      const at::Tensor values = part.to(tensor.about.type).contiguous();
      if (values.dtype() != part.dtype() && !values.isfinite().all().item<bool>()) {
        fail(ErrorKind::kInvalid, "{} has a value beyond the range of {}; export in bf16 or fp32",
             tensor.about.name, safetensors_type_name(tensor.about.type));
      }
      file.write(bytes_of(values));
    });
  }
}

}  // namespace

OutgoingTensors module_tensors(const RowIndex& reader, const std::vector<ParameterSpec>& parameters,
                               const SafetensorsFile* buffers, at::ScalarType type) {
  OutgoingTensors tensors;
  for (const ParameterSpec& spec : parameters) {
    tensors.push_back(master(reader, spec, spec.name, type));
    for (const std::string& alias : spec.aliases)
      tensors.push_back(master(reader, spec, alias, type));
  }
  if (buffers == nullptr) return tensors;
  for (const auto& [name, entry] : buffers->entries()) tensors.push_back(stored(name, entry));
  return tensors;
}

OutgoingTensors decoder_tensors(const RowIndex& reader, const DecoderLayout& layout,
                                at::ScalarType type) {
  const auto whole = [&reader, &layout](int index) {
    const ParameterSpec& spec = layout.parameters[index];
    return reader.read(kMaster.name, spec.name, 0, c10::multiply_integers(spec.shape))
        .view(spec.shape);
  };
  OutgoingTensors tensors;
  for (int index = 0; index < std::ssize(layout.parameters); ++index) {
    if (layout.starts[index].is_adapter) continue;
    const ParameterSpec& spec = layout.parameters[index];
    OutgoingTensor& tensor = tensors.emplace_back(master(reader, spec, spec.name, type));
    const auto adapted = std::ranges::find(layout.adapted, index, &DecoderLayout::Linear::weight);
    const bool is_transposed = layout.starts[index].is_stored_transposed;
    if (adapted == layout.adapted.end() && !is_transposed) continue;
    if (is_transposed) std::ranges::reverse(tensor.about.shape);
    tensor.produce = [=, &layout](const Take& take) {
      const at::Tensor weight = whole(index);
      if (adapted != layout.adapted.end()) {
        weight.addmm_(whole(adapted->lora_b.value_or(0)), whole(adapted->lora_a.value_or(0)), 1,
                      layout.lora_scale());
      }
      take(is_transposed ? weight.t() : weight);
    };
  }
  return tensors;
}

OutgoingTensors adapter_tensors(const RowIndex& reader, const DecoderLayout& layout,
                                at::ScalarType type, OutgoingTensors tensors) {
  const OutgoingTensors as_stored = decoder_tensors(reader, layout, type);
  for (const ParameterSpec& spec : layout.parameters) {
    if (spec.frozen) continue;
    const auto stored = std::ranges::find(as_stored, spec.name,
                                          [](const OutgoingTensor& own) { return own.about.name; });
    tensors.push_back(stored != as_stored.end() ? *stored : master(reader, spec, spec.name, type));
    for (const std::string& alias : spec.aliases)
      tensors.push_back(master(reader, spec, alias, type));
  }
  for (OutgoingTensor& tensor : tensors) tensor.about.name.insert(0, "base_model.model.");
  return tensors;
}

void write_weights(const OutgoingTensors& tensors, const fs::path& file, std::int64_t most_bytes) {
  std::vector<OutgoingTensors> shards(1);
  std::int64_t total = 0;
  for (std::int64_t filled = 0; const OutgoingTensor& tensor : tensors) {
    const std::int64_t bytes = c10::multiply_integers(tensor.about.shape) *
                               static_cast<std::int64_t>(at::elementSize(tensor.about.type));
    if (most_bytes > 0 && filled > 0 && filled + bytes > most_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(tensor);
    filled += bytes;
    total += bytes;
  }
  if (shards.size() == 1) return write_file(tensors, file);

  nlohmann::json index{{"metadata", {{"total_size", total}}}};
  for (int number = 1; const OutgoingTensors& shard : shards) {
    const std::string name =
        fmt::format("{}-{:05}-of-{:05}.safetensors", file.stem().string(), number++, shards.size());
    write_file(shard, file.parent_path() / name);
    for (const OutgoingTensor& tensor : shard) index["weight_map"][tensor.about.name] = name;
  }
  replace_file(file.string() + ".index.json", index.dump(2) + "\n");
}

}  // namespace muond
