#include "models/weights_file.h"

#include <c10/util/accumulate.h>

#include "core/optim/optimizer_state.h"

namespace muond {
namespace {

constexpr std::int64_t kChunkElements = std::int64_t{1} << 20;

void copy_master(const RowIndex& reader, const NamedShape& tensor, File& to) {
  const std::int64_t elements = c10::multiply_integers(tensor.shape);
  for (std::int64_t first = 0; first < elements; first += kChunkElements) {
    to.write(bytes_of(
        reader.read(kMasterKind, tensor.name, first, std::min(kChunkElements, elements - first))));
  }
}

}  // namespace

void write_module(const RowIndex& reader, const std::vector<ParameterSpec>& parameters,
                  const SafetensorsFile* buffers, File& to) {
  std::vector<NamedShape> tensors;
  for (const ParameterSpec& parameter : parameters) {
    tensors.push_back({parameter.name, parameter.shape});
    for (const std::string& alias : parameter.aliases) tensors.push_back({alias, parameter.shape});
  }
  const std::map<std::string, SafetensorsFile::Entry> none;
  const auto& entries = buffers != nullptr ? buffers->entries() : none;
  for (const auto& [name, entry] : entries) tensors.push_back({name, entry.shape, entry.type});
  to.write(safetensors_header(tensors));

  for (const ParameterSpec& parameter : parameters) {
    for (std::size_t copy = 0; copy <= parameter.aliases.size(); ++copy)
      copy_master(reader, {parameter.name, parameter.shape}, to);
  }
  for (const auto& [name, entry] : entries) {
    for (std::int64_t done = 0; done < entry.size; done += kChunkElements)
      to.write(entry.file.read(entry.offset + done, std::min(kChunkElements, entry.size - done)));
  }
}

void write_decoder(const RowIndex& reader, const DecoderLayout& layout, File& to) {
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

}  // namespace muond
