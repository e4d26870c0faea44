// A nonblocking NCCL over local sockets. A group stays "in progress" until its bytes have moved,
// which `ncclCommGetAsyncError` brings about. For the timeline it has only been put on its stream.
#include <nccl.h>
#include <unistd.h>

#include <random>

#include "tests/simulated_gpu/counts.h"
#include "tests/simulated_gpu/faults.h"
#include "tests/simulated_gpu/links.h"
#include "tests/simulated_gpu/stream_handles.h"
#include "tests/simulated_gpu/tensors.h"

struct ncclComm {
  // An all-reduce sends every rank's terms to all.
  struct Sum {
    std::span<std::int64_t> result;
    std::vector<std::vector<std::int64_t>> terms;
  };

  ncclComm(const ncclUniqueId& id, int rank, int ranks) : links(id.internal, rank, ranks) {}

  simulated_gpu::Links links;
  int device = simulated_gpu::current_device();
  std::vector<Sum> sums;
  bool is_in_progress = false;
};

using namespace simulated_gpu;

namespace {

thread_local bool is_in_group = false;
thread_local ncclComm_t grouped = nullptr;

std::span<char> enqueue(ncclComm_t comm, const void* start, std::size_t count, ncclDataType_t type,
                        Use use, cudaStream_t stream, const char* work) {
  if (!is_in_group) fault(work, " was called outside a group");
  if (comm->is_in_progress) fault(work, " was called while the last group was in progress");
  if (stream_of(stream).device != comm->device) fault(work, " got a stream of another device");
  grouped = comm;
  const Range memory{static_cast<const char*>(start), count * (type == ncclInt64 ? 8 : 1)};
  return {static_cast<char*>(reach(stream_of(stream), memory, use, work)), memory.bytes};
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  c10::str("simulated-gpu-", getpid(), "-", std::random_device()())
      .copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config->blocking != 0) fault("only a nonblocking communicator is simulated");
  *comm = new ncclComm(id, rank, ranks);
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Links::State links = comm->links.advance();
  if (links != Links::State::kIdle) {
    *state = links == Links::State::kBusy ? ncclInProgress : ncclRemoteError;
    return ncclSuccess;
  }
  for (const auto& [result, terms] : std::exchange(comm->sums, {})) {
    std::ranges::fill(result, 0);
    for (const std::vector<std::int64_t>& of_rank : terms)
      std::ranges::transform(result, of_rank, result.begin(), std::plus<std::uint64_t>());
  }
  comm->is_in_progress = false;
  *state = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return ncclCommDestroy(comm); }

ncclResult_t ncclGroupStart() {
  is_in_group = true;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  is_in_group = false;
  if (grouped == nullptr) return ncclSuccess;
  count(Counted::kNcclGroups, "group");
  std::exchange(grouped, nullptr)->is_in_progress = true;
  return ncclInProgress;
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  comm->links.send(peer, enqueue(comm, from, count, type, Use::kRead, stream, "ncclSend"));
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  comm->links.receive(peer, enqueue(comm, to, count, type, Use::kWrite, stream, "ncclRecv"));
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t /*reduction*/, ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclInt64) fault("only an all-reduce of int64 is simulated");
  // NCCL drops an empty collective, so it orders nothing.
  if (count == 0) return ncclSuccess;
  const auto given = enqueue(comm, from, count, type, Use::kRead, stream, "ncclAllReduce");
  const auto result = enqueue(comm, to, count, type, Use::kWrite, stream, "ncclAllReduce");
  ncclComm::Sum& sum = comm->sums.emplace_back();
  sum.result = {reinterpret_cast<std::int64_t*>(result.data()), count};
  sum.terms.assign(comm->links.ranks(), std::vector<std::int64_t>(count));
  for (int peer = 0; std::vector<std::int64_t>& terms : sum.terms) {
    comm->links.send(peer, given);
    comm->links.receive(peer++, {reinterpret_cast<char*>(terms.data()), given.size()});
  }
  return ncclSuccess;
}
