#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>

#include "core/base/stopwatch.h"
#include "core/kernels/staging.h"
#include "models/decoder/decoder_cost.h"
#include "models/decoder/decoder_pass.h"
#include "models/decoder/pretrained.h"
#include "models/decoder/random_start.h"
#include "models/decoder/self_check.h"
#include "models/qk_clip.h"

namespace muond {
namespace {

using Start = DecoderLayout::Start;

class LanguageWorkload final : public Workload {
 public:
  explicit LanguageWorkload(LanguageSpec spec)
      : spec_(std::move(spec)), layout_(spec_.decoder), data_(spec_.data, spec_.batching) {
    if (spec_.from) pretrained_.emplace(*spec_.from, layout_);
  }

  [[nodiscard]] const std::vector<ParameterSpec>& parameters() const override {
    return layout_.parameters;
  }
  [[nodiscard]] std::vector<std::vector<int>> stages() const override { return layout_.stages; }

  [[nodiscard]] std::vector<std::vector<int>> joined_parameters(at::Device device) const override {
    if (device.is_cpu() || spec_.decoder.has_plain_kernels) return {};
    return layout_.joined();
  }

  [[nodiscard]] std::vector<int> experts() const override { return layout_.experts; }
  void serve_experts(Pass& pass) const override { serve_decoder(spec_, layout_, pass); }

  // Rows go out in the forward pass and again if it is recomputed, and their results' gradients do.
  [[nodiscard]] std::int64_t routed_elements() const override {
    const DecoderSpec& model = spec_.decoder;
    return (spec_.activation_checkpointing ? 3 : 2) * std::ranges::count(model.has_experts, true) *
           spec_.batching.micro_batch_size * spec_.data.sequence_length * model.experts_per_token *
           model.hidden_size;
  }

  void check_kernels(ops::SelfCheck& check, at::ScalarType weight_type) const override {
    const DecoderSpec& model = spec_.decoder;
    check.check_decoder(weight_type, {model.head_dim, !data_.conversations().empty(),
                                      std::ranges::max(model.windows) > 0, model.experts > 0});
  }

  [[nodiscard]] at::Tensor initial_values(int parameter, std::int64_t first,
                                          std::int64_t count) const override {
    const Start& start = layout_.starts[parameter];
    if (pretrained_ && !start.is_adapter) return pretrained_->read(parameter, first, count);
    if (start.kind == Start::Kind::kConstant) return at::full({count}, start.size, at::kFloat);
    if (!random_) random_.emplace(spec_.batching.seed, parameters());
    at::Tensor values = random_->values(parameters()[parameter].name, start, first, count);
    if (parameter == layout_.embedding && spec_.decoder.padding_token >= 0) {
      const auto place = [&](std::int64_t row) {
        return std::clamp<std::int64_t>(row * spec_.decoder.hidden_size - first, 0, count);
      };
      values.slice(0, place(spec_.decoder.padding_token), place(spec_.decoder.padding_token + 1))
          .zero_();
    }
    return values;
  }

  [[nodiscard]] std::vector<std::pair<std::string, at::Tensor>> initial_buffers() const override {
    std::vector<std::pair<std::string, at::Tensor>> biases;
    biases.reserve(layout_.router_biases.size());
    for (const std::string& name : layout_.router_biases) {
      biases.emplace_back(name, pretrained_ ? pretrained_->router_bias(biases.size())
                                            : at::full({spec_.decoder.experts}, 0, at::kFloat));
    }
    return biases;
  }

  [[nodiscard]] std::string data_digest() const override {
    Hasher digest;
    data_.add_to_digest(digest);
    if (pretrained_) pretrained_->add_to_digest(digest);
    return digest.hex();
  }

  [[nodiscard]] std::string base_digest() const override {
    return pretrained_ && spec_.decoder.lora ? pretrained_->digest() : "";
  }

  [[nodiscard]] std::int64_t epoch_samples() const override { return data_.epoch_samples(); }
  [[nodiscard]] std::vector<ConversationCounts> conversations() const override {
    return data_.conversations();
  }

  void read_ahead(std::int64_t micro_batch) const override { data_.read_ahead(micro_batch); }

