#include "worker/report/daemon_link.h"

#include <sys/resource.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <optional>

#include "common/formats/daemon_home.h"
#include "common/formats/json.h"
#include "common/process/channel.h"
#include "core/base/fail.h"
#include "muond/v1/worker_link.grpc.pb.h"

namespace muond {

using namespace std::chrono_literals;

std::int64_t peak_memory_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return std::int64_t{usage.ru_maxrss} * 1024;
}

struct DaemonLink::Connection {
  std::optional<SocketAddress> socket;
  std::unique_ptr<v1::WorkerLink::Stub> stub;
};

DaemonLink::DaemonLink(RunFolder folder, v1::Attempt attempt, int rank)
    : folder_(std::move(folder)),
      attempt_(std::move(attempt)),
      connection_(std::make_unique<Connection>()) {
  if (attempt_.token().empty()) return;
  const v1::RankPlace& place = attempt_.places().at(rank);
  connection_->stub = v1::WorkerLink::NewStub(
      place.remote()
          ? open_channel(attempt_.tcp_address(), !attempt_.tls_ca_pem().empty(),
                         attempt_.tls_ca_pem())
          : open_channel(connection_->socket.emplace(DaemonHome(attempt_.daemon_home())).uri()));
  report_.set_run(attempt_.run());
  report_.set_attempt(attempt_.number());
  report_.mutable_worker()->set_rank(rank);
  report_.mutable_worker()->set_host(place.host());
  report_.mutable_worker()->set_pid(::getpid());
  thread_ = std::jthread([this](const std::stop_token& stop) { keep_reporting(stop); });
}

DaemonLink::~DaemonLink() = default;

v1::Orders DaemonLink::orders() const {
  const std::scoped_lock lock(mutex_);
  return orders_;
}

void DaemonLink::update(const std::function<void(v1::RankReport&)>& change) {
  const std::scoped_lock lock(mutex_);
  change(report_);
  report_.set_sequence(report_.sequence() + 1);
}

v1::RankReport DaemonLink::report() const {
  const std::scoped_lock lock(mutex_);
  return report_;
}

void DaemonLink::send() {
  if (!connection_->stub) return;
  grpc::ClientContext context;
  context.set_deadline(deadline_in(1));
  present_token(context, attempt_.token());
  if (const std::int64_t peak = peak_memory_bytes(); peak > report().worker().peak_memory_bytes()) {
    update([&](v1::RankReport& latest) { latest.mutable_worker()->set_peak_memory_bytes(peak); });
  }
  v1::Orders orders;
  if (!connection_->stub->Report(&context, report(), &orders).ok()) return;
  const std::scoped_lock lock(mutex_);
  orders_ = orders;
}

void DaemonLink::keep_reporting(const std::stop_token& stop) {
  // Rank 0 carries progress and orders. The others only have to stay well inside the stall limit.
  const std::chrono::milliseconds period(
      report().worker().rank() == 0
          ? 50
          : std::lround(std::min(1000.0, 200 * attempt_.job().resources().stall_seconds())));
  const std::stop_callback on_stop(stop, [&] { stopping_.ring(); });
  for (auto next_check = std::chrono::steady_clock::now(); !stop.stop_requested();) {
    if (std::chrono::steady_clock::now() >= next_check) {
      exit_if_replaced();
      next_check = std::chrono::steady_clock::now() + 1s;
    }
    send();
    stopping_.wait(period);
  }
}

// The daemon cannot end a rank on a host that it has lost, so such a rank has to end itself.
void DaemonLink::exit_if_replaced() const {
  try {
    if (fs::exists(folder_.attempt()) &&
        read_json_file<v1::Attempt>(folder_.attempt()).number() == attempt_.number()) {
      return;
    }
  } catch (const std::exception&) {
    return;  // A folder that cannot be read just now says nothing either way.
  }
  std::_Exit(EXIT_FAILURE);
}

}  // namespace muond
