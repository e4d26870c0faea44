#include "models/decoder/self_check.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/nll_loss.h>
#include <ATen/ops/randn.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/kernels/kernels.h"
#include "models/decoder/expert_ops.h"

namespace muond::ops {
namespace {

using Tensors = std::vector<at::Tensor>;

// An operator's inputs in one type.
struct Inputs : Tensors {
  // Cuts input `index` into joined weights of these row counts, whose sums are its gradient.
  std::vector<Weight> weights(std::size_t index, const std::vector<std::int64_t>& rows) {
    Tensors& of_input = sums[index] = Tensors(rows.size());
    std::vector<Weight> all;
    for (const at::Tensor& values : at(index).split_with_sizes(rows))
      all.push_back({values, &of_input[all.size()]});
    return all;
  }
  Weight weight(std::size_t index) { return weights(index, {at(index).size(0)}).front(); }

  std::map<std::size_t, Tensors> sums;
};
using Operator = std::function<at::Tensor(Inputs& x)>;

class Checker {
 public:
  Checker(at::ScalarType type, SelfCheck& result)
      : options_(at::device(result.device).dtype(type)), result_(result) {
    // This loads LibTorch's CUDA half, where that is needed.
    std::ignore = kernels_for(result.device);
  }

  at::Tensor draw(at::IntArrayRef shape) {
    return at::randn(shape, numbers_, at::kFloat).to(options_);
  }
  [[nodiscard]] at::Tensor count_to(std::int64_t end) const {
    return at::arange(end, options_.dtype(at::kLong));
  }

  void check(const char* name, const std::vector<std::vector<std::int64_t>>& shapes,
             const Operator& fused, const Operator& plain) {
    Tensors inputs;
    for (const auto& shape : shapes) inputs.push_back(draw(shape));
    at::Tensor seed;
    const Tensors exact = evaluate(plain, inputs, at::kDouble, seed);
    compare(name, exact, [&] { return evaluate(fused, inputs, type(), seed); });
  }

  void compare(const char* name, const Tensors& exact, const std::function<Tensors()>& compute) {
    const auto is_near = [&](const at::Tensor& ours, const at::Tensor& theirs) {
      return ours.to(at::kDouble).sub(theirs).norm().item<double>() <=
             (type() == at::kFloat ? 1e-5 : 2e-2) * theirs.norm().item<double>();
    };
    result_.count += static_cast<int>(exact.size());
    const std::string what = c10::str(name, " in ", type());
    try {
      if (!std::ranges::equal(compute(), exact, is_near)) result_.failed.push_back(what);
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error& error) {
      result_.failed.push_back(c10::str(what, " (", error.msg(), ")"));
    }
  }

 private:
  [[nodiscard]] at::ScalarType type() const { return options_.dtype().toScalarType(); }

  // The result, and then each input's gradient.
  Tensors evaluate(const Operator& function, const Tensors& given, at::ScalarType type,
                   at::Tensor& seed) {
    Inputs inputs;
    for (const at::Tensor& x : given)
      inputs.push_back(x.to(type, false, /*copy=*/true).set_requires_grad(true));
    const at::Tensor y = function(inputs);
    if (!seed.defined()) seed = y.dim() == 0 ? y.new_ones({}) : draw(y.sizes());
    Tensors found = torch::autograd::grad({y}, inputs, {seed.to(y.scalar_type())}, false, false,
                                          /*allow_unused=*/true);
    for (const auto& [index, sums] : inputs.sums) found[index] = at::cat(sums);
    found.insert(found.begin(), y.detach());
    return found;
  }

