#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>

#include "core/base/stopwatch.h"
#include "models/decoder/decoder_cost.h"
#include "models/decoder/decoder_pass.h"
#include "models/decoder/pretrained.h"
#include "models/decoder/random_start.h"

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

  [[nodiscard]] Figures train(Pass& pass) const override {
    const Stopwatch reading;
    const TokenBatch batch = data_.training_batch(pass.index);
    const double data_ms = reading.milliseconds();
    Figures figures = run_decoder(spec_, layout_, batch, pass);
    figures.data_ms = data_ms;
    return figures;
  }

  [[nodiscard]] std::int64_t validation_batches() const override {
    return data_.validation_batches();
  }
  [[nodiscard]] Figures validate(Pass& pass) const override {
    const TokenBatch batch = data_.validation_batch(pass.index);
    Figures figures = run_decoder(spec_, layout_, batch, pass);
    figures.log_loss_of(batch.source);
    return figures;
  }

  [[nodiscard]] Conclusion conclude(std::span<const Figures> own, bool is_measured,
                                    Communicator& comm) const override {
    Conclusion conclusion;
    if (spec_.decoder.experts > 0) {
      std::vector<double> terms;
      for (const Figures& pass : own) {
        if (pass.notes.contains(kBalancingLoss))
          terms.push_back(pass.notes.at(kBalancingLoss).item<double>());
      }
      const std::int64_t micro_batches =
          spec_.batching.batch_size / spec_.batching.micro_batch_size;
      conclusion.scalars["aux_loss"] =
          exact_total(comm, terms) / static_cast<double>(micro_batches);
    }
    if (!is_measured && !spec_.qk_clip) return conclusion;
    const at::Tensor logits = largest_logits(own, comm);
    conclusion.scalars["max_attention_logit"] = logits.max().item<double>();
    if (spec_.qk_clip) conclusion.row_factors = qk_clip_factors(logits, *spec_.qk_clip);
    return conclusion;
  }

  [[nodiscard]] std::vector<std::string> doubts() const override {
    return data_.doubts(spec_.from && spec_.decoder.vocab_size > 256 && spec_.data.format.empty());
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
    // The products of conversations differ from batch to batch.
    if (!data_.conversations().empty()) return 0;
    const std::int64_t length = spec_.data.sequence_length;
    return static_cast<double>(spec_.batching.micro_batch_size * length) *
           decoder_flops_per_token(layout_, weights, length);
  }

 private:
  // Collective. Over all ranks: [layers, heads], on the CPU.
  [[nodiscard]] at::Tensor largest_logits(std::span<const Figures> passes,
                                          Communicator& comm) const {
    at::Tensor own = at::full({spec_.decoder.layers, spec_.decoder.heads}, -INFINITY, at::kFloat);
    for (const Figures& pass : passes) own = own.maximum(pass.notes.at(kLargestLogits).cpu());
    at::Tensor largest = own.clone();
    for (const std::string& bytes : all_gather(comm, std::string(bytes_of(own)))) {
      bytes.copy(static_cast<char*>(own.data_ptr()), own.nbytes());
      largest = largest.maximum(own);
    }
    return largest;
  }

  // By parameter, the row factors that bring each head's largest logit down to `threshold`. Query
  // and key take half of the factor each. Heads that share a key take their group's.
  [[nodiscard]] std::map<int, at::Tensor> qk_clip_factors(const at::Tensor& largest_logits,
                                                          double threshold) const {
    std::map<int, at::Tensor> factors;
    for (std::int64_t index = 0; const DecoderLayout::Layer& layer : layout_.layers) {
      const at::Tensor by_group =
          largest_logits[index++].view({spec_.decoder.key_heads, -1}).amax(1);
      if (!(by_group.max().item<double>() > threshold)) continue;
      const at::Tensor keys =
          by_group.div(threshold).clamp_min(1).rsqrt().repeat_interleave(spec_.decoder.head_dim);
      const at::Tensor queries =
          keys.repeat_interleave(largest_logits.size(1) / spec_.decoder.key_heads);
      const auto scale = [&](const DecoderLayout::Linear& projection, const at::Tensor& rows) {
        factors[projection.weight] = rows;
        if (projection.bias) factors[*projection.bias] = rows;
      };
      if (layer.qkv.size() == 1) {
        scale(layer.qkv[0], at::cat({queries, keys, keys.new_ones(keys.sizes())}));
      } else {
        scale(layer.qkv[0], queries);
        scale(layer.qkv[1], keys);
      }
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
