#pragma once

#include "core/base/file.h"
#include "models/data/data_spec.h"
#include "models/families/decoder_spec.h"
#include "models/workload.h"

namespace muond {

// The kinds of workload. Each factory checks the files, and throws kInvalid for the job's key at
// fault.

struct LanguageSpec {
  DecoderSpec decoder;
  // A Hugging Face folder. Without one, the weights start at random.
  std::optional<fs::path> from;
  TokenDataSpec data;
  Batching batching;
  bool activation_checkpointing = false;
  std::optional<double> qk_clip;
};

// A built-in decoder that predicts the next token.
[[nodiscard]] std::unique_ptr<Workload> make_language_workload(LanguageSpec spec);

struct ExportedSpec {
  fs::path folder;
  // cpu or cuda.
  std::string device;
  std::vector<TaskSpec> tasks;
  Batching batching;
  // Without roles, parameters are routed by name and shape alone.
  bool uses_roles = true;
};

// A PyTorch module, as `muond.export` compiled it.
[[nodiscard]] std::unique_ptr<Workload> make_exported_workload(const ExportedSpec& spec);

// Recorded weights and gradients, as one lane.
[[nodiscard]] std::unique_ptr<Workload> make_replay_workload(const fs::path& file);

}  // namespace muond
