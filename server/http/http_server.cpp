#include "server/http/http_server.h"

#include <httplib.h>

#include "common/process/channel.h"
#include "common/process/secrets.h"
#include "core/base/fail.h"
#include "server/http/api.h"
#include "server/http/prometheus.h"
#include "server/launch/caller.h"
#include "server/launch/hosts.h"
#include "server/schema/scalars.h"

namespace muond {
namespace {

constexpr std::size_t kMostConnections = 128;

const std::map<std::string, std::string>& dashboard_files() {
  static const std::map<std::string, std::string> files{
#include "dashboard_files.inc"
  };
  return files;
}

std::string host_of(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  return address.ends_with(']') ? address : address.substr(0, colon);
}

class Responder {
 public:
  Responder(const v1::DaemonConfig& config, std::string token, Gate& gate,
            const Supervisor& supervisor, const Explainer& explainer)
      : hosts_{host_of(config.http_address()), host_of(config.tcp().advertise())},
        tokens_{std::move(token), config.has_tcp() ? read_token(config.tcp().token_file()) : ""},
        gate_(gate),
        supervisor_(supervisor),
        explainer_(explainer) {}

  void operator()(const httplib::Request& request, httplib::Response& response) const {
    const auto say = [&](int status, const std::string& text) {
      response.status = status;
      response.set_content(text + "\n", "text/plain; charset=utf-8");
    };
    const auto file = dashboard_files().find(request.path.substr(1));
    if (!is_for_this_host(request)) {
      say(403, "the Host header does not name this machine");
    } else if (file != dashboard_files().end() && !file->first.ends_with(".html")) {
      response.set_content(file->second, file->first.ends_with(".js")
                                             ? "text/javascript; charset=utf-8"
                                             : "text/css");
    } else if (request.path == "/") {
      // The page holds no data, and its script may remember a token from an earlier link.
      response.status = has_token(request) ? 200 : 401;
      response.set_content(dashboard_files().at("index.html"), "text/html; charset=utf-8");
    } else if (!has_token(request)) {
      say(401, "the token is missing or wrong; `muonctl dashboard` prints a link that has it");
    } else {
      gate_.touch();
      const Caller caller("", [&] { return gate_.is_closing(); });
      try {
        request.path == "/metrics"
            ? response.set_content(prometheus_text(supervisor_),
                                   "text/plain; version=0.0.4; charset=utf-8")
            : response.set_content(answer_api(request.path, request.get_param_value("sort"),
                                              supervisor_, explainer_),
                                   "application/json");
      } catch (const Error& error) {
        say(error.kind() == ErrorKind::kNotFound || error.kind() == ErrorKind::kInvalid ? 404 : 500,
            error.what());
      } catch (const CallerGone&) {
        say(503, "the daemon is stopping");
      }
    }
  }

 private:
  // Without this check, a web page could reach the daemon by pointing a name of its own at this
  // machine.
  [[nodiscard]] bool is_for_this_host(const httplib::Request& request) const {
    const std::string host = host_of(request.get_header_value("Host"));
    return !host.empty() &&
           (is_loopback(host + ":0") || is_this_host(host) || std::ranges::count(hosts_, host) > 0);
  }

  [[nodiscard]] bool has_token(const httplib::Request& request) const {
    const std::string header = request.get_header_value("Authorization");
    const std::string given =
        header.starts_with("Bearer ") ? header.substr(7) : request.get_param_value("token");
    return std::ranges::any_of(
        tokens_, [&](const std::string& token) { return is_same_secret(given, token); });
  }

  std::array<std::string, 2> hosts_;
  std::array<std::string, 2> tokens_;
  Gate& gate_;
  const Supervisor& supervisor_;
  const Explainer& explainer_;
};

// Returns the port.
int bind_on_loopback(httplib::Server& server, const DaemonHome& home) {
  const bool has_last = fs::exists(home.dashboard_port());
  const auto last =
      static_cast<int>(has_last ? parse_integer(read_file(home.dashboard_port())).value_or(0) : 0);
  if (last > 0 && server.bind_to_port("127.0.0.1", last)) return last;
  server.stop();  // Some versions refuse to bind again without this.
  const int port = server.bind_to_any_port("127.0.0.1");
  if (port < 0) fail(ErrorKind::kRefused, "cannot listen on 127.0.0.1 for the dashboard");
  replace_file(home.dashboard_port(), fmt::format("{}\n", port));
  return port;
}

}  // namespace

HttpServer::HttpServer(const DaemonHome& home, const v1::DaemonConfig& config, Gate& gate,
                       const Supervisor& supervisor, const Explainer& explainer) {
  const std::string& address = config.http_address();
  const bool tls = config.has_http_address() && !is_loopback(address);
  server_ = tls ? std::make_unique<httplib::SSLServer>(config.tcp().tls_cert().c_str(),
                                                       config.tcp().tls_key().c_str())
                : std::make_unique<httplib::Server>();
  // The library's default lets a second server share the port.
  server_->set_socket_options([](int socket) {
    const int on = 1;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  // Each connection holds a thread until it is answered or times out, with or without a token.
  server_->new_task_queue = [] { return new httplib::ThreadPool(kMostConnections); };
  server_->set_read_timeout(2);
  server_->set_keep_alive_max_count(1);
  server_->set_keep_alive_timeout(1);
  server_->set_payload_max_length(0);
  server_->set_default_headers(
      {{"Content-Security-Policy", "default-src 'self'; img-src data:; frame-ancestors 'none'"},
       {"X-Content-Type-Options", "nosniff"},
       {"Referrer-Policy", "no-referrer"},
       {"Cache-Control", "no-store"}});
  const std::string& token = gate.reader_token();
  server_->Get("/.{0,200}", Responder(config, token, gate, supervisor, explainer));

  std::string host = config.has_http_address() ? host_of(address) : "127.0.0.1";
  const int port = config.has_http_address() ? std::stoi(address.substr(host.size() + 1))
                                             : bind_on_loopback(*server_, home);
  if (config.has_http_address() &&
      !server_->bind_to_port(host.starts_with('[') ? host.substr(1, host.size() - 2) : host,
                             port)) {
    fail(ErrorKind::kRefused, "cannot listen on {} (http_address); is the port in use?", address);
  }
  if (host == "0.0.0.0" || host == "[::]") host = host_of(config.tcp().advertise());
  url_ = fmt::format("{}://{}:{}/?token={}", tls ? "https" : "http", host, port, token);
  thread_ = std::jthread([this] { server_->listen_after_bind(); });
  // Until the server runs, `stop` does nothing, and the destructor would hang.
  while (!server_->is_running()) std::this_thread::yield();
}

HttpServer::~HttpServer() { server_->stop(); }

}  // namespace muond
