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
};

// A PyTorch module, as `muond.export` compiled it.
[[nodiscard]] std::unique_ptr<Workload> make_exported_workload(const ExportedSpec& spec);

struct PythonSpec {
  // The resolved job, as JSON.
  std::string job;
  // The copy of the task's own modules. If there is none, the originals are read, and then with
  // `keeps_code` copied there.
  fs::path code;
  bool keeps_code = false;
  // A model that will not train may leave its weights unread.
  bool trains = true;
  Batching batching;
  // The data of a `transformers` model, which gives the vocabulary's size itself.
  std::optional<TokenDataSpec> tokens;
  std::optional<fs::path> from;
  bool has_lora = false;
  std::optional<fs::path> adapter;
  std::optional<double> qk_clip;
};

// A `muond.Task` or a model of `transformers`, in the Python process that this rank is.
[[nodiscard]] std::unique_ptr<Workload> make_python_workload(PythonSpec spec);

// The `base_digest` of a `transformers` model with LoRA on this folder.
[[nodiscard]] std::string transformers_digest(const fs::path& folder);

// The parameters of that model that checkpoints of formats 1 and 2 hold in Muon's order. There are
// none outside a Python process.
[[nodiscard]] std::vector<ParameterSpec> reordered_in_format_2(const std::string& job,
                                                               const std::string& model_config);

struct TransformersExport {
  // The resolved job and the model's config.json, as JSON.
  std::string job;
  std::string model_config;
  // The export's type, as in ExportOptions.
  std::string dtype;
  std::int64_t max_shard_bytes = 0;
  bool adapter = false;
  // What the checkpoint lacks comes from the job's `model.from`.
  bool reads_base = false;
};

// Turns the `model.safetensors` in `folder` into the files that `transformers` or `peft` loads.
void export_through_transformers(const TransformersExport& how, const fs::path& folder);

// Recorded weights and gradients, as one lane.
[[nodiscard]] std::unique_ptr<Workload> make_replay_workload(const fs::path& file);

}  // namespace muond
