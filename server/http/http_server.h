#pragma once

#include <memory>
#include <thread>

#include "server/rpc/gate.h"
#include "server/runs/tools/explainer.h"

namespace httplib {
class Server;
}

namespace muond {

// Serves the dashboard and /metrics for as long as it lives. Nothing here changes a run. Apart from
// the dashboard's own script and style, every answer needs a token and a Host that names this
// machine.
class HttpServer {
 public:
  // The arguments outlive it. Throws kRefused if the configured address is taken.
  HttpServer(const DaemonHome& home, const v1::DaemonConfig& config, Gate& gate,
             const Supervisor& supervisor, const Explainer& explainer);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  // With the token in it.
  [[nodiscard]] const std::string& url() const { return url_; }

 private:
  std::unique_ptr<httplib::Server> server_;
  std::string url_;
  std::jthread thread_;
};

}  // namespace muond
