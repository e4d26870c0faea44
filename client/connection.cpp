#include "client/connection.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <iostream>
#include <thread>

#include "common/process/channel.h"
#include "common/process/secrets.h"
#include "common/process/spawn.h"
#include "core/base/fail.h"
#include "core/base/stopwatch.h"

namespace muond {
namespace {

using namespace std::chrono_literals;

constexpr double kStartSeconds = 60;
// How long to wait for a daemon that has answered before, and for one that never has.
constexpr double kReturnSeconds = 30;
constexpr double kAppearSeconds = 1;

[[noreturn]] void raise(const grpc::Status& status) {
  throw Error(
      status.error_code() == grpc::INVALID_ARGUMENT ? ErrorKind::kInvalid : ErrorKind::kRefused,
      status.error_message());
}

const std::string& own_name() {
  static const std::string name = random_hex(8);
  return name;
}

// Asks the socket directly. gRPC would back off after a refused connection, and so find a new
// daemon late.
bool is_listening(const SocketAddress& socket) {
  sockaddr_un address{.sun_family = AF_UNIX};
  socket.uri().copy(address.sun_path, sizeof address.sun_path - 1, socket.uri().find('/'));
  const int probe = ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const bool listening =
      ::connect(probe, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
  ::close(probe);
  return listening;
}

}  // namespace

Connection::Connection() {
  if (const auto address = environment_variable("MUOND_ADDRESS")) {
    address_ = *address;
    const auto token_file = environment_variable("MUOND_TOKEN_FILE");
    token_ =
        environment_variable("MUOND_TOKEN").value_or(token_file ? read_token(*token_file) : "");
    if (!std::ranges::all_of(token_, [](unsigned char c) { return std::isgraph(c); })) {
      fail(ErrorKind::kInvalid, "the token is not one word of ASCII characters");
    }
    if (const auto ca = environment_variable("MUOND_TLS_CA")) tls_ca_pem_ = read_file(*ca);
    return;
  }
  home_ = DaemonHome::from_environment();
  home_->create();
  address_ = socket_.emplace(*home_).uri();
}

void Connection::start_daemon() const {
  const std::uintmax_t log_bytes = fs::exists(home_->log()) ? fs::file_size(home_->log()) : 0;
  pid_t pid = 0;
  for (const Stopwatch waited; !is_listening(*socket_); std::this_thread::sleep_for(5ms)) {
    if (waited.seconds() > kStartSeconds) {
      fail(ErrorKind::kRefused, "the daemon does not answer; see {}", home_->log().string());
    }
    // A daemon that holds the lock is starting or stopping, so wait for it and start no other.
    if (pid == 0 && !home_->is_served()) {
      pid = spawn({{sibling_program("muond"), "--home", home_->root(), "--idle-exit", "60"},
                   {},
                   home_->log()});
    }
    int status = 0;
    if (pid == 0 || ::waitpid(pid, &status, WNOHANG) == 0) continue;
    pid = 0;
    if (home_->is_served()) continue;
    std::string said = read_file(home_->log()).substr(log_bytes);
    said.erase(said.find_last_not_of('\n') + 1);
    fail(WIFEXITED(status) && WEXITSTATUS(status) == 2 ? ErrorKind::kInvalid : ErrorKind::kRefused,
         "the daemon did not start: {}", said);
  }
}

void Connection::connect(bool may_start) {
  if (home_ && may_start) start_daemon();
  // The token never crosses a network in the clear.
  const bool tls =
      !address_.starts_with("unix:") && (!tls_ca_pem_.empty() || !is_loopback(address_));
  stub_ = v1::Coordinator::NewStub(open_channel(address_, tls, tls_ca_pem_));
}

std::optional<v1::DaemonStatus> Connection::glance() {
  if (!stub_) connect(/*may_start=*/false);
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + 1s);
  if (!token_.empty()) present_token(context, token_);
  v1::DaemonStatus status;
  v1::GetStatusRequest request;
  request.set_caller(own_name());
  return stub_->GetStatus(&context, request, &status).ok() ? std::optional(status) : std::nullopt;
}

void Connection::persist(const std::function<grpc::Status(Stub&, grpc::ClientContext&)>& attempt) {
  // A daemon that was told to stop is waited for, as in an upgrade, but not started again.
  bool was_stopped = false;
  double patience = home_ ? kReturnSeconds : kAppearSeconds;
  for (Stopwatch missing;; std::this_thread::sleep_for(100ms)) {
    if (!stub_) connect(!was_stopped);
    grpc::ClientContext context;
    if (!token_.empty()) present_token(context, token_);
    context.AddMetadata(kCallerHeader, own_name());
    const grpc::Status status = attempt(*stub_, context);
    if (status.ok()) return;

    const grpc::StatusCode code = status.error_code();
    if (code != grpc::UNAVAILABLE && code != grpc::ABORTED && code != grpc::CANCELLED)
      raise(status);
    stub_.reset();
    if (std::exchange(heard_, false) || code == grpc::ABORTED) {
      missing = {};
      patience = kReturnSeconds;
      was_stopped = code == grpc::ABORTED;
      if (was_stopped) std::cerr << fmt::format("\nmuonctl: {}\n", status.error_message());
    }
    if (missing.seconds() < patience) continue;
    if (was_stopped) fail(ErrorKind::kRefused, "the daemon was stopped, and has not come back");
    fail(ErrorKind::kRefused, "cannot reach the daemon at {}: {}",
         home_ ? home_->socket().string() : address_, status.error_message());
  }
}

}  // namespace muond