  [[nodiscard]] PassResult train(Pass& pass) const override {
    const Stopwatch reading;
    const TokenBatch batch = data_.training_batch(pass.index);
    const double data_ms = reading.milliseconds();
    PassResult result = run_decoder(spec_, layout_, batch, pass);
    result.data_ms = data_ms;
    return result;
  }

  [[nodiscard]] PassResult score_sample(Pass& pass, std::int64_t sample) const override {
    return run_decoder(spec_, layout_, data_.sample_batch(pass.index, sample), pass);
  }

  [[nodiscard]] std::int64_t next_token(Pass& pass,
                                        std::span<const std::int64_t> tokens) const override {
    return predict_token(layout_, tokens, pass);
  }
  [[nodiscard]] const TokenDataset* tokens() const override { return &data_; }

  [[nodiscard]] std::int64_t validation_batches() const override {
    return data_.validation_batches();
  }
  [[nodiscard]] PassResult validate(Pass& pass) const override {
    const TokenBatch batch = data_.validation_batch(pass.index);
    PassResult result = run_decoder(spec_, layout_, batch, pass);
    result.log_loss_of(batch.source);
    return result;
  }

  [[nodiscard]] std::map<int, at::Tensor> row_factors(std::span<const PassResult> passes,
                                                      at::Device device,
                                                      Communicator& device_comm) const override {
    if (!spec_.qk_clip) return {};
    const at::Tensor logits = largest_logits(passes, device, device_comm);
    if (!spec_.decoder.latent) return qk_clip_factors(logits, *spec_.qk_clip);
    return latent_clip_factors(qk_clip_factor(logits, *spec_.qk_clip), *spec_.decoder.latent);
  }

  [[nodiscard]] std::map<std::string, double> metrics(std::span<const PassResult> passes,
                                                      bool is_measured,
                                                      Communicator& host) const override {
    std::map<std::string, double> found;
    if (spec_.decoder.experts > 0 && !spec_.decoder.has_router_bias()) {
      std::vector<double> terms;
      for (const PassResult& pass : passes) {
        if (pass.notes.contains(kBalancingLoss))
          terms.push_back(pass.notes.at(kBalancingLoss).item<double>());
      }
      const std::int64_t micro_batches =
          spec_.batching.batch_size / spec_.batching.micro_batch_size;
      found["aux_loss"] = exact_total(host, terms) / static_cast<double>(micro_batches);
    }
    if (is_measured || spec_.qk_clip)
      found["max_attention_logit"] = largest_logits(passes, at::kCPU, host).max().item<double>();
    return found;
  }

  [[nodiscard]] std::vector<ExpertLoads> expert_loads(std::span<const PassResult> passes,
                                                      Communicator& host) const override {
    std::vector<ExpertLoads> loads;
    for (const DecoderLayout::Layer& layer : layout_.layers) {
      if (layer.router) loads.push_back({*layer.router});
    }
    if (loads.empty()) return loads;
    const std::int64_t experts = spec_.decoder.experts;
    const at::Tensor own = at::full({std::ssize(loads), experts}, 0, at::kLong);
    for (const PassResult& pass : passes) own.add_(pass.notes.at(kExpertCounts));
    const at::Tensor all = host.sum(own.flatten());
    for (const auto* next = all.const_data_ptr<std::int64_t>(); ExpertLoads& layer : loads) {
      layer.counts.assign(next, next + experts);
      next += experts;
    }
    return loads;
  }

  void balance(const std::vector<ExpertLoads>& loads, const StepState& step) const override {
    if (spec_.decoder.bias_rate == 0) return;
    for (std::size_t index = 0; const at::Tensor& bias : step.buffers) {
      const at::Tensor counts = at::tensor(loads.at(index++).counts);
      const at::Tensor signs = counts.sum().sub(counts.mul(counts.numel())).sign().to(at::kFloat);
      bias.add_(send_to(bias.device(), signs.mul(spec_.decoder.bias_rate)));
    }
  }

  [[nodiscard]] std::vector<std::string> warnings() const override {
    return data_.warnings(spec_.from && spec_.decoder.vocab_size > 256 &&
                          spec_.data.format.empty());
  }

