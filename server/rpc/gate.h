#pragma once

#include <grpcpp/server_context.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <string>

namespace muond {

// Every public call passes here: it checks the caller, turns errors into statuses, and knows
// whether the daemon is in use or on its way out. A handler runs under a Caller, who is gone once
// the client has left or the daemon is closing. Thread-safe.
class Gate {
 public:
  // A caller over TCP must present `token`, or for a call that only reads, `reader_token`.
  Gate(std::string token, std::string reader_token)
      : token_(std::move(token)), reader_token_(std::move(reader_token)) {}

  [[nodiscard]] const std::string& reader_token() const { return reader_token_; }

  [[nodiscard]] grpc::Status serve(const grpc::ServerContext& context,
                                   const std::function<void()>& handler);
  // For a handler that changes no run, and runs no code but a run's own.
  [[nodiscard]] grpc::Status serve_reader(const grpc::ServerContext& context,
                                          const std::function<void()>& handler);

  // Counts as a call.
  void touch() { last_call_ = Clock::now(); }
  void close() { closing_ = true; }
  [[nodiscard]] bool is_closing() const { return closing_; }
  // Zero while a call is in progress.
  [[nodiscard]] std::chrono::duration<double> unused_for() const;

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] bool is_owner(const grpc::ServerContext& context) const;

  std::string token_;
  std::string reader_token_;
  std::atomic<bool> closing_ = false;
  std::atomic<int> calls_ = 0;
  std::atomic<Clock::time_point> last_call_ = Clock::now();
};

// From `authorization: Bearer TOKEN`; empty if there is none.
[[nodiscard]] std::string bearer_token(const grpc::ServerContext& context);

}  // namespace muond
