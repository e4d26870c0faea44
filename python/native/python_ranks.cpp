#include "python/native/python_ranks.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "core/comm/single_rank.h"

namespace muond {
namespace {

void call(const char* name, torch::jit::Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
}

class PythonRanks final : public Communicator {
 public:
  PythonRanks(std::int64_t number, int rank, int world_size)
      : number_(number), rank_(rank), world_size_(world_size) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int world_size() const override { return world_size_; }

  // The exchange ends here too, since no TrainerSession works beside one.
  std::int64_t begin_exchange(std::span<const Transfer> sends,
                              std::span<const Transfer> receives) override {
    if (sends.empty() && receives.empty()) return 0;
    torch::jit::Stack arguments{number_};
    for (const std::span<const Transfer> transfers : {sends, receives}) {
      std::vector<std::int64_t> peers;
      std::vector<at::Tensor> tensors;
      for (const auto& [peer, data] : transfers) {
        peers.push_back(peer);
        tensors.push_back(data);
      }
      arguments.emplace_back(std::move(peers));
      arguments.emplace_back(std::move(tensors));
    }
    call("muond_ranks::exchange", std::move(arguments));
    return 0;
  }
  void finish_exchange(std::int64_t /*number*/) override {}

  [[nodiscard]] at::Tensor sum(const at::Tensor& values) override {
    const at::Tensor total = values.clone(at::MemoryFormat::Contiguous);
    sum_in_place(total);
    return total.cpu();
  }
  void sum_in_place(const at::Tensor& values) override {
    call("muond_ranks::sum", {number_, values});
  }

 private:
  std::int64_t number_;
  int rank_;
  int world_size_;
};

}  // namespace

std::unique_ptr<Communicator> python_ranks(std::int64_t number, int rank, int world_size) {
  if (world_size == 1) return std::make_unique<SingleRank>();
  return std::make_unique<PythonRanks>(number, rank, world_size);
}

}  // namespace muond
