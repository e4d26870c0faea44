#include "core/session_plan.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "muond/presets.h"

namespace muond {
namespace {

// For the 80 layers of Llama 70B: the most that one rank owns of a layer, over an even share.
// Whoever owns a layer's rows receives their gradients and sends their weights.
double worst_share_of_a_layer(int ranks, Copies weights) {
  const std::vector<std::vector<std::int64_t>> shapes{{8192, 8192},  {1024, 8192},  {1024, 8192},
                                                      {8192, 8192},  {28672, 8192}, {28672, 8192},
                                                      {8192, 28672}, {8192},        {8192}};
  SessionSettings settings{.optimizer = preset(Dialect::kTorch).settings,
                           .hardware = NsHardware::kGpu,
                           .memory = {.weights = weights}};
  std::vector<ParameterSpec> specs;
  for (std::vector<int>& layer : settings.stages = std::vector<std::vector<int>>(80)) {
    for (const std::vector<std::int64_t>& shape : shapes) {
      layer.push_back(static_cast<int>(specs.size()));
      specs.push_back({.name = std::to_string(specs.size()), .shape = shape});
    }
  }
  const ShardPlan plan =
      SessionPlan(route_parameters(specs, {.use_muon = true}), settings, ranks).shards;
  EXPECT_EQ(plan.matrices.size(), 560);
  std::vector<ByRank> layers(settings.stages.size(), ByRank(ranks));
  for (const Piece& piece : plan.pieces)
    layers[piece.tensor / shapes.size()][piece.rank] += plan.elements(piece);
  double worst = 0;
  for (const ByRank& layer : layers) {
    worst = std::max(worst, static_cast<double>(std::ranges::max(layer) * ranks) /
                                static_cast<double>(std::reduce(layer.begin(), layer.end())));
  }
  return worst;
}

TEST(SessionPlan, WithShardedWeightsEveryRankOwnsAnEvenShareOfEachLayer) {
  for (const int ranks : {8, 20, 64, 256})
    EXPECT_LT(worst_share_of_a_layer(ranks, Copies::kOne), 1.2) << ranks << " ranks";
  // Replicated weights leave matrices whole, since no layer waits for its own transfer.
  EXPECT_GT(worst_share_of_a_layer(20, Copies::kOnEachRank), 5);
}

}  // namespace
}  // namespace muond
