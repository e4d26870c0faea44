#include "server/job/resolve_decoder.h"

#include "common/formats/model_kind.h"
#include "models/families/family.h"

namespace muond {
namespace {

constexpr std::int64_t kMostExpertsInAll = 100'000;

void resolve_heads(v1::Model& model, const DecoderSpec& spec, const Origins& origins) {
  const int heads = model.num_attention_heads();
  if (!model.has_head_dim() && model.hidden_size() % heads != 0) {
    origins.refuse("model.num_attention_heads", "{} does not divide hidden_size ({})", heads,
                   model.hidden_size());
  }
  if (!spec.is_rotary()) return;

  if (!model.has_head_dim()) model.set_head_dim(model.hidden_size() / heads);
  if (model.head_dim() % 2 != 0) {
    origins.refuse("model.head_dim", "is {}, but rotary positions need an even width",
                   model.head_dim());
  }
  if (!model.has_num_key_value_heads()) model.set_num_key_value_heads(heads);
  if (heads % model.num_key_value_heads() != 0) {
    origins.refuse("model.num_key_value_heads", "{} does not divide num_attention_heads ({})",
                   model.num_key_value_heads(), heads);
  }
}

void resolve_positions(v1::Model& model, const Origins& origins) {
  const v1::RopeScaling& scaling = model.rope_scaling();
  if (scaling.type() == "yarn" && !scaling.has_original_max_position_embeddings()) {
    model.mutable_rope_scaling()->set_original_max_position_embeddings(
        model.max_position_embeddings());
  }
  if (scaling.type() == "llama3" && !scaling.has_original_max_position_embeddings())
    origins.refuse("model.rope_scaling.original_max_position_embeddings", "is missing");
  if (!model.layer_types().empty() && model.layer_types_size() != model.num_hidden_layers()) {
    origins.refuse("model.layer_types", "has {} entries, for {} layers", model.layer_types_size(),
                   model.num_hidden_layers());
  }
  if (!model.layer_types().empty() && !model.has_sliding_window())
    origins.refuse("model.layer_types", "needs model.sliding_window");
  if (scaling.type() == "llama3" && scaling.high_freq_factor() <= scaling.low_freq_factor()) {
    origins.refuse("model.rope_scaling.high_freq_factor", "must be above low_freq_factor");
  }
}

void resolve_latent_heads(v1::Model& model, const Origins& origins) {
  for (const auto& [key, width] : {std::pair{"model.qk_nope_head_dim", model.qk_nope_head_dim()},
                                   std::pair{"model.qk_rope_head_dim", model.qk_rope_head_dim()},
                                   std::pair{"model.v_head_dim", model.v_head_dim()}}) {
    if (width % 2 != 0) origins.refuse(key, "is {}, and must be even", width);
  }
  if (!model.has_num_key_value_heads()) model.set_num_key_value_heads(model.num_attention_heads());
  if (model.num_key_value_heads() == model.num_attention_heads()) return;
  origins.refuse("model.num_key_value_heads",
                 "is {}, but latent attention gives each of the {} heads its own keys and values",
                 model.num_key_value_heads(), model.num_attention_heads());
}

void check_experts(const v1::Model& model, const Origins& origins) {
  const std::string key = model.has_n_routed_experts() ? "n_routed_experts" : "num_experts";
  if (model.num_experts_per_tok() > routed_experts(model)) {
    origins.refuse("model.num_experts_per_tok", "{} is above {} ({})", model.num_experts_per_tok(),
                   key, routed_experts(model));
  }
  if (std::int64_t{routed_experts(model)} * model.num_hidden_layers() > kMostExpertsInAll)
    origins.refuse("model." + key, "the limit over all layers is {}", kMostExpertsInAll);
}

void resolve_groups(v1::Model& model, const Origins& origins) {
  constexpr double kBiasRate = 0.001;
  // A pretrained model's biases stay, as they do in `transformers`.
  if (!model.has_router_bias_rate()) model.set_router_bias_rate(model.has_from() ? 0 : kBiasRate);
  const int size = model.n_routed_experts() / model.n_group();
  if (size < 2 || size * model.n_group() != model.n_routed_experts()) {
    origins.refuse("model.n_group",
                   "{} does not cut n_routed_experts ({}) into groups of 2 or more",
                   model.n_group(), model.n_routed_experts());
  }
  if (model.topk_group() > model.n_group())
    origins.refuse("model.topk_group", "{} is above n_group ({})", model.topk_group(),
                   model.n_group());
  if (model.num_experts_per_tok() <= size * model.topk_group()) return;
  origins.refuse("model.num_experts_per_tok", "{} is above the {} experts in topk_group groups",
                 model.num_experts_per_tok(), size * model.topk_group());
}

void check_qk_clip(const v1::Model& model, const DecoderSpec& spec, const Origins& origins) {
  if (!spec.names.query_norm.empty()) {
    origins.refuse("training.muon.qk_clip",
                   "{} normalises its queries and keys, which would undo it", model.type());
  }
}

}  // namespace

void resolve_decoder(v1::Job& job, const Origins& origins) {
  v1::Model& model = *job.mutable_model();
  const DecoderSpec& spec = find_family(model.type())->spec;
  if (!model.has_intermediate_size()) {
    if (spec.is_gated()) origins.refuse("model.intermediate_size", "is missing. Width of the MLP.");
    model.set_intermediate_size(4 * model.hidden_size());
  }
  spec.names.latent.up.empty() ? resolve_heads(model, spec, origins)
                               : resolve_latent_heads(model, origins);
  if (model.hidden_act() == "swish") model.set_hidden_act("silu");

  const int length = job.data().sequence_length();
  if (!model.has_max_position_embeddings()) model.set_max_position_embeddings(length);
  resolve_positions(model, origins);
  if (length > model.max_position_embeddings()) {
    origins.refuse("data.sequence_length", "{} is above model.max_position_embeddings ({})", length,
                   model.max_position_embeddings());
  }
  if (std::abs(std::int64_t{model.pad_token_id()}) >= model.vocab_size() && spec.honours_padding) {
    origins.refuse("model.pad_token_id", "{} is outside vocab_size ({})", model.pad_token_id(),
                   model.vocab_size());
  }
  check_experts(model, origins);
  if (spec.has_router_bias()) resolve_groups(model, origins);
  if (model.has_lora() && !model.lora().has_alpha())
    model.mutable_lora()->set_alpha(model.lora().rank());
  if (job.training().muon().has_qk_clip()) check_qk_clip(model, spec, origins);
}

}  // namespace muond
