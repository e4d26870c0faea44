#include "core/comm/group_communicator.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "core/base/require.h"
#include "core/comm/transfer_groups.h"

namespace muond {
namespace {

// Far from the small tags of the trainer's own transfers.
constexpr int kFirstTag = 0x6d750000;

class GroupCommunicator final : public Communicator {
 public:
  GroupCommunicator(std::string name, at::Device device) : name_(std::move(name)), device_(device) {
    const auto group = c10d::resolve_process_group(name_);
    rank_ = group->getRank();
    world_size_ = group->getSize();
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int world_size() const override { return world_size_; }

  std::int64_t begin_exchange(std::span<const Transfer> sends,
                              std::span<const Transfer> receives) override {
    if (sends.empty() && receives.empty()) return 0;
    const auto [backend, wire] = carrier();
    // Apart, NCCL's sends and receives would wait for each other. Gloo's all go on at once.
    const bool together = wire.is_cuda();
    int tag = kFirstTag;
    for (const TransferGroup& group : in_groups(sends, receives)) {
      if (together) backend->startCoalescing();
      for (const auto& [peer, data] : group.receives) {
        std::vector<at::Tensor> into{data};
        if (data.device() != wire) {
          into = {data.new_empty(data.sizes(), data.options().device(wire))};
          arrivals_.emplace_back(data, into.front());
        }
        const auto work = backend->recv(into, peer, tag);
        if (!together) pending_.push_back(work);
      }
      for (const auto& [peer, data] : group.sends) {
        std::vector<at::Tensor> from{data.to(wire)};
        const auto work = backend->send(from, peer, tag);
        if (!together) pending_.push_back(work);
      }
      if (together) pending_.push_back(backend->endCoalescing());
      ++tag;
    }
    return 0;
  }

  void finish_exchange(std::int64_t /*number*/) override {
    for (const auto& work : std::exchange(pending_, {})) work->wait();
    for (const auto& [place, arrived] : std::exchange(arrivals_, {})) place.copy_(arrived);
  }

  [[nodiscard]] at::Tensor sum(const at::Tensor& values) override {
    const auto [backend, wire] = carrier();
    std::vector<at::Tensor> total{
        values.to(wire, at::kLong, /*non_blocking=*/false, /*copy=*/true).contiguous()};
    if (values.numel() > 0) backend->allreduce(total)->wait();
    return total.front().cpu();
  }

  void sum_in_place(const at::Tensor& values) override {
    const auto [backend, wire] = carrier();
    if (wire != device_) return Communicator::sum_in_place(values);
    std::vector<at::Tensor> total{values};
    if (values.numel() > 0) backend->allreduce(total)->wait();
  }

 private:
  struct Carrier {
    c10::intrusive_ptr<c10d::Backend> backend;
    // Where its tensors must lie.
    at::Device wire;
  };

  [[nodiscard]] Carrier carrier() const {
    const auto group = c10d::resolve_process_group(name_);
    require(std::ranges::count(group->getDeviceTypes(), device_.type(), &at::Device::type) > 0,
            "the process group has no backend for weights on ", device_.type(),
            "; start it with \"cpu:gloo,cuda:nccl\"");
    const auto backend = group->getBackend(device_.type());
    const std::string kind = backend->getBackendName();
    require(kind == "gloo" || kind.starts_with("nccl"), "the process group's backend is ", kind,
            "; it must be Gloo or NCCL");
    return {backend, kind == "gloo" ? at::Device(at::kCPU) : device_};
  }

  std::string name_;
  at::Device device_;
  int rank_ = 0;
  int world_size_ = 1;
  std::vector<c10::intrusive_ptr<c10d::Work>> pending_;
  std::vector<std::pair<at::Tensor, at::Tensor>> arrivals_;
};

}  // namespace

std::unique_ptr<Communicator> join_process_group(const std::string& name, at::Device device) {
  return std::make_unique<GroupCommunicator>(name, device);
}

}  // namespace muond