  [[nodiscard]] std::int64_t activation_bytes(at::ScalarType weight_type, bool on_gpu,
                                              bool is_measured) const override {
    return decoder_pass_bytes(spec_.decoder,
                              {spec_.batching.micro_batch_size, spec_.data.sequence_length,
                               static_cast<std::int64_t>(c10::elementSize(weight_type)), on_gpu,
                               spec_.activation_checkpointing, is_measured || spec_.qk_clip});
  }

  [[nodiscard]] bool starts_in_bf16() const override {
    return pretrained_ && pretrained_->is_bf16();
  }

  [[nodiscard]] double flops(std::span<const at::Tensor> weights) const override {
    // The matmuls of conversations differ from batch to batch.
    if (!data_.conversations().empty()) return 0;
    const std::int64_t length = spec_.data.sequence_length;
    return static_cast<double>(spec_.batching.micro_batch_size * length) *
           decoder_flops_per_token(layout_, weights, length);
  }

 private:
  [[nodiscard]] at::Tensor largest_logits(std::span<const PassResult> passes, at::Device device,
                                          Communicator& comm) const {
    return muond::largest_logits(passes, {spec_.decoder.layers, spec_.decoder.heads}, device, comm);
  }

  // By parameter, the row factors that bring each head's largest logit down to `threshold`. Query
  // and key take half of the factor each. Heads that share a key take their group's.
  [[nodiscard]] std::map<int, at::Tensor> qk_clip_factors(const at::Tensor& largest_logits,
                                                          double threshold) const {
    const DecoderSpec& model = spec_.decoder;
    const at::Tensor by_group = largest_logits.unflatten(1, {model.key_heads, -1}).amax(2);
    const at::Tensor keys =
        qk_clip_factor(by_group, threshold).repeat_interleave(model.head_dim, 1);
    const at::Tensor queries = keys.repeat_interleave(model.heads / model.key_heads, 1);
    // By layer, for each of the projections that are scaled.
    const std::vector<at::Tensor> rows =
        model.names.qkv.size() == 1
            ? std::vector{at::cat({queries, keys, keys.new_ones(keys.sizes())}, 1)}
            : std::vector{queries, keys};
    std::map<int, at::Tensor> factors;
    for (std::int64_t index = 0; index < model.layers; ++index) {
      for (std::size_t part = 0; part < rows.size(); ++part) {
        const DecoderLayout::Linear& projection = layout_.layers[index].qkv[part];
        factors[projection.weight] = rows[part][index];
        if (projection.bias) factors[*projection.bias] = rows[part][index];
      }
    }
    return factors;
  }

  // As in Kimi K2: the plain parts of a query and a key take half of the factor each. The rotary
  // key is shared by all heads, so the rotary query takes all of it.
  [[nodiscard]] std::map<int, at::Tensor> latent_clip_factors(
      const at::Tensor& halves, const DecoderSpec::Latent& sizes) const {
    const auto rows = [&](const at::Tensor& rest, std::int64_t width) {
      return at::cat({halves.unsqueeze(2).expand({-1, -1, sizes.plain}),
                      rest.unsqueeze(2).expand({-1, -1, width})},
                     2)
          .flatten(1);
    };
    const at::Tensor queries = rows(halves.square(), sizes.rotary);
    const at::Tensor keys_and_values = rows(halves.new_ones(halves.sizes()), sizes.values);
    std::map<int, at::Tensor> factors;
    for (std::int64_t index = 0; const DecoderLayout::Layer& layer : layout_.layers) {
      const DecoderLayout::Latent latent = layer.latent.value_or(DecoderLayout::Latent());
      factors[latent.query_up.value_or(layer.qkv.front()).weight] = queries[index];
      factors[latent.up.weight] = keys_and_values[index++];
    }
    return factors;
  }

  LanguageSpec spec_;
  DecoderLayout layout_;
  TokenDataset data_;
  std::optional<Pretrained> pretrained_;
  // Made on first use, which a plan and a restart never come to.
  mutable std::optional<RandomStart> random_;
};

}  // namespace

std::unique_ptr<Workload> make_language_workload(LanguageSpec spec) {
  return std::make_unique<LanguageWorkload>(std::move(spec));
}

}  // namespace muond
