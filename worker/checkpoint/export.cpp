#include "worker/checkpoint/export.h"

#include <c10/util/accumulate.h>
#include <fcntl.h>

#include "worker/checkpoint/checkpoint_reader.h"
#include "worker/model/llama.h"
#include "worker/optim/optimizer_state.h"

namespace muond {

void export_model(const fs::path& checkpoint, const fs::path& folder) {
  constexpr std::int64_t kChunkElements = std::int64_t{1} << 20;
  const CheckpointReader reader(checkpoint);
  std::vector<NamedShape> tensors;
  for (const v1::SavedParameter& saved : reader.manifest().parameters()) {
    tensors.push_back({saved.name(), {saved.shape().begin(), saved.shape().end()}});
  }

  make_directories(folder);
  File weights(folder / "model.safetensors", O_WRONLY | O_CREAT | O_TRUNC);
  weights.write(safetensors_header(tensors));
  for (const auto& [name, shape] : tensors) {
    const std::int64_t elements = c10::multiply_integers(shape);
    for (std::int64_t first = 0; first < elements; first += kChunkElements) {
      weights.write(bytes_of(
          reader.read(kMasterKind, name, first, std::min(kChunkElements, elements - first))));
    }
  }

  const v1::Model& model = reader.manifest().job().model();
  if (model.type() == "llama")
    replace_file(folder / "config.json", Llama(model).hugging_face_config());
}

}  // namespace muond
