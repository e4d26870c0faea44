#include <ATen/ops/eye.h>
#include <ATen/ops/zeros.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "core/session.h"
#include "muond/presets.h"

namespace muond {
namespace {

constexpr int kLayers = 16;

// Rank 0 of two. The other sends zeros, and a transfer stays open until it is waited for.
struct WatchedLink final : Communicator {
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int world_size() const override { return 2; }
  std::int64_t begin_exchange(std::span<const Transfer> /*sends*/,
                              std::span<const Transfer> receives) override {
    for (const Transfer& receive : receives) receive.data.zero_();
    open.insert(++last);
    on_begin();
    return last;
  }
  void finish_exchange(std::int64_t number) override { open.erase(number); }
  [[nodiscard]] at::Tensor sum(const at::Tensor& values) override { return values; }

  std::set<std::int64_t> open;
  std::int64_t last = 0;
  std::function<void()> on_begin = [] {};
};

// One step of a model with a matrix in each layer, whose rows lie on both ranks.
struct Seen {
  // After each layer's backward pass.
  std::vector<std::size_t> open_transfers;
  // Whenever the update began a transfer: how many weights had been published, and the most
  // transfers that were open.
  std::set<std::int64_t> published;
  std::size_t most_open_in_update = 0;

  explicit Seen(const std::vector<int>& hosts) {
    const Preset torch = preset(Dialect::kTorch);
    SessionSettings settings{torch.settings};
    settings.layout = ShardLayout::kRows;
    settings.memory.hosts = hosts;
    std::vector<ParameterSpec> specs;
    std::vector<at::Tensor> weights;
    for (int layer = 0; layer < kLayers; ++layer) {
      specs.push_back({.name = std::to_string(layer), .shape = {64, 64}});
      weights.push_back(at::zeros({64, 64}));
      settings.stages.push_back({layer});
    }
    WatchedLink link;
    Session session(route_parameters(specs, torch.routing), settings, link, weights);
    session.start_from(weights);
    for (int layer = kLayers - 1; layer >= 0; --layer) {
      std::vector<at::Tensor> gradients(kLayers);
      gradients[layer] = at::eye(64);
      session.give_round(gradients, settings.stages[layer]);
      open_transfers.push_back(link.open.size());
    }
    session.finish_rounds();
    link.on_begin = [&] {
      published.insert(std::ranges::count_if(
          weights, [](const at::Tensor& own) { return own.any().item<bool>(); }));
      most_open_in_update = std::max(most_open_in_update, link.open.size());
    };
    std::ignore = session.step({.muon = 0.02, .adam = 0.01});
    EXPECT_TRUE(link.open.empty());
  }
};

TEST(Overlap, BetweenHostsEachLayersGradientIsOnItsWayWhileTheNextIsComputed) {
  EXPECT_THAT(Seen({1, 1}).open_transfers, testing::Each(testing::Gt(0)));
}

TEST(Overlap, BetweenHostsRowsAndWeightsTravelWhileOtherMatricesAreOrthogonalized) {
  const Seen apart({1, 1});
  EXPECT_GT(apart.published.size(), 2);
  EXPECT_GT(apart.most_open_in_update, 1);
  // On one host, none is published until all are.
  EXPECT_THAT(Seen({2}).published, testing::ElementsAre(0, *apart.published.rbegin()));
}

}  // namespace
}  // namespace muond
