#include "worker/checkpoint/export.h"

#include <nlohmann/json.hpp>
#include <set>

#include "common/formats/json.h"
#include "common/formats/model_kind.h"
#include "core/base/fail.h"
#include "models/decoder/pretrained.h"
#include "models/weights_file.h"
#include "models/workloads.h"
#include "worker/checkpoint/checkpoint_reader.h"
#include "worker/checkpoint/export_config.h"
#include "worker/job/job_workload.h"

namespace muond {
namespace {

// With PyTorch's name for it.
std::pair<at::ScalarType, std::string> type_of(const v1::ExportOptions& options) {
  if (options.dtype() == "bf16") return {at::kBFloat16, "bfloat16"};
  if (options.dtype() == "fp16") return {at::kHalf, "float16"};
  if (options.dtype().empty() || options.dtype() == "fp32") return {at::kFloat, "float32"};
  fail(ErrorKind::kInvalid, "--dtype takes fp32, bf16 or fp16");
}

void check_adapter_is_all(const v1::Manifest& manifest, const v1::ExportOptions& options) {
  const v1::Model& model = manifest.job().model();
  if (!model.has_lora() || !model.has_from())
    fail(ErrorKind::kInvalid, "--adapter needs a run with model.lora and model.from");
  if (options.max_shard_bytes() > 0)
    fail(ErrorKind::kInvalid, "--adapter cannot go with --max-shard-size: peft reads one file");
  // python/muond/_worker/language.py knows which modules an adapter of transformers holds.
  if (!kind_of(model).is_built_in) return;
  std::set<std::string> held;
  for (const DecoderLayout layout(decoder_spec(model));
       const ParameterSpec& spec : layout.parameters) {
    if (!spec.frozen) held.insert(spec.name);
  }
  for (const v1::SavedParameter& saved : manifest.parameters()) {
    const bool is_adapter = saved.name().find(".lora_") != std::string::npos;
    if (is_adapter && routed_experts(model) > 0 &&
        saved.name().find(".experts.") != std::string::npos) {
      fail(ErrorKind::kInvalid,
           "--adapter cannot hold {}, since transformers joins the experts into one tensor; export "
           "the merged model",
           saved.name());
    }
    const bool is_untouched =
        manifest.base_digest().empty() ? saved.route() == "frozen" : saved.in_base();
    if (!held.contains(saved.name()) && !is_untouched) {
      fail(ErrorKind::kInvalid, "--adapter would lose what {} has learned; export the merged model",
           saved.name());
    }
  }
}

void require_base(const v1::Manifest& manifest, const v1::Model& model) {
  if (fs::exists(model.from())) return;
  refuse_key("model.from",
             "the checkpoint of step {} holds only what trained, and its base model {} is missing; "
             "put it back, or name its new place with --base",
             manifest.step(), model.from());
}

std::optional<SafetensorsFile> open_buffers(const CheckpointReader& reader) {
  if (!reader.manifest().has_buffers()) return std::nullopt;
  return std::make_optional<SafetensorsFile>("",
                                             reader.path() / reader.manifest().buffers().name());
}

// peft saves a router's bias with the router. Any other must still be the base's.
OutgoingTensors router_biases_in_adapter(const CheckpointReader& reader, const v1::Model& model,
                                         const DecoderLayout& layout,
                                         const SafetensorsFile& buffers) {
  OutgoingTensors saved = module_tensors(reader.rows(), {}, &buffers, at::kFloat);
  std::optional<Pretrained> base;
  for (const DecoderLayout::Layer& layer : layout.layers) {
    if (!layer.router || !layer.router_bias || !layout.parameters[*layer.router].frozen) continue;
    require_base(reader.manifest(), model);
    if (!base) base.emplace(model.from(), layout);
    const std::string& name = layout.router_biases[*layer.router_bias];
    if (!SafetensorsFile::read(buffers.entries().at(name), 0, layout.spec.experts)
             .equal(base->router_bias(*layer.router_bias))) {
      fail(ErrorKind::kInvalid,
           "--adapter would lose {}, which model.router_bias_rate has moved; export the merged "
           "model",
           name);
    }
    std::erase_if(saved, [&](const OutgoingTensor& bias) { return bias.about.name == name; });
  }
  return saved;
}

void export_decoder(CheckpointReader& reader, const v1::Model& model,
                    const v1::ExportOptions& options, const fs::path& folder) {
  const DecoderLayout layout(decoder_spec(model));
  const auto [type, type_name] = type_of(options);
  const std::optional<SafetensorsFile> buffers = open_buffers(reader);
  if (options.adapter()) {
    // The adapter's config names the base. It need not be here, but must not be another model.
    if (!reader.manifest().base_digest().empty() && fs::exists(model.from()))
      check_base(reader.manifest(), model.from(), Pretrained(model.from(), layout).digest());
    OutgoingTensors biases;
    if (buffers) biases = router_biases_in_adapter(reader, model, layout, *buffers);
    write_weights(adapter_tensors(reader.rows(), layout, type, std::move(biases)),
                  folder / "adapter_model.safetensors", 0);
    return replace_file(folder / "adapter_config.json", adapter_config(model, layout));
  }
  std::optional<Pretrained> base;
  if (!reader.manifest().base_digest().empty()) {
    require_base(reader.manifest(), model);
    const Pretrained& weights = base.emplace(model.from(), layout);
    check_base(reader.manifest(), model.from(), weights.digest());
    reader.add_base([&](const std::string& name) -> RowIndex::Read {
      const auto found = std::ranges::find(layout.parameters, name, &ParameterSpec::name);
      return std::bind_front(&Pretrained::read, &weights,
                             static_cast<int>(found - layout.parameters.begin()));
    });
  }
  OutgoingTensors tensors = decoder_tensors(reader.rows(), layout, type);
  std::ranges::move(module_tensors(reader.rows(), {}, buffers ? &*buffers : nullptr, type),
                    std::back_inserter(tensors));
  write_weights(tensors, folder / "model.safetensors", options.max_shard_bytes());
  replace_file(folder / "config.json", hugging_face_config(model, type_name));
}

// For a task whose module is a model of transformers, `configs` has that library's files by name.
void write_task_configs(const std::string& configs, const std::string& type_name,
                        const fs::path& folder) {
  if (configs.empty()) return;
  nlohmann::json files = nlohmann::json::parse(configs);
  files.at("config.json")["dtype"] = type_name;
  for (const char* name : {"config.json", "generation_config.json"}) {
    if (files.contains(name)) replace_file(folder / name, files[name].dump(2) + "\n");
  }
}

void export_module(const CheckpointReader& reader, const v1::Job& job,
                   const v1::ExportOptions& options, const fs::path& folder) {
  const v1::Manifest& manifest = reader.manifest();
  std::vector<ParameterSpec> parameters;
  for (const v1::SavedParameter& saved : manifest.parameters()) {
    if (saved.in_base()) continue;
    parameters.push_back({.name = saved.name(),
                          .shape = {saved.shape().begin(), saved.shape().end()},
                          .aliases = {saved.aliases().begin(), saved.aliases().end()}});
  }
  const std::optional<SafetensorsFile> buffers = open_buffers(reader);
  const auto write = [&](at::ScalarType type, std::int64_t most_bytes) {
    write_weights(module_tensors(reader.rows(), parameters, buffers ? &*buffers : nullptr, type),
                  folder / "model.safetensors", most_bytes);
  };
  const at::ScalarType type = type_of(options).first;
  if (job.model().type() != "transformers") {
    write(type, options.max_shard_bytes());
    return write_task_configs(manifest.model_config(), type_of(options).second, folder);
  }

  const bool reads_base = !manifest.base_digest().empty() && !options.adapter();
  if (reads_base) require_base(manifest, job.model());
  if (!manifest.base_digest().empty() && fs::exists(job.model().from()))
    check_base(manifest, job.model().from(), transformers_digest(job.model().from()));
  write(at::kFloat, 0);
  export_through_transformers({to_json(job), manifest.model_config(), options.dtype(),
                               options.max_shard_bytes(), options.adapter(), reads_base},
                              folder);
}

}  // namespace

void export_model(const fs::path& checkpoint, const fs::path& folder,
                  const v1::ExportOptions& options, const std::string& adapter) {
  CheckpointReader reader(checkpoint);
  v1::Job job = reader.manifest().job();
  if (!adapter.empty()) job.mutable_model()->mutable_lora()->set_from(adapter);
  if (!options.base().empty()) job.mutable_model()->set_from(options.base());
  if (options.adapter()) check_adapter_is_all(reader.manifest(), options);
  reader.read_in_order_of({});
  if (options.ema()) reader.use_average();
  make_directories(folder);
  kind_of(job.model()).is_built_in ? export_decoder(reader, job.model(), options, folder)
                                   : export_module(reader, job, options, folder);
}

}  // namespace muond
