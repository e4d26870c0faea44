#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "core/base/stopwatch.h"
#include "models/decoder/decoder_pass.h"
#include "models/decoder/ops.h"
#include "models/decoder/pretrained.h"

namespace muond {
namespace {

using Start = DecoderLayout::Start;

// Random numbers come in blocks, each seeded by the parameter's name and its own place, so a rank
// draws only what it owns and gets the same values on any partition.
at::Tensor random_values(std::uint64_t seed, const std::string& name, const Start& start,
                         std::int64_t first, std::int64_t count) {
  constexpr std::int64_t kBlock = 16384;
  std::vector<at::Tensor> blocks;
  for (std::int64_t block = first / kBlock; block * kBlock < first + count; ++block) {
    const at::Generator generator =
        at::detail::createCPUGenerator(hash64(name + "/" + std::to_string(block), seed));
    const at::Tensor& values = blocks.emplace_back(at::empty({kBlock}, at::kFloat));
    start.kind == Start::Kind::kNormal ? values.normal_(0, start.size, generator)
                                       : values.uniform_(-start.size, start.size, generator);
  }
  return at::cat(blocks).narrow(0, first % kBlock, count);
}

// Next-token prediction.
class LanguageWorkload final : public Workload {
 public:
  explicit LanguageWorkload(const v1::Job& job) : job_(job), layout_(job.model()), data_(job) {
    if (job.model().has_from()) pretrained_.emplace(job.model().from(), layout_);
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
    at::Tensor values =
        random_values(job_.training().seed(), parameters()[parameter].name, start, first, count);
    if (parameter == layout_.embedding && layout_.padding_token() >= 0) {
      const auto place = [&](std::int64_t row) {
        return std::clamp<std::int64_t>(row * job_.model().hidden_size() - first, 0, count);
      };
      values.slice(0, place(layout_.padding_token()), place(layout_.padding_token() + 1)).zero_();
    }
    return values;
  }

  [[nodiscard]] std::string data_digest() const override {
    Hasher digest;
    data_.add_to_digest(digest);
    if (pretrained_) pretrained_->add_to_digest(digest);
    return digest.hex();
  }

  [[nodiscard]] std::int64_t targets_per_step() const override {
    return std::int64_t{job_.training().batch_size()} * job_.data().sequence_length();
  }

  [[nodiscard]] std::unique_ptr<Pass> training_pass(std::int64_t index,
                                                    std::span<const at::Tensor> weights,
                                                    bool measure_logits) const override {
    const Stopwatch reading;
    const TokenBatch batch = data_.training_batch(index);
    return make_decoder_pass(job_, layout_, weights, batch,
                             {index, measure_logits, reading.milliseconds()});
  }

  [[nodiscard]] std::int64_t validation_batches() const override {
    return data_.validation_batches();
  }
  [[nodiscard]] std::int64_t validation_targets() const override {
    return data_.validation_targets();
  }

  [[nodiscard]] std::unique_ptr<Pass> validation_pass(
      std::int64_t index, std::span<const at::Tensor> weights) const override {
    return make_decoder_pass(job_, layout_, weights, data_.validation_batch(index), {});
  }

  // Query and key take half of the factor each. Heads that share a key take their group's.
  [[nodiscard]] std::map<int, at::Tensor> qk_clip_factors(const at::Tensor& largest_logits,
                                                          double threshold) const override {
    std::map<int, at::Tensor> factors;
    for (std::int64_t index = 0; const DecoderLayout::Layer& layer : layout_.layers) {
      const at::Tensor by_group = largest_logits[index++].view({layout_.key_heads(), -1}).amax(1);
      if (!(by_group.max().item<double>() > threshold)) continue;
      const at::Tensor keys =
          by_group.div(threshold).clamp_min(1).rsqrt().repeat_interleave(layout_.head_dim());
      const at::Tensor queries =
          keys.repeat_interleave(largest_logits.size(1) / layout_.key_heads());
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

  [[nodiscard]] std::vector<std::string> doubts() const override { return data_.doubts(job_); }

  // By the tensors that autograd saves per token.
  [[nodiscard]] std::int64_t activation_bytes() const override {
    const v1::Model& model = job_.model();
    const std::int64_t width = model.hidden_size();
    const std::int64_t heads =
        (model.num_attention_heads() + layout_.key_heads()) * layout_.head_dim();
    const std::int64_t inner = model.num_experts() > 0 ? model.num_experts_per_tok() *
                                                             (model.moe_intermediate_size() + width)
                                                       : model.intermediate_size();
    const std::int64_t layer = 4 * width + 2 * heads + (layout_.is_gpt2() ? 2 : 3) * inner;
    const std::int64_t kept = job_.training().activation_checkpointing() ? width : layer;
    const std::int64_t tokens =
        std::int64_t{job_.training().micro_batch_size()} * job_.data().sequence_length();
    const std::int64_t element = job_.training().precision() == "bf16" ? 2 : 4;
    const std::int64_t logits =
        ops::head_chunk_rows(tokens, model.vocab_size(), job_.resources().device() == "cuda") *
        model.vocab_size();
    return tokens * (model.num_hidden_layers() * kept + layer) * element +
           3 * logits * std::int64_t{sizeof(float)};
  }

 private:
  v1::Job job_;
  DecoderLayout layout_;
  TokenDataset data_;
  std::optional<Pretrained> pretrained_;
};

}  // namespace

std::unique_ptr<Workload> make_language_workload(const v1::Job& job) {
  return std::make_unique<LanguageWorkload>(job);
}

}  // namespace muond
