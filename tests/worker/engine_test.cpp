#include "worker/train/engine.h"

#include <ATen/ops/full.h>
#include <gmock/gmock.h>

#include "common/formats/json.h"
#include "tests/worker/world.h"

namespace muond {
namespace {

// Micro-batches with masks. Each target's loss is also its gradient, for a model of one number.
class Masked final : public Workload {
 public:
  explicit Masked(std::vector<std::vector<double>> losses) : losses_(std::move(losses)) {}

  [[nodiscard]] const std::vector<ParameterSpec>& parameters() const override { return specs_; }
  [[nodiscard]] at::Tensor initial_values(int, std::int64_t, std::int64_t count) const override {
    return at::full({count}, 0.0F);
  }
  [[nodiscard]] std::string data_digest() const override { return {}; }

  [[nodiscard]] PassResult train(Pass& pass) const override {
    PassResult result = validate(pass);
    pass.add_gradient(0, result.loss.clone());
    return result;
  }

  [[nodiscard]] std::int64_t validation_batches() const override { return 3; }
  [[nodiscard]] PassResult validate(Pass& pass) const override {
    const std::vector<double>& own = losses_.at(pass.index);
    return {at::full({1}, std::reduce(own.begin(), own.end()), at::kFloat),
            static_cast<double>(own.size())};
  }

 private:
  std::vector<ParameterSpec> specs_{{"w", {1}}};
  std::vector<std::vector<double>> losses_;
};

TEST(Engine, AStepIsTheMeanOverItsTargetsHoweverTheyFallIntoMicroBatches) {
  v1::Job job;
  from_json(
      R"({"data": {}, "training": {"steps": 2, "batch_size": 3, "micro_batch_size": 1, "lanes": 3, "max_grad_norm": 2,
      "adamw": {"betas": [0.5, 0.5], "eps": 1e-8}}})",
      "job", job);
  v1::Environment environment;
  environment.set_auto_ns_precision("fp32");
  const Masked workload({{4}, {2, 2, 2}, {}, {}, {}, {}});
  Engine engine(job, workload, route_parameters(workload.parameters(), {}), environment, at::kCPU,
                *world, *world);
  StartingPoint start;
  engine.start_from(start);

  const v1::StepMetrics first = engine.train_step().metrics;
  EXPECT_EQ(first.loss(), 2.5) << "a mean of means would be 3, or 2 with the empty one";
  EXPECT_EQ(first.grad_norm(), 2.5);
  EXPECT_NEAR(first.clip_factor(), 0.8, 1e-6);
  for (const StateRows& rows : engine.snapshot().state.rows) {
    if (rows.kind != kMomentum.name) continue;
    EXPECT_NEAR(rows.values.item<double>(), 0.5 * 2, 1e-6);
  }
  EXPECT_EQ(engine.evaluate([] { return false; }).value_or(v1::Evaluation()).val_loss(), 2.5);

  const v1::StepMetrics empty = engine.train_step().metrics;
  EXPECT_FALSE(empty.has_loss());
  EXPECT_EQ(std::pair(empty.grad_norm(), empty.skipped_steps()), std::pair(0.0, std::int64_t{0}));
}

}  // namespace

}  // namespace muond
