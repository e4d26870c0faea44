#include "worker/train/world.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "core/base/fail.h"
#include "core/comm/single_rank.h"
#include "core/comm/worlds.h"
#include "core/kernels/cuda_part.h"

namespace muond {
namespace {

at::Device open_device(const v1::RankPlace& place) {
  if (!place.has_gpu()) return at::kCPU;
  const int index = place.gpu();
  const GpuSurvey found = survey_gpus();
  if (index < std::ssize(found.gpus)) return {at::kCUDA, static_cast<c10::DeviceIndex>(index)};
  fail(ErrorKind::kRefused, "GPU {} of {} cannot be used: {}", index, place.host(),
       found.problem.empty()
           ? fmt::format("the host has {}; see `gpus` in the daemon's config", found.gpus.size())
           : found.problem);
}

}  // namespace

v1::Placement placement_of(const v1::Attempt& attempt) {
  v1::Placement placement;
  placement.set_partial_sums(attempt.partial_sums());
  auto& sizes = *placement.mutable_ranks_by_host();
  for (int rank = 0; rank < attempt.places_size(); ++rank) {
    if (rank == 0 || attempt.places(rank).host() != attempt.places(rank - 1).host()) sizes.Add(0);
    ++*sizes.rbegin();
  }
  return placement;
}

v1::Attempt attempt_alone(const v1::Job& job) {
  v1::Attempt attempt;
  *attempt.mutable_job() = job;
  attempt.set_number(1);
  v1::RankPlace& place = *attempt.add_places();
  place.set_host("this host");
  if (job.resources().device() == "cuda") place.set_gpu(0);
  return attempt;
}

World::World(const v1::Attempt& attempt, int rank)
    : timeout_(attempt.job().resources().transfer_timeout_seconds()),
      device_(open_device(attempt.places(rank))),
      guard_(device_),
      host_(attempt.places_size() == 1 ? std::make_unique<SingleRank>()
                                       : load_and_join_mpi(timeout_)) {
  if (host_->world_size() == attempt.places_size()) return;
  fail(ErrorKind::kInvalid,
       "{} ranks were started, but MPI joined {}; are mpirun and libmpi from one Open MPI?",
       attempt.places_size(), host_->world_size());
}

Communicator& World::on_device() {
  if (device_.is_cpu() || host_->world_size() == 1) return *host_;
  if (!gpus_) gpus_ = load_and_join_nccl(*host_, device_, timeout_);
  return *gpus_;
}

std::optional<std::int64_t> World::peak_gpu_bytes() const {
  if (device_.is_cpu()) return std::nullopt;
  return c10::getDeviceAllocator(device_.type())
      ->getDeviceStats(device_.index())
      .reserved_bytes.front()
      .peak;
}

}  // namespace muond
