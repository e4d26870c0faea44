#include "tests/core/thread_communicator.h"

#include <ATen/ops/zeros_like.h>

#include <condition_variable>
#include <map>
#include <mutex>

namespace muond {
namespace {

// The sender, the receiver, whether it is a sum's, and how many such went before.
using Address = std::tuple<int, int, bool, std::int64_t>;

struct Mail {
  std::mutex mutex;
  std::condition_variable arrived;
  std::map<Address, at::Tensor> letters;
};

at::Tensor as_bytes(const at::Tensor& tensor) { return tensor.view({-1}).view(at::kByte); }

// As strict as the interface allows: a receive holds garbage until its own exchange has finished,
// and a send must stay unchanged until then.
class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(std::shared_ptr<Mail> mail, int rank, int size)
      : mail_(std::move(mail)), rank_(rank), size_(size), sent_bytes_(size) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int world_size() const override { return size_; }

  std::int64_t begin_exchange(std::span<const Transfer> sends,
                              std::span<const Transfer> receives) override {
    Open& open = open_[++last_number_];
    for (const auto& [peer, data] : sends) {
      post(peer, false, open.sends.emplace_back(data, data.clone()).second);
      sent_bytes_[peer] += static_cast<std::int64_t>(data.nbytes());
    }
    for (const auto& [peer, data] : receives) {
      open.receives.emplace_back(next_from(peer, false), data);
      if (data.numel() > 0) as_bytes(data).fill_(0xff);
    }
    return last_number_;
  }

  void finish_exchange(std::int64_t number) override {
    const auto open = open_.extract(number);
    if (open.empty()) return;
    for (const auto& [now, then] : open.mapped().sends)
      TORCH_CHECK(now.numel() == 0 || as_bytes(now).equal(as_bytes(then)), "a send was written to");
    for (const auto& [address, data] : open.mapped().receives) {
      const at::Tensor sent = fetch(address);
      TORCH_CHECK(sent.nbytes() == data.nbytes(), "a send and its receive differ in size");
      if (data.numel() > 0) as_bytes(data).copy_(as_bytes(sent));
    }
  }

  at::Tensor sum(const at::Tensor& values) override {
    const at::Tensor own = values.to(at::kCPU, at::kLong, /*non_blocking=*/false, /*copy=*/true);
    for (int peer = 0; peer < size_; ++peer) post(peer, true, own);
    at::Tensor total = at::zeros_like(own);
    for (int peer = 0; peer < size_; ++peer) total.add_(fetch(next_from(peer, true)));
    return total;
  }

  std::vector<std::int64_t> take_sent_bytes() {
    return std::exchange(sent_bytes_, std::vector<std::int64_t>(size_));
  }

 private:
  struct Open {
    // Each with its copy.
    std::vector<std::pair<at::Tensor, at::Tensor>> sends;
    std::vector<std::pair<Address, at::Tensor>> receives;
  };

  void post(int peer, bool is_sum, at::Tensor data) {
    const std::scoped_lock lock(mail_->mutex);
    mail_->letters[{rank_, peer, is_sum, sent_[{peer, is_sum}]++}] = std::move(data);
    mail_->arrived.notify_all();
  }

  Address next_from(int peer, bool is_sum) {
    return {peer, rank_, is_sum, expected_[{peer, is_sum}]++};
  }

  at::Tensor fetch(const Address& address) {
    std::unique_lock lock(mail_->mutex);
    const auto has_come = [&] { return mail_->letters.contains(address); };
    TORCH_CHECK(mail_->arrived.wait_for(lock, std::chrono::seconds(60), has_come), "rank ", rank_,
                " waited in vain for rank ", std::get<0>(address));
    return mail_->letters.extract(address).mapped();
  }

  std::shared_ptr<Mail> mail_;
  int rank_;
  int size_;
  std::vector<std::int64_t> sent_bytes_;
  // Counts by peer, and by whether they are a sum's.
  std::map<std::pair<int, bool>, std::int64_t> sent_;
  std::map<std::pair<int, bool>, std::int64_t> expected_;
  std::map<std::int64_t, Open> open_;
  std::int64_t last_number_ = 0;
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

std::vector<std::int64_t> take_sent_bytes(Communicator& rank) {
  return dynamic_cast<ThreadCommunicator&>(rank).take_sent_bytes();
}

}  // namespace muond
