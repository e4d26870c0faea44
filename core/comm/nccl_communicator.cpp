#include "core/comm/nccl_communicator.h"

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/StringUtil.h>
#include <nccl.h>

#include <cstring>
#include <exception>
#include <thread>

#include "core/base/error.h"

namespace muond {
namespace {

using Clock = std::chrono::steady_clock;

// The communicator is nonblocking, the only kind that can be aborted safely.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Communicator& host, at::Device device, std::chrono::duration<double> timeout)
      : rank_(host.rank()),
        world_size_(host.world_size()),
        timeout_(timeout),
        stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index())) {
    c10::cuda::set_device(device.index());
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));

    ncclUniqueId id{};
    if (rank_ == 0) check(ncclGetUniqueId(&id));
    const std::string own(id.internal, rank_ == 0 ? sizeof id.internal : 0);
    std::memcpy(id.internal, all_gather(host, own).front().data(), sizeof id.internal);

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    check(ncclCommInitRankConfig(&comm_, world_size_, id, rank_, &config));
    wait_until_enqueued();
  }

  ~NcclCommunicator() override {
    if (comm_ != nullptr)
      std::uncaught_exceptions() > 0 ? ncclCommAbort(comm_) : ncclCommDestroy(comm_);
    cudaEventDestroy(event_);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int world_size() const override { return world_size_; }

  void begin_exchange(std::span<const Transfer> sends,
                      std::span<const Transfer> receives) override {
    if (sends.empty() && receives.empty()) return;
    // Both ends know a transfer's size, so both leave out an empty one.
    enqueue([&] {
      for (const auto& [peer, data] : sends) {
        if (data.numel() == 0) continue;
        check(ncclSend(bytes_of(data), data.nbytes(), ncclUint8, peer, comm_, stream_));
      }
      for (const auto& [peer, data] : receives) {
        if (data.numel() == 0) continue;
        check(ncclRecv(bytes_of(data), data.nbytes(), ncclUint8, peer, comm_, stream_));
      }
    });
  }

  void finish_exchanges() override {
    if (std::exchange(in_flight_, false)) order(stream_, compute_stream());
  }

  at::Tensor sum(const at::Tensor& values) override {
    const at::Tensor total = values.to(stream_.device(), at::kLong, /*non_blocking=*/true,
                                       /*copy=*/true, at::MemoryFormat::Contiguous);
    enqueue([&] {
      void* words = bytes_of(total);
      check(ncclAllReduce(words, words, total.numel(), ncclInt64, ncclSum, comm_, stream_));
    });
    finish_exchanges();
    // After a network error the stream never finishes, so it is polled, not synchronized.
    poll([&](ncclResult_t) { return stream_.query(); });
    return total.cpu();
  }

 private:
  static void* bytes_of(const at::Tensor& tensor) {
    TORCH_CHECK(tensor.is_cuda() && tensor.is_contiguous(), "NCCL moves contiguous CUDA tensors");
    return tensor.data_ptr();
  }

  [[nodiscard]] cudaStream_t compute_stream() const {
    return c10::cuda::getCurrentCUDAStream(stream_.device_index());
  }

  // Runs one group on the communicator's stream, after the current stream's earlier work, and
  // `finish_exchanges` puts it before the later work. That order is also what keeps the allocator
  // from reusing a tensor in flight.
  template <typename Operations>
  void enqueue(Operations operations) {
    order(compute_stream(), stream_);
    check(ncclGroupStart());
    operations();
    check(ncclGroupEnd());
    wait_until_enqueued();
    in_flight_ = true;
  }

  void order(cudaStream_t first, cudaStream_t second) {
    C10_CUDA_CHECK(cudaEventRecord(event_, first));
    C10_CUDA_CHECK(cudaStreamWaitEvent(second, event_, 0));
  }

  void wait_until_enqueued() {
    poll([](ncclResult_t state) { return state == ncclSuccess; });
  }

  template <typename Done>
  void poll(Done done) {
    for (const auto start = Clock::now();; std::this_thread::yield()) {
      ncclResult_t state = ncclSuccess;
      check(ncclCommGetAsyncError(comm_, &state));
      check(state);
      if (done(state)) return;
      if (Clock::now() - start > timeout_) {
        abort(c10::str("waited ", timeout_.count(),
                       " s for the other ranks' GPUs (resources.transfer_timeout_seconds)"));
      }
    }
  }

  void check(ncclResult_t result) {
    if (result == ncclSuccess || result == ncclInProgress) return;
    abort(c10::str("NCCL failed: ", ncclGetErrorString(result), ": ", ncclGetLastError(comm_)));
  }

  [[noreturn]] void abort(const std::string& message) {
    if (comm_ != nullptr) ncclCommAbort(std::exchange(comm_, nullptr));
    throw Error(ErrorKind::kTransient, message);
  }

  int rank_;
  int world_size_;
  std::chrono::duration<double> timeout_;
  c10::cuda::CUDAStream stream_;
  cudaEvent_t event_ = nullptr;
  ncclComm_t comm_ = nullptr;
  bool in_flight_ = false;
};

}  // namespace

std::unique_ptr<Communicator> join_nccl_world(Communicator& host, at::Device device,
                                              std::chrono::duration<double> timeout) {
  return std::make_unique<NcclCommunicator>(host, device, timeout);
}

}  // namespace muond
