// The commands that work on several runs at once.

#include <absl/strings/ascii.h>

#include <algorithm>

#include "client/printing.h"
#include "client/requests.h"
#include "core/base/fail.h"

namespace muond::commands {
namespace {

constexpr int kUsualRows = 100;

void add_labels(const Arguments& arguments, auto& request) {
  for (const std::string& label : arguments.labels) {
    const std::size_t equals = checked(label, "--label").find('=');
    if (equals == std::string::npos)
      fail(ErrorKind::kInvalid, "--label {}: write NAME=VALUE", label);
    (*request.mutable_labels())[label.substr(0, equals)] = label.substr(equals + 1);
  }
}

v1::Run::State state_of(const std::string& word) {
  v1::Run::State state = v1::Run::unspecified;
  if (word.empty() || v1::Run::State_Parse(absl::AsciiStrToLower(word), &state)) return state;
  fail(ErrorKind::kInvalid,
       "--state takes queued, starting, running, pausing, paused, succeeded, failed or cancelled");
}

bool is_about_one(const Arguments& arguments) { return arguments.runs.size() == 1; }

// A refusal of a single run throws, and those of several are printed.
v1::RunsResponse ask(Connection& daemon, const Arguments& arguments,
                     Connection::Method<v1::RunRequest, v1::Run> for_one,
                     Connection::Method<v1::RunsRequest, v1::RunsResponse> for_many) {
  if (arguments.runs.empty() == arguments.labels.empty())
    fail(ErrorKind::kInvalid, "give one RUN or more, or else --label NAME=VALUE");
  v1::RunsResponse response;
  if (is_about_one(arguments)) {
    *response.add_runs() = daemon.call(for_one, about(arguments.runs.front()));
    return response;
  }
  v1::RunsRequest request;
  for (const std::string& run : arguments.runs) request.add_runs(about(run).run());
  add_labels(arguments, request);
  response = daemon.call(for_many, request);
  for (const std::string& refusal : response.refusals())
    std::cerr << "muonctl: " + printable(refusal) + "\n";
  return response;
}

// Returns the exit status.
int tell(const Arguments& arguments, const v1::RunsResponse& response, bool shows_states) {
  const auto& runs = response.runs();
  const int status = response.refusals().empty() ? 0 : 1;
  if (arguments.json) {
    v1::ListRunsResponse all;
    all.mutable_runs()->Assign(runs.begin(), runs.end());
    is_about_one(arguments) ? print(arguments, runs[0]) : print(arguments, all);
    return status;
  }
  for (const v1::Run& run : runs) {
    if (!shows_states || !is_about_one(arguments))
      std::cout << run.id() << (shows_states ? " " : "");
    std::cout << (shows_states ? v1::Run::State_Name(run.state()) : "") << "\n";
    if (shows_states) tell_error(run);
  }
  return status;
}

}  // namespace

int list(const Arguments& arguments) {
  v1::ListRunsRequest request;
  request.set_state(state_of(arguments.state));
  request.set_page_size(arguments.all ? INT32_MAX : kUsualRows);
  request.set_sort(arguments.sort);
  request.set_reverse(arguments.reverse);
  add_labels(arguments, request);
  Connection daemon;
  v1::ListRunsResponse found = daemon.call(&Stub::ListRuns, request);
  while (arguments.all && !found.next_page_token().empty()) {
    request.set_page_token(found.next_page_token());
    found.clear_next_page_token();
    found.MergeFrom(daemon.call(&Stub::ListRuns, request));
  }
  warn(found);
  if (arguments.json) return print(arguments, found);
  std::cout << report(found, arguments.sort);
  return 0;
}

int pause(const Arguments& arguments) {
  Connection daemon;
  v1::RunsResponse paused = ask(daemon, arguments, &Stub::PauseRun, &Stub::PauseRuns);
  for (v1::Run& run : *paused.mutable_runs()) run = follow(daemon, run.id());
  const int status = tell(arguments, paused, /*shows_states=*/true);
  return std::ranges::any_of(paused.runs(), exit_status) ? 1 : status;
}

int cancel(const Arguments& arguments) {
  Connection daemon;
  return tell(arguments, ask(daemon, arguments, &Stub::CancelRun, &Stub::CancelRuns),
              /*shows_states=*/true);
}

int remove(const Arguments& arguments) {
  Connection daemon;
  return tell(arguments, ask(daemon, arguments, &Stub::DeleteRun, &Stub::DeleteRuns),
              /*shows_states=*/false);
}

}  // namespace muond::commands
