#pragma once

#include "common/formats/daemon_home.h"
#include "muond/v1/coordinator.pb.h"
#include "server/launch/model_helper.h"
#include "server/runs/intake/admission.h"

namespace muond {

// The daemon's half of `muonctl doctor`. It looks afresh at the worker, the GPUs, MPI, the state
// folder and the hosts in `status`, and leaves a text for trial jobs in the state folder.
[[nodiscard]] v1::Installation check_installation(const DaemonHome& home,
                                                  const Admission& admission,
                                                  const ModelHelper& helper,
                                                  const v1::DaemonStatus& status);

}  // namespace muond