  at::TensorOptions options_;
  at::Generator numbers_ = at::detail::createCPUGenerator(0);
  SelfCheck& result_;
};

void check_weights_operators(Checker& checker) {
  const at::Tensor tokens = checker.count_to(70).mul(37).remainder(50);
  const at::Tensor targets = tokens.mul(21).masked_fill(tokens.lt(9), kNoTarget);
  // The second use of a weight adds to the sum that the first has started.
  checker.check(
      "linear", {{70, 600}, {50, 600}, {70, 50}},
      [](Inputs& x) {
        const Weight weight = x.weight(1);
        return linear(x[0], weight, linear(x[0], weight, x[2]));
      },
      [](Inputs& x) { return at::linear(x[0], x[1]).mul(2).add(x[2]); });
  checker.check(
      "embedding", {{50, 24}}, [&](Inputs& x) { return embed(tokens, x.weight(0), 3); },
      [&](Inputs& x) { return at::embedding(x[0], tokens, 3); });
  checker.check(
      "the head's loss", {{70, 4}, {1031, 4}},
      [&](Inputs& x) { return head_loss(x[0], x.weight(1), targets); },
      [&](Inputs& x) {
        return at::nll_loss(at::linear(x[0], x[1]).log_softmax(1), targets, {}, at::Reduction::Sum,
                            kNoTarget);
      });
}

// RoPE and SwiGLU get columns of a wider matrix, as they do from joined weights.
void check_row_kernels(Checker& checker) {
  checker.check(
      "RMSNorm", {{70, 300}, {300}}, [](Inputs& x) { return rms_norm(x[0], x[1], 1e-6); },
      [](Inputs& x) { return plain::rms_norm(x[0], x[1], 1e-6); });
  const at::Tensor angles = checker.draw({35, 8}).to(at::kFloat);
  const auto rotating = [&](auto function) {
    return [&, function](Inputs& x) {
      const Tensors heads = x[0].split_with_sizes({32, 8, 4}, 2);
      return at::cat(function(heads[0], heads[1], angles.cos(), angles.sin()), 2);
    };
  };
  checker.check("rotary positions", {{2, 35, 44, 16}}, rotating(rotate), rotating(plain::rotate));
  checker.check(
      "SwiGLU", {{70, 8}, {600, 8}},
      [](Inputs& x) {
        const Tensors both = linears(x[0], x.weights(1, {300, 300}));
        return swiglu(both[0], both[1]);
      },
      [](Inputs& x) {
        const Tensors both = at::linear(x[0], x[1]).chunk(2, 1);
        return plain::swiglu(both[0], both[1]);
      });
}

void check_attention(Checker& checker, const char* name, std::int64_t sequences,
                     std::int64_t head_dim, const Reach& reach) {
  const auto attending = [](const Reach& chosen) {
    return [chosen](Inputs& x) {
      const Tensors heads = x[0].split_with_sizes({4, 2, 2}, 2);
      return attend(heads[0], heads[1], heads[2], 0, nullptr, chosen);
    };
  };
  Reach plain = reach;
  plain.is_plain = true;
  // Hopper's attention takes wide heads, and must fill its slots more than once.
  const std::int64_t length =
      head_dim >= 64 && reach.parts.empty() && reach.window == 0 ? 400 : 150;
  checker.check(name, {{sequences, length, 8, head_dim}}, attending(reach), attending(plain));
}

// Each token takes three rows. The first of three experts has none.
void check_experts(Checker& checker) {
  const Groups groups(checker.count_to(3).mul(23));
  const Sorting sorting(checker.count_to(69).mul(31).remainder(69).view({23, 3}));
  checker.check(
      "the experts' matmul", {{23, 64}, {120, 64}, {23, 3}},
      [&](Inputs& x) {
        const Tensors results = grouped_linears(spread_rows(x[0], sorting),
                                                x.weights(1, {24, 16, 24, 16, 24, 16}), groups);
        return mix_rows(at::cat(results, 1), x[2], sorting);
      },
      [&](Inputs& x) {
        const at::Tensor rows = x[0].index_select(0, sorting.tokens);
        const Tensors experts = x[1].chunk(3);
        const at::Tensor results = at::cat({at::linear(rows.narrow(0, 0, 23), experts[1]),
                                            at::linear(rows.narrow(0, 23, 46), experts[2])});
        return results.index_select(0, sorting.places.flatten())
            .view({23, 3, -1})
            .mul(x[2].unsqueeze(2))
            .sum(1);
      });
}

}  // namespace

void SelfCheck::check_decoder(at::ScalarType type, const Needs& needs) {
  Checker checker(type, *this);
  check_weights_operators(checker);
  check_row_kernels(checker);
  const std::int64_t window = needs.has_windows ? 40 : 0;
  check_attention(checker, "attention", 2, needs.head_dim, {});
  if (needs.has_windows)
    check_attention(checker, "attention in a window", 2, needs.head_dim, {.window = window});
  if (needs.has_parts) {
    check_attention(checker, "packed attention", 1, needs.head_dim,
                    Reach::in_parts({70, 1, 79}, device).within(window));
  }
  if (needs.has_experts && type == at::kBFloat16 && !device.is_cpu()) check_experts(checker);
}

// The sides take strips, and on Hopper each size of tile. The factors lie as a wide, a tall and a
// square matrix's do in Newton-Schulz.
void SelfCheck::check_symmetric_matmul(at::ScalarType type) {
  Checker checker(type, *this);
  const auto check = [&](const at::Tensor& a, const at::Tensor& b, const at::Tensor& addend) {
    const at::Tensor exact = a.to(at::kDouble).bmm(b.to(at::kDouble));
    checker.compare("the symmetric matmul", {addend.defined() ? exact.sub(addend) : exact}, [&] {
      at::Tensor out = a.new_empty(exact.sizes());
      kernels_for(device).multiply({out, a, b, 1, addend, -1, /*symmetric=*/true});
      return Tensors{out};
    });
  };
  const at::Tensor wide = checker.draw({2, 1030, 8});
  check(wide, wide.mT(), {});
  // More than Hopper's slots in shared memory hold.
  constexpr std::int64_t kTerms = 328;
  const at::Tensor tall = checker.draw({1, kTerms, 392});
  check(tall.mT(), tall, {});
  const at::Tensor thin = checker.draw({1, 384, kTerms});
  check(thin, thin.mT(), {});
  check(thin, thin.mT().contiguous(), thin.roll(1, 1).bmm(thin.roll(1, 1).mT()));
}

}  // namespace muond::ops
