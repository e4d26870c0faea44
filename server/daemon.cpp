#include "server/daemon.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <csignal>

#include "common/process/channel.h"
#include "common/process/secrets.h"
#include "core/base/stopwatch.h"
#include "grpc/health/v1/health.pb.h"
#include "server/daemon_config.h"
#include "server/http/http_server.h"
#include "server/launch/helper_process.h"
#include "server/rpc/services.h"
#include "server/runs/backup/follower.h"
#include "server/runs/store/run_records.h"
#include "server/runs/tools/token_cache.h"

namespace muond {
namespace {

using namespace std::chrono_literals;

// A second server would silently take over the first one's socket, so the lock comes before it.
File take_lock(const DaemonHome& home) {
  File lock(home.lock(), O_RDWR | O_CREAT, 0600);
  // Clients hold it for a moment, to see whether a daemon does.
  for (const Stopwatch waited; !lock.try_lock(); std::this_thread::sleep_for(10ms)) {
    if (waited.seconds() < 1) continue;
    fail(ErrorKind::kRefused, "another muond already serves {}; `muonctl shutdown` stops it",
         home.root().string());
  }
  return lock;
}

// Kept in a file, so that links and Prometheus outlast the daemon.
std::string reader_token(const DaemonHome& home) {
  if (!fs::exists(home.dashboard_token()))
    replace_file(home.dashboard_token(), random_hex(16) + "\n", 0600);
  return read_token(home.dashboard_token());
}

sigset_t block_signals() {
  std::ignore = std::signal(SIGPIPE, SIG_IGN);
  // If a parent left SIGCHLD ignored, the kernel would drop our children's exit statuses.
  std::ignore = std::signal(SIGCHLD, SIG_DFL);
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

std::shared_ptr<grpc::ServerCredentials> credentials_of(const v1::Listener& tcp) {
  if (!tcp.has_tls_cert()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({read_file(tcp.tls_key()), read_file(tcp.tls_cert())});
  return grpc::SslServerCredentials(options);
}

std::unique_ptr<grpc::Server> listen(const DaemonHome& home, const SocketAddress& socket,
                                     const v1::DaemonConfig& config,
                                     std::initializer_list<grpc::Service*> services) {
  grpc::EnableDefaultHealthCheckService(true);
  std::ignore = grpc::health::v1::HealthCheckRequest::descriptor();  // Links it in, for reflection.
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Frees the thread of a stream whose client's host has vanished.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 600'000);
  builder.AddListeningPort(socket.uri(), grpc::InsecureServerCredentials());
  if (config.has_tcp())
    builder.AddListeningPort(config.tcp().address(), credentials_of(config.tcp()));
  for (grpc::Service* service : services) builder.RegisterService(service);

  // The socket takes its mode from the umask.
  const mode_t mask = ::umask(0177);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  ::umask(mask);
  if (server) return server;
  fail(ErrorKind::kRefused, "cannot listen on {}{}", home.socket().string(),
       config.has_tcp()
           ? fmt::format(" and {}; is the port in use, or the certificate not the key's?",
                         config.tcp().address())
           : "");
}

}  // namespace

void run_daemon(const DaemonHome& home, const DaemonOptions& options) {
  const sigset_t signals = block_signals();
  home.create();
  const File lock = take_lock(home);
  RunStore store(home.database());
  HelperProcess::end_orphans(home);
  make_directories(home.scratch());
  for (const fs::directory_entry& entry : fs::directory_iterator(home.scratch()))
    fs::remove_all(entry);
  make_directories(home.runs());

  Children children;
  ModelHelper helper(home, children);
  const bool has_own_config = !options.config && fs::exists(home.config());
  std::optional<v1::HostReport> gpus;
  const auto find_gpus = [&] { return gpus ? *gpus : gpus.emplace(helper.find_gpus()); };
  const v1::DaemonConfig config =
      load_daemon_config(has_own_config ? home.config() : options.config, find_gpus, children);
  helper.configure(config);
  const Admission admission(config, gpus.value_or(v1::HostReport()), children);
  Gate gate(config.has_tcp() ? read_token(config.tcp().token_file()) : "", reader_token(home));
  Supervisor supervisor(home, config, store, children);
  remove_unused_tokens(home, supervisor.all(), {});
  Intake intake(home, admission, store, supervisor, helper);
  const Explainer explainer(home, supervisor, admission, helper);
  Backups backups(home, config.backup(), supervisor, helper);
  // The supervisor's thread tells these two of changes, so it is stopped before they go.
  BackupFollower follower(backups);
  Trackers trackers(home, children, helper);
  supervisor.tell_of_changes([&](const v1::StoredRun& record) {
    follower.hear(record);
    trackers.hear(record);
  });

  const HttpServer http(home, config, gate, supervisor, explainer);
  const auto coordinator =
      make_coordinator_service({home, gate, supervisor, intake, admission, helper, explainer,
                                backups, trackers, http.url()});
  const auto worker_link = make_worker_link_service(supervisor);
  const SocketAddress socket(home);
  std::error_code ignored;
  fs::remove(home.spare(), ignored);
  const auto server = listen(home, socket, config, {coordinator.get(), worker_link.get()});
  // This comes last, so that a daemon that cannot listen starts no run.
  supervisor.start();
  const absl::Cleanup stop_supervisor = [&] { supervisor.stop(); };
  follower.start();
  trackers.start();
  spdlog::info("muond {} serves {}{}", MUOND_VERSION, home.socket().string(),
               config.has_tcp() ? " and " + config.tcp().address() : "");

  while (!gate.is_closing()) {
    const timespec patience{0, 100'000'000};
    const int signal = sigtimedwait(&signals, nullptr, &patience);
    const bool is_idle = options.idle_exit_seconds && supervisor.is_idle() && !follower.is_busy() &&
                         !trackers.is_busy() &&
                         gate.unused_for().count() > *options.idle_exit_seconds;
    if (signal == SIGUSR1) {
      supervisor.save_all();
    } else if (signal > 0 || is_idle) {
      gate.close();
    }
  }
  spdlog::info("shutting down");
  server->Shutdown(deadline_in(1));
  // On a disk without free inodes, the next daemon must still start, so that runs can be deleted.
  ::mknod(home.spare().c_str(), S_IFREG | 0600, 0);
}

std::vector<std::string> recover(const DaemonHome& home) {
  if (!fs::exists(home.runs()))
    fail(ErrorKind::kInvalid, "{} is no state folder: it has no runs/", home.root().string());
  const File lock = take_lock(home);
  return rebuild_database(home);
}

}  // namespace muond
