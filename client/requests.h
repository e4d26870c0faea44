#pragma once

#include "client/commands.h"
#include "client/connection.h"
#include "client/preparation_line.h"
#include "common/formats/text_file.h"

// What several commands send.
namespace muond::commands {

using Stub = Connection::Stub;

template <typename Request = v1::RunRequest>
[[nodiscard]] Request about(const std::string& run) {
  Request request;
  request.set_run(as_utf8(run));
  return request;
}

// Throws kInvalid unless `text` is UTF-8.
[[nodiscard]] std::string checked(const std::string& text, std::string_view what);

[[nodiscard]] v1::Overrides overrides_of(const Arguments& arguments);
[[nodiscard]] v1::JobSource job_of(const Arguments& arguments);
// The user's request id, or else a new one. An id makes it safe to send a request again when the
// daemon goes away.
[[nodiscard]] std::string request_id_of(const Arguments& arguments);

// What --step or --best says.
[[nodiscard]] std::optional<std::int64_t> step_of(Connection& daemon, const Arguments& arguments);

// Makes a call that may have to download or tokenize, and shows how that goes.
template <typename Request, typename Response>
Response call_showing_progress(Connection& daemon, Connection::Method<Request, Response> method,
                               const Request& request) {
  const PreparationLine line;
  return daemon.call(method, request);
}

// Both return the run once it has ended or paused.
v1::Run follow(
    Connection& daemon, const std::string& id,
    const std::function<void(const v1::Run&)>& on_change = [](const v1::Run&) {});
v1::Run follow_with_bar(Connection& daemon, const std::string& id);

[[nodiscard]] std::vector<v1::StepMetrics> rows_after(Connection& daemon, const std::string& id,
                                                      std::int64_t step, std::int64_t limit);

}  // namespace muond::commands
