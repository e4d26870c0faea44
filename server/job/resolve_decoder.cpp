#include "server/job/resolve_decoder.h"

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
  resolve_heads(model, spec, origins);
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
  if (model.num_experts_per_tok() > model.num_experts()) {
    origins.refuse("model.num_experts_per_tok", "{} is above num_experts ({})",
                   model.num_experts_per_tok(), model.num_experts());
  }
  if (std::int64_t{model.num_experts()} * model.num_hidden_layers() > kMostExpertsInAll) {
    origins.refuse("model.num_experts", "the limit over all layers is {}", kMostExpertsInAll);
  }
  if (model.has_lora() && !model.lora().has_alpha())
    model.mutable_lora()->set_alpha(model.lora().rank());
  if (job.training().muon().has_qk_clip()) check_qk_clip(model, spec, origins);
}

}  // namespace muond
