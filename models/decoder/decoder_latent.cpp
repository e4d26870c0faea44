// The part of Decoder that attends through a latent, as DeepSeek's models do.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include <cmath>

#include "models/decoder/decoder.h"

namespace muond {
namespace {

// `transformers` gives the latents' norms this, whatever the config says of the others.
constexpr double kLatentNormEps = 1e-6;

// Neighbouring pairs (2i, 2i + 1) become (i, i + n / 2). Queries and keys move alike, so their dot
// products stay.
at::Tensor pairs_apart(const at::Tensor& x) { return x.unflatten(3, {-1, 2}).mT().flatten(3); }

at::Tensor widened(const at::Tensor& heads, std::int64_t width) {
  return heads.size(3) == width ? heads : at::constant_pad_nd(heads, {0, width - heads.size(3)});
}

}  // namespace

at::Tensor Decoder::latent_attention(const DecoderLayout::Layer& layer, const at::Tensor& x,
                                     at::Tensor* largest_logits) const {
  const DecoderSpec::Latent sizes = spec_.latent.value_or(DecoderSpec::Latent());
  const DecoderLayout::Latent latent = layer.latent.value_or(DecoderLayout::Latent());
  const auto expand = [&](const DecoderLayout::Norm& gain, const DecoderLayout::Linear& up,
                          const at::Tensor& narrow) {
    return linears({&up, 1},
                   ops::rms_norm(narrow.contiguous(), weights_[gain.weight], kLatentNormEps))
        .front();
  };
  const auto by_head = [&](const at::Tensor& rows, std::int64_t first, std::int64_t second) {
    return rows.unflatten(2, {spec_.heads, -1}).split_with_sizes({first, second}, 3);
  };

  const std::vector<at::Tensor> first = linears(layer.qkv, x);
  const std::vector<at::Tensor> queries = by_head(
      latent.query_norm && latent.query_up ? expand(*latent.query_norm, *latent.query_up, first[0])
                                           : first[0],
      sizes.plain, sizes.rotary);
  const std::vector<at::Tensor> shared = first[1].split_with_sizes({sizes.rank, sizes.rotary}, 2);
  const std::vector<at::Tensor> keys_and_values =
      by_head(expand(latent.norm, latent.up, shared[0]), sizes.plain, sizes.values);

  std::vector<at::Tensor> rotary{queries[1], shared[1].unsqueeze(2)};
  for (at::Tensor& part : rotary)
    part = (sizes.interleaves ? pairs_apart(part) : part).contiguous();
  rotary = (spec_.has_plain_kernels ? ops::plain::rotate : ops::rotate)(rotary[0], rotary[1], cos_,
                                                                        sin_);

  // Attention takes one width, and divides by its root. Zeros fill what is narrower.
  const std::int64_t width = spec_.head_dim;
  const double scale = sizes.sharpness * std::sqrt(static_cast<double>(width) /
                                                   static_cast<double>(sizes.plain + sizes.rotary));
  const at::Tensor whole_queries = at::cat({queries[0], rotary[0]}, 3);
  const at::Tensor whole_keys = at::cat({keys_and_values[0], rotary[1].expand_as(rotary[0])}, 3);
  return ops::attend(widened(scale == 1 ? whole_queries : whole_queries.mul(scale), width),
                     widened(whole_keys, width), widened(keys_and_values[1], width),
                     sums_.empty() ? 0 : spec_.attention_dropout, largest_logits, reach_)
      .slice(3, 0, sizes.values)
      .flatten(2);
}

}  // namespace muond
