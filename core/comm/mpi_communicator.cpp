#include <mpi.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <thread>

#include "core/base/error.h"
#include "core/base/join_words.h"
#include "muond/mpi.h"

namespace muond {
namespace {

using Clock = std::chrono::steady_clock;

// MPI counts in `int`.
constexpr std::int64_t kChunkBytes = std::int64_t{1} << 30;
// Open MPI sends a message this small over TCP at once. A larger one waits for the receiver's
// answer, which queues behind all that the receiver is sending, and the link idles meanwhile.
constexpr std::int64_t kChunkBytesBetweenHosts = std::int64_t{63} << 10;
constexpr int kEveryRank = -1;

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw Error(ErrorKind::kTransient, join_words("MPI failed: ", text.data()));
}

template <typename Post>
void for_each_chunk(const at::Tensor& tensor, std::int64_t most_bytes, Post post) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(), "MPI moves contiguous CPU tensors");
  const auto size = static_cast<std::int64_t>(tensor.nbytes());
  for (std::int64_t offset = 0; offset < size; offset += most_bytes) {
    post(static_cast<char*>(tensor.data_ptr()) + offset,
         static_cast<int>(std::min(most_bytes, size - offset)));
  }
}

std::vector<int> ranks_on_this_host(MPI_Comm world) {
  int rank = 0;
  int count = 0;
  MPI_Comm host = MPI_COMM_NULL;
  check(MPI_Comm_rank(world, &rank));
  check(MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host));
  check(MPI_Comm_size(host, &count));
  std::vector<int> ranks(count);
  check(MPI_Allgather(&rank, 1, MPI_INT, ranks.data(), 1, MPI_INT, host));
  check(MPI_Comm_free(&host));
  return ranks;
}

// The transfers of one call.
struct Requests {
  std::vector<MPI_Request> open;
  std::vector<int> peers;
  // An error may free a caller's tensors while the transfers go on.
  std::vector<c10::Storage> kept;
  // All before this one have finished.
  std::size_t first_open = 0;

  MPI_Request* add(int peer) {
    peers.push_back(peer);
    return &open.emplace_back();
  }

  // How many were seen to finish since the last call, or MPI_UNDEFINED once all had. MPI moves all
  // of them whichever it is asked about, so this looks only at the next few.
  int test() {
    constexpr std::size_t kMostTested = 256;
    while (first_open < open.size() && open[first_open] == MPI_REQUEST_NULL) ++first_open;
    if (first_open == open.size()) return MPI_UNDEFINED;
    std::array<int, kMostTested> finished{};
    int count = 0;
    check(MPI_Testsome(static_cast<int>(std::min(kMostTested, open.size() - first_open)),
                       &open[first_open], &count, finished.data(), MPI_STATUSES_IGNORE));
    return count;
  }
};

