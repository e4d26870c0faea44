#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <nccl.h>

#include <cstring>
#include <map>

#include "core/base/error.h"
#include "core/base/join_words.h"
#include "core/comm/communicator.h"
#include "core/comm/transfer_groups.h"
#include "core/comm/watchdog.h"
#include "muond/nccl.h"

namespace muond {
namespace {

// The communicator is nonblocking, the only kind that can be aborted safely. Every use of it goes
// through the watchdog, which may abort it from another thread.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Communicator& host, at::Device device, std::chrono::duration<double> timeout)
      : rank_(host.rank()),
        world_size_(host.world_size()),
        stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index())),
        watchdog_(std::in_place,
                  Watchdog::Queue{[this] { return is_enqueued() && stream_.query(); },
                                  [this] { abort(); }},
                  timeout) {
    const c10::cuda::CUDAGuard on_device(device);
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
    ncclUniqueId id{};
    if (rank_ == 0) check(ncclGetUniqueId(&id));
    const std::string own_id(id.internal, rank_ == 0 ? sizeof id.internal : 0);
    std::memcpy(id.internal, all_gather(host, own_id).front().data(), sizeof id.internal);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    call([&] { check(ncclCommInitRankConfig(&comm_, world_size_, id, rank_, &config)); });
  }

  ~NcclCommunicator() override {
    watchdog_.reset();
    if (std::uncaught_exceptions() > 0) abort();
    if (comm_ != nullptr) ncclCommDestroy(comm_);
    cudaEventDestroy(event_);
    for (const auto& [number, end] : ends_) cudaEventDestroy(end);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int world_size() const override { return world_size_; }

  // NCCL before 2.29.7 cuts a large group into launches at other places on each rank, and then
  // deadlocks, so the groups are kept small.
  std::int64_t begin_exchange(std::span<const Transfer> sends,
                              std::span<const Transfer> receives) override {
    for (const TransferGroup& group : in_groups(sends, receives)) {
      enqueue([&] {
        for (const auto& [peer, data] : group.sends)
          check(ncclSend(bytes_of(data), data.nbytes(), ncclUint8, peer, comm_, stream_));
        for (const auto& [peer, data] : group.receives)
          check(ncclRecv(bytes_of(data), data.nbytes(), ncclUint8, peer, comm_, stream_));
      });
    }
    const c10::cuda::CUDAGuard on_device(stream_.device());
    cudaEvent_t& end = ends_[++last_number_];
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&end, cudaEventDisableTiming));
    C10_CUDA_CHECK(cudaEventRecord(end, stream_));
    return last_number_;
  }

  void finish_exchange(std::int64_t number) override {
    const auto end = ends_.extract(number);
    if (end.empty()) return;
    const c10::cuda::CUDAGuard on_device(stream_.device());
    C10_CUDA_CHECK(cudaStreamWaitEvent(compute_stream(), end.mapped(), 0));
    C10_CUDA_CHECK(cudaEventDestroy(end.mapped()));
  }

  at::Tensor sum(const at::Tensor& values) override {
    const at::Tensor total = values.to(stream_.device(), at::kLong, /*non_blocking=*/true,
                                       /*copy=*/true, at::MemoryFormat::Contiguous);
    sum_in_place(total);
    // An abort also lets the stream finish. Waiting here tells that from a result.
    wait_until([&] { return stream_.query(); });
    return total.cpu();
  }

  void sum_in_place(const at::Tensor& values) override {
    enqueue([&] {
      void* words = bytes_of(values);
      check(ncclAllReduce(words, words, values.numel(), ncclInt64, ncclSum, comm_, stream_));
    });
    order(stream_, compute_stream());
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
  // the caller puts it before the later work. That order is also what keeps the allocator
  // from reusing a tensor in flight.
  template <typename Operations>
  void enqueue(Operations operations) {
    order(compute_stream(), stream_);
    call([&] {
      check(ncclGroupStart());
      operations();
      check(ncclGroupEnd());
    });
  }

  // The guard matters, since the default stream is that of whichever device is current.
  void order(cudaStream_t first, cudaStream_t second) {
    const c10::cuda::CUDAGuard on_device(stream_.device());
    C10_CUDA_CHECK(cudaEventRecord(event_, first));
    C10_CUDA_CHECK(cudaStreamWaitEvent(second, event_, 0));
  }

  template <typename Calls>
  void call(Calls calls) {
    wait_until([&] {
      calls();
      return true;
    });
    wait_until([&] { return is_enqueued(); });
  }

  void wait_until(const std::function<bool()>& done) {
    while (!watchdog_->guarded(done)) std::this_thread::yield();
  }

  [[nodiscard]] bool is_enqueued() const {
    ncclResult_t state = ncclSuccess;
    if (comm_ != nullptr) check(ncclCommGetAsyncError(comm_, &state));
    check(state);
    return state == ncclSuccess;
  }

  void check(ncclResult_t result) const {
    if (result == ncclSuccess || result == ncclInProgress) return;
    throw Error(ErrorKind::kTransient, join_words("NCCL failed: ", ncclGetErrorString(result), ": ",
                                                  ncclGetLastError(comm_)));
  }

  void abort() {
    if (comm_ != nullptr) ncclCommAbort(std::exchange(comm_, nullptr));
  }

  int rank_;
  int world_size_;
  c10::cuda::CUDAStream stream_;
  cudaEvent_t event_ = nullptr;
  ncclComm_t comm_ = nullptr;
  // By number: where each open exchange ends in the stream.
  std::map<std::int64_t, cudaEvent_t> ends_;
  std::int64_t last_number_ = 0;
  // Last, since its thread uses the other members.
  std::optional<Watchdog> watchdog_;
};

}  // namespace

std::unique_ptr<Communicator> join_nccl_world(Communicator& host, at::Device device,
                                              std::chrono::duration<double> timeout) {
  return std::make_unique<NcclCommunicator>(host, device, timeout);
}

extern "C" decltype(&join_nccl_world) muond_nccl_entry() { return &join_nccl_world; }

}  // namespace muond
