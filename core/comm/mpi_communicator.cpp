#include <c10/util/StringUtil.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <exception>
#include <thread>

#include "core/base/error.h"
#include "muond/mpi.h"

namespace muond {
namespace {

using Clock = std::chrono::steady_clock;

// MPI counts in `int`.
constexpr std::int64_t kChunkBytes = std::int64_t{1} << 30;
constexpr int kEveryRank = -1;

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw Error(ErrorKind::kTransient, c10::str("MPI failed: ", text.data()));
}

template <typename Post>
void for_each_chunk(const at::Tensor& tensor, Post post) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(), "MPI moves contiguous CPU tensors");
  const auto size = static_cast<std::int64_t>(tensor.nbytes());
  for (std::int64_t offset = 0; offset < size; offset += kChunkBytes) {
    post(static_cast<char*>(tensor.data_ptr()) + offset,
         static_cast<int>(std::min(kChunkBytes, size - offset)));
  }
}

class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(std::chrono::duration<double> timeout) : timeout_(timeout) {
    int provided = 0;
    check(MPI_Initialized(&was_started_));
    if (was_started_ == 0) check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided));
    // A copy, so that these transfers never meet the program's own.
    check(MPI_Comm_dup(MPI_COMM_WORLD, &world_));
    check(MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(world_, &rank_));
    check(MPI_Comm_size(world_, &world_size_));
  }

  ~MpiCommunicator() override {
    if (was_started_ == 0 && std::uncaught_exceptions() == 0 && requests_.empty()) MPI_Finalize();
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int world_size() const override { return world_size_; }

  void begin_exchange(std::span<const Transfer> sends,
                      std::span<const Transfer> receives) override {
    for (const Transfer& receive : receives) {
      for_each_chunk(receive.data, [&](char* bytes, int count) {
        check(MPI_Irecv(bytes, count, MPI_BYTE, receive.peer, 0, world_, add(receive.peer)));
      });
    }
    for (const Transfer& send : sends) {
      for_each_chunk(send.data, [&](const char* bytes, int count) {
        check(MPI_Isend(bytes, count, MPI_BYTE, send.peer, 0, world_, add(send.peer)));
      });
    }
  }

  void finish_exchanges() override { wait(); }

  at::Tensor sum(const at::Tensor& values) override {
    at::Tensor total = values.clone(at::MemoryFormat::Contiguous);
    for_each_chunk(total, [&](char* bytes, int count) {
      check(MPI_Iallreduce(MPI_IN_PLACE, bytes, count / static_cast<int>(sizeof(std::int64_t)),
                           MPI_INT64_T, MPI_SUM, world_, add(kEveryRank)));
    });
    wait();
    return total;
  }

 private:
  MPI_Request* add(int peer) {
    peers_.push_back(peer);
    return &requests_.emplace_back();
  }

  // Polls, since MPI_Waitall has no deadline and keeps a core from ranks that share it. A transfer
  // advances only while both ends poll, so sleeping starts only after a long silence.
  void wait() {
    using namespace std::chrono_literals;
    std::vector<int> finished(requests_.size());
    for (auto last_progress = Clock::now(); !requests_.empty();) {
      int count = 0;
      check(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                         finished.data(), MPI_STATUSES_IGNORE));
      if (count == MPI_UNDEFINED) break;
      const auto now = Clock::now();
      if (count > 0) {
        last_progress = now;
      } else if (now - last_progress > timeout_) {
        throw Error(ErrorKind::kTransient, describe_wait());
      } else if (now - last_progress > 20ms) {
        std::this_thread::sleep_for(50us);
      } else {
        std::this_thread::yield();
      }
    }
    requests_.clear();
    peers_.clear();
  }

  [[nodiscard]] std::string describe_wait() const {
    const auto open = std::ranges::find_if(requests_, [](auto r) { return r != MPI_REQUEST_NULL; });
    const int peer = peers_[open - requests_.begin()];
    return c10::str("waited ", timeout_.count(), " s for ",
                    peer == kEveryRank ? "the other ranks" : c10::str("rank ", peer),
                    " (resources.transfer_timeout_seconds)");
  }

  std::chrono::duration<double> timeout_;
  int was_started_ = 0;
  MPI_Comm world_ = MPI_COMM_NULL;
  int rank_ = 0;
  int world_size_ = 0;
  std::vector<MPI_Request> requests_;
  std::vector<int> peers_;
};

}  // namespace

std::unique_ptr<Communicator> join_mpi_world(std::chrono::duration<double> timeout) {
  return std::make_unique<MpiCommunicator>(timeout);
}

extern "C" decltype(&join_mpi_world) muond_mpi_entry() { return &join_mpi_world; }

}  // namespace muond
