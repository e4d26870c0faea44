#include "worker/job/job_workload.h"

#include <cmath>

#include "common/formats/experiment.h"
#include "common/formats/json.h"
#include "common/formats/model_kind.h"
#include "core/base/fail.h"
#include "models/families/family.h"

namespace muond {
namespace {

bool holds_out_end(const v1::Job& job) {
  const v1::Data& data = job.data();
  return data.has_validation_split() ? data.validation_split() == "end" : has_rules_of_0_2(job);
}

// The files under `key`, or their tokens if those are in the cache.
template <typename Paths>
TokenFiles files_of(const v1::Job& job, std::string key, const Paths& paths) {
  const v1::Data& data = job.data();
  const auto cached = std::ranges::find(data.tokenized(), key, &v1::Tokenized::source);
  if (cached != data.tokenized().end()) return {std::move(key), {cached->folder()}};
  return {std::move(key), {paths.begin(), paths.end()}, has_rules_of_0_2(job)};
}

// Only letters, digits, _ and - are in a scalar's name.
std::string name_of(const v1::Source& source, const std::vector<TokenSource>& earlier) {
  if (source.has_name()) return source.name();
  fs::path path = source.train(0);
  while (path.has_relative_path() &&
         (!path.has_filename() || path.filename().native().find('*') != std::string::npos))
    path = path.parent_path();
  std::string name = path.stem().native().substr(0, 30);
  std::ranges::replace_if(name, [](unsigned char c) { return !std::isalnum(c) && c != '-'; }, '_');
  const bool is_taken = std::ranges::count(earlier, name, &TokenSource::name) > 0;
  return is_taken ? fmt::format("{}-{}", name, earlier.size()) : name;
}

double yarn_sharpness(double factor, double weight) { return 1 + weight * std::log(factor) / 10; }

DecoderSpec::Latent latent_of(const v1::Model& model) {
  const v1::RopeScaling& rope = model.rope_scaling();
  const double sharpness =
      rope.mscale_all_dim() > 0 ? yarn_sharpness(rope.factor(), rope.mscale_all_dim()) : 1;
  return {model.q_lora_rank(),      model.kv_lora_rank(), model.qk_nope_head_dim(),
          model.qk_rope_head_dim(), model.v_head_dim(),   model.rope_interleave(),
          sharpness * sharpness};
}

DecoderSpec::RopeScaling rope_scaling_of(const v1::RopeScaling& rope) {
  using Rule = DecoderSpec::RopeScaling::Rule;
  const std::int64_t length = rope.original_max_position_embeddings();
  if (rope.type() == "linear") return {Rule::kLinear, rope.factor()};
  if (rope.type() == "llama3")
    return {Rule::kLlama3, rope.factor(), rope.low_freq_factor(), rope.high_freq_factor(), length};
  const auto sharpness = std::bind_front(yarn_sharpness, rope.factor());
  const double usual = rope.mscale() > 0 && rope.mscale_all_dim() > 0
                           ? sharpness(rope.mscale()) / sharpness(rope.mscale_all_dim())
                           : sharpness(1);
  return {Rule::kYarn,
          rope.factor(),
          rope.beta_slow(),
          rope.beta_fast(),
          length,
          rope.truncate(),
          rope.has_attention_factor() ? rope.attention_factor() : usual};
}

LanguageSpec language_spec(const v1::Job& job) {
  LanguageSpec spec{.decoder = decoder_spec(job.model()),
                    .data = token_spec(job),
                    .batching = batching_of(job.training()),
                    .activation_checkpointing = job.training().activation_checkpointing()};
  spec.decoder.has_plain_kernels = has_plain_kernels(job);
  if (job.model().has_from()) spec.from = job.model().from();
  if (job.training().muon().has_qk_clip()) spec.qk_clip = job.training().muon().qk_clip();
  return spec;
}

PythonSpec python_spec(const v1::Job& job, const fs::path& code, Purpose purpose) {
  PythonSpec spec{to_json(job), code, purpose == Purpose::kAdmit, purpose == Purpose::kTrain,
                  batching_of(job.training())};
  if (kind_of(job.model()).is_language_model) spec.tokens = token_spec(job);
  if (job.model().has_from()) spec.from = job.model().from();
  spec.has_lora = job.model().has_lora();
  if (job.training().muon().has_qk_clip()) spec.qk_clip = job.training().muon().qk_clip();
  if (job.model().lora().has_from()) spec.adapter = job.model().lora().from();
  return spec;
}

ExportedSpec exported_spec(const v1::Job& job) {
  const v1::Data& data = job.data();
  ExportedSpec spec{job.model().from(), job.resources().device(), {}, batching_of(job.training())};
  for (const v1::Task& task : data.tasks()) {
    spec.tasks.push_back({task.name(),
                          task.train(),
                          {},
                          data.validation_fraction(),
                          task.weight(),
                          holds_out_end(job)});
    if (task.has_validation()) spec.tasks.back().validation = task.validation();
  }
  if (!data.tasks().empty()) return spec;
  spec.tasks.push_back({"", data.train(0), {}, data.validation_fraction(), 1, holds_out_end(job)});
  if (!data.validation().empty()) spec.tasks.back().validation = data.validation(0);
  return spec;
}

}  // namespace

Batching batching_of(const v1::Training& training) {
  return {training.batch_size(), training.micro_batch_size(),
          static_cast<std::uint64_t>(training.seed())};
}

TokenDataSpec token_spec(const v1::Job& job) {
  const v1::Data& data = job.data();
  TokenDataSpec spec{.validation_fraction = data.validation_fraction(),
                     .holds_out_end = holds_out_end(job),
                     .takes_json_as_text = has_rules_of_0_2(job),
                     .format = data.format(),
                     .sequence_length = data.sequence_length(),
                     .vocab_size = job.model().vocab_size(),
                     .packs = !data.has_packing() || data.packing(),
                     .loss_on = data.loss_on()};
  for (const v1::Source& source : data.mixture()) {
    const std::string key = fmt::format("data.mixture[{}].", spec.sources.size());
    spec.sources.push_back({files_of(job, key + "train", source.train()),
                            files_of(job, key + "validation", source.validation()), source.weight(),
                            name_of(source, spec.sources)});
  }
  spec.sources.push_back({files_of(job, "data.train", data.train()),
                          files_of(job, "data.validation", data.validation())});
  return spec;
}

DecoderSpec decoder_spec(const v1::Model& model) {
  const Family* family = find_family(model.type());
  if (family == nullptr)
    refuse_key("model.type", "this muon-worker does not know {}; is it older than muond?",
               model.type());
  DecoderSpec spec = family->spec;
  spec.qkv_bias = spec.qkv_bias || model.attention_bias();
  spec.output_bias = spec.output_bias || model.attention_bias();
  spec.mlp_bias = spec.mlp_bias || model.mlp_bias();
  spec.vocab_size = model.vocab_size();
  spec.hidden_size = model.hidden_size();
  spec.intermediate_size = model.intermediate_size();
  spec.layers = model.num_hidden_layers();
  spec.heads = model.num_attention_heads();
  spec.key_heads = model.has_num_key_value_heads() ? model.num_key_value_heads() : spec.heads;
  spec.head_dim = model.has_head_dim() ? model.head_dim() : spec.hidden_size / spec.heads;
  if (!spec.names.latent.up.empty()) {
    const DecoderSpec::Latent& latent = spec.latent.emplace(latent_of(model));
    spec.head_dim = std::max(latent.plain + latent.rotary, latent.values);
  }
  spec.max_positions = model.max_position_embeddings();
  spec.norm_eps = spec.norm_has_bias ? model.layer_norm_epsilon() : model.rms_norm_eps();
  spec.rope_theta = model.rope_theta();
  if (model.has_rope_scaling()) spec.rope_scaling = rope_scaling_of(model.rope_scaling());
  spec.ties_embeddings = model.tie_word_embeddings();
  spec.initializer_range = model.initializer_range();
  spec.activation = model.hidden_act();
  spec.attention_dropout = model.attention_dropout();
  spec.residual_dropout = model.resid_pdrop();
  spec.embedding_dropout = model.embd_pdrop();
  if (model.has_pad_token_id() && spec.honours_padding)
    spec.padding_token = (model.pad_token_id() + spec.vocab_size) % spec.vocab_size;
  spec.experts = routed_experts(model);
  spec.experts_per_token = model.num_experts_per_tok();
  spec.expert_size = model.moe_intermediate_size();
  spec.normalizes_shares = model.norm_topk_prob();
  spec.balancing_weight = model.router_aux_loss_coef();
  if (spec.has_router_bias()) {
    spec.share_factor = model.routed_scaling_factor();
    spec.shared_experts = model.n_shared_experts();
    spec.groups = model.n_group();
    spec.groups_per_token = model.topk_group();
    spec.bias_rate = model.router_bias_rate();
  }
  for (int layer = 0; layer < spec.layers; ++layer) {
    const bool slides =
        model.layer_types().empty() || model.layer_types(layer) == "sliding_attention";
    spec.windows.push_back(slides ? model.sliding_window() : 0);
    spec.has_experts.push_back(spec.experts > 0 && layer >= model.first_k_dense_replace() &&
                               (layer + 1) % std::max(1, model.decoder_sparse_step()) == 0 &&
                               std::ranges::count(model.mlp_only_layers(), layer) == 0);
  }
  if (const v1::Lora& lora = model.lora(); model.has_lora()) {
    std::vector<std::string> targets(lora.targets().begin(), lora.targets().end());
    std::ranges::replace(targets, std::string("all-linear"), std::string("*"));
    std::vector<std::string> saved(lora.modules_to_save().begin(), lora.modules_to_save().end());
    if (lora.train_embeddings()) saved.insert(saved.end(), {spec.names.embedding, spec.names.head});
    spec.lora = {lora.rank(), lora.alpha(), lora.dropout(), targets, saved};
  }
  return spec;
}

std::unique_ptr<Workload> make_workload(const v1::Job& job, const fs::path& code, Purpose purpose) {
  if (kind_of(job.model()).runs_in_python)
    return make_python_workload(python_spec(job, code, purpose));
  if (job.model().type() == "replay") return make_replay_workload(job.model().from());
  if (job.model().type() == "exported") return make_exported_workload(exported_spec(job));
  return make_language_workload(language_spec(job));
}

bool has_plain_kernels(const v1::Job& job) {
  return job.resources().device() == "cuda" && job.training().kernels() == "plain";
}

at::ScalarType weight_type_of(const v1::Job& job) {
  // A Python model keeps FP32 weights, and computes under autocast.
  return job.training().precision() == "bf16" && !kind_of(job.model()).runs_in_python
             ? at::kBFloat16
             : at::kFloat;
}

}  // namespace muond
