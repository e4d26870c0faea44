#include "tests/core/thread_communicator.h"

#include <ATen/ops/zeros_like.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

namespace muond {
namespace {

struct Mail {
  std::mutex mutex;
  std::condition_variable arrived;
  // By sender and receiver.
  std::map<std::pair<int, int>, std::deque<at::Tensor>> boxes;
};

at::Tensor as_bytes(const at::Tensor& tensor) { return tensor.view({-1}).view(at::kByte); }

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(std::shared_ptr<Mail> mail, int rank, int size)
      : mail_(std::move(mail)), rank_(rank), size_(size) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int world_size() const override { return size_; }

  void begin_exchange(std::span<const Transfer> sends,
                      std::span<const Transfer> receives) override {
    for (const auto& [peer, data] : sends) post(peer, data.clone());
    for (const auto& [peer, data] : receives) {
      const at::Tensor sent = fetch(peer);
      TORCH_CHECK(sent.nbytes() == data.nbytes(), "a send and its receive differ in size");
      if (data.numel() > 0) as_bytes(data).copy_(as_bytes(sent));
    }
  }

  void finish_exchanges() override {}

  at::Tensor sum(const at::Tensor& values) override {
    const at::Tensor own = values.to(at::kCPU, at::kLong, /*non_blocking=*/false, /*copy=*/true);
    for (int peer = 0; peer < size_; ++peer) post(peer, own);
    at::Tensor total = at::zeros_like(own);
    for (int peer = 0; peer < size_; ++peer) total.add_(fetch(peer));
    return total;
  }

 private:
  void post(int peer, at::Tensor data) {
    const std::scoped_lock lock(mail_->mutex);
    mail_->boxes[{rank_, peer}].push_back(std::move(data));
    mail_->arrived.notify_all();
  }

  at::Tensor fetch(int peer) {
    std::unique_lock lock(mail_->mutex);
    std::deque<at::Tensor>& box = mail_->boxes[{peer, rank_}];
    TORCH_CHECK(
        mail_->arrived.wait_for(lock, std::chrono::seconds(60), [&] { return !box.empty(); }),
        "rank ", rank_, " waited in vain for rank ", peer);
    at::Tensor data = std::move(box.front());
    box.pop_front();
    return data;
  }

  std::shared_ptr<Mail> mail_;
  int rank_;
  int size_;
};

}  // namespace

std::vector<std::shared_ptr<Communicator>> thread_world(int size) {
  const auto mail = std::make_shared<Mail>();
  std::vector<std::shared_ptr<Communicator>> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.push_back(std::make_shared<ThreadCommunicator>(mail, rank, size));
  }
  return ranks;
}

}  // namespace muond