// Open MPI moves a large transfer only during its own calls. So while a numbered exchange is open,
// a thread makes such calls. The mutex keeps all calls apart.
class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(std::chrono::duration<double> timeout) : timeout_(timeout) {
    int provided = MPI_THREAD_SINGLE;
    check(MPI_Initialized(&was_started_));
    if (was_started_ == 0)
      check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
    // A copy, so that these transfers never meet the program's own.
    check(MPI_Comm_dup(MPI_COMM_WORLD, &world_));
    check(MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(world_, &rank_));
    check(MPI_Comm_size(world_, &world_size_));
    chunk_bytes_.assign(world_size_, kChunkBytesBetweenHosts);
    for (const int neighbour : ranks_on_this_host(world_)) chunk_bytes_[neighbour] = kChunkBytes;
    if (provided >= MPI_THREAD_SERIALIZED)
      mover_ = std::jthread(std::bind_front(&MpiCommunicator::keep_moving, this));
  }

  ~MpiCommunicator() override {
    mover_ = {};
    if (was_started_ == 0 && std::uncaught_exceptions() == 0 && exchanges_.empty()) MPI_Finalize();
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int world_size() const override { return world_size_; }

  // The caller is inside MPI throughout, so the thread that keeps transfers moving can sleep on.
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    const std::scoped_lock lock(mutex_);
    wait(post(sends, receives));
  }

  std::int64_t begin_exchange(std::span<const Transfer> sends,
                              std::span<const Transfer> receives) override {
    const std::scoped_lock lock(mutex_);
    has_work_ = true;
    wake_.notify_one();
    return post(sends, receives);
  }

  void finish_exchange(std::int64_t number) override {
    const std::scoped_lock lock(mutex_);
    wait(number);
  }

  at::Tensor sum(const at::Tensor& values) override {
    const std::scoped_lock lock(mutex_);
    at::Tensor total = values.clone(at::MemoryFormat::Contiguous);
    Requests& pending = exchanges_[++last_number_];
    for_each_chunk(total, kChunkBytes, [&](char* bytes, int count) {
      check(MPI_Iallreduce(MPI_IN_PLACE, bytes, count / static_cast<int>(sizeof(std::int64_t)),
                           MPI_INT64_T, MPI_SUM, world_, pending.add(kEveryRank)));
    });
    wait(last_number_);
    return total;
  }

 private:
  std::int64_t post(std::span<const Transfer> sends, std::span<const Transfer> receives) {
    Requests& pending = exchanges_[++last_number_];
    for (const Transfer& receive : receives) {
      pending.kept.push_back(receive.data.storage());
      for_each_chunk(receive.data, chunk_bytes_[receive.peer], [&](char* bytes, int count) {
        check(
            MPI_Irecv(bytes, count, MPI_BYTE, receive.peer, 0, world_, pending.add(receive.peer)));
      });
    }
    for (const Transfer& send : sends) {
      pending.kept.push_back(send.data.storage());
      for_each_chunk(send.data, chunk_bytes_[send.peer], [&](const char* bytes, int count) {
        check(MPI_Isend(bytes, count, MPI_BYTE, send.peer, 0, world_, pending.add(send.peer)));
      });
    }
    return last_number_;
  }

  // Polls, since MPI_Waitall has no deadline and keeps a core from ranks that share it. A transfer
  // advances only while both ends poll, so sleeping starts only after a long silence.
  void wait(std::int64_t number) {
    using namespace std::chrono_literals;
    if (failure_) std::rethrow_exception(failure_);
    const auto found = exchanges_.find(number);
    if (found == exchanges_.end()) return;
    Requests& pending = found->second;
    auto last_progress = Clock::now();
    for (int count = pending.test(); count != MPI_UNDEFINED; count = pending.test()) {
      const auto now = Clock::now();
      if (count > 0) {
        last_progress = now;
      } else if (now - last_progress > timeout_) {
        failure_ = std::make_exception_ptr(Error(ErrorKind::kTransient, describe_wait(pending)));
        std::rethrow_exception(failure_);
      } else if (now - last_progress > 20ms) {
        std::this_thread::sleep_for(50us);
      } else {
        std::this_thread::yield();
      }
    }
    exchanges_.erase(found);
  }

  void keep_moving(const std::stop_token& stop) {
    // Over TCP a call moves at least one chunk, so this allows about 1 GB a second.
    constexpr std::chrono::microseconds kRest(500);
    constexpr int kCallsBetweenRests = 8;
    for (std::unique_lock lock(mutex_);
         wake_.wait(lock, stop, [&] { return has_work_; }) && !stop.stop_requested();) {
      lock.unlock();
      std::this_thread::sleep_for(kRest);
      lock.lock();
      if (failure_) return;
      try {
        for (int call = 0; call < kCallsBetweenRests && has_work_; ++call) {
          while (!exchanges_.empty() && exchanges_.begin()->second.test() == MPI_UNDEFINED)
            exchanges_.erase(exchanges_.begin());
          has_work_ = !exchanges_.empty();
        }
      } catch (const Error&) {
        failure_ = std::current_exception();
      }
    }
  }

  [[nodiscard]] std::string describe_wait(const Requests& pending) const {
    const auto open =
        std::ranges::find_if(pending.open, [](auto r) { return r != MPI_REQUEST_NULL; });
    const int peer = pending.peers[open - pending.open.begin()];
    return join_words("waited ", timeout_.count(), " s for ",
                      peer == kEveryRank ? "the other ranks" : join_words("rank ", peer),
                      " (resources.transfer_timeout_seconds)");
  }

  std::chrono::duration<double> timeout_;
  int was_started_ = 0;
  MPI_Comm world_ = MPI_COMM_NULL;
  int rank_ = 0;
  int world_size_ = 0;
  // By peer.
  std::vector<std::int64_t> chunk_bytes_;

  std::mutex mutex_;
  std::map<std::int64_t, Requests> exchanges_;
  std::int64_t last_number_ = 0;
  std::exception_ptr failure_;
  bool has_work_ = false;
  std::condition_variable_any wake_;
  std::jthread mover_;
};

}  // namespace

std::unique_ptr<Communicator> join_mpi_world(std::chrono::duration<double> timeout) {
  return std::make_unique<MpiCommunicator>(timeout);
}

extern "C" decltype(&join_mpi_world) muond_mpi_entry() { return &join_mpi_world; }

}  // namespace muond
