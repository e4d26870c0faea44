#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/rpc/gate.h"
#include "server/runs/backup/backups.h"
#include "server/runs/intake/intake.h"
#include "server/runs/tools/explainer.h"
#include "server/runs/tools/trackers.h"

namespace muond {

// What the handlers delegate to. All of it outlives the services.
struct Backend {
  const DaemonHome& home;
  Gate& gate;
  Supervisor& supervisor;
  Intake& intake;
  const Admission& admission;
  const ModelHelper& helper;
  const Explainer& explainer;
  Backups& backups;
  const Trackers& trackers;
  std::string dashboard_url;
};

[[nodiscard]] std::unique_ptr<grpc::Service> make_coordinator_service(const Backend& backend);
[[nodiscard]] std::unique_ptr<grpc::Service> make_worker_link_service(Supervisor& supervisor);

}  // namespace muond
