// The commands that work on several runs at once.

#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "client/printing.h"
#include "client/requests.h"
#include "core/base/fail.h"

namespace muond::commands {
namespace {

constexpr int kUsualRows = 100;

v1::ListRunsResponse listed(Connection& daemon, const Arguments& arguments, bool is_whole) {
  v1::ListRunsRequest request;
  v1::Run::State state = v1::Run::unspecified;
  if (!arguments.state.empty() &&
      !v1::Run::State_Parse(absl::AsciiStrToLower(arguments.state), &state)) {
    fail(
        ErrorKind::kInvalid,
        "--state takes queued, starting, running, pausing, paused, succeeded, failed or cancelled");
  }
  request.set_state(state);
  request.set_page_size(is_whole ? INT32_MAX : kUsualRows);
  for (const std::string& label : arguments.labels) {
    const std::size_t equals = checked(label, "--label").find('=');
    if (equals == std::string::npos)
      fail(ErrorKind::kInvalid, "--label {}: write NAME=VALUE", label);
    (*request.mutable_labels())[label.substr(0, equals)] = label.substr(equals + 1);
  }
  v1::ListRunsResponse runs = daemon.call(&Stub::ListRuns, request);
  while (is_whole && !runs.next_page_token().empty()) {
    request.set_page_token(runs.next_page_token());
    runs.clear_next_page_token();
    runs.MergeFrom(daemon.call(&Stub::ListRuns, request));
  }
  return runs;
}

// A run that lacks the value gives nothing.
std::optional<std::pair<double, std::string>> sort_key(const v1::Run& run, const std::string& key) {
  if (key == "name") return std::pair(0, run.name());
  if (key == "state") return std::pair(run.state(), "");
  if (key == "step") return std::pair(run.step(), "");
  if (key == "created_at" || key.empty()) {
    const double seconds =
        static_cast<double>(run.created_at().seconds()) + 1e-9 * run.created_at().nanos();
    return std::pair(key.empty() ? -seconds : seconds, "");
  }
  const auto* field = v1::Run::descriptor()->FindFieldByName(key);
  if (!v1::Run::GetReflection()->HasField(run, field)) return std::nullopt;
  return std::pair(v1::Run::GetReflection()->GetDouble(run, field), "");
}

// Finds them all before any is touched, so that a slip in one name changes nothing. Of a label's
// runs it takes those up to the state `last`.
std::vector<v1::Run> chosen_runs(Connection& daemon, const Arguments& arguments,
                                 v1::Run::State last) {
  if (arguments.runs.empty() == arguments.labels.empty())
    fail(ErrorKind::kInvalid, "give one RUN or more, or else --label NAME=VALUE");
  std::vector<v1::Run> runs;
  for (const std::string& name : arguments.runs) {
    const v1::Run run = daemon.call(&Stub::GetRun, about(name));
    if (std::ranges::count(runs, run.id(), &v1::Run::id) == 0) runs.push_back(run);
  }
  if (arguments.labels.empty()) return runs;
  const v1::ListRunsResponse labelled = listed(daemon, arguments, true);
  if (labelled.runs().empty())
    fail(ErrorKind::kNotFound, "no run has the labels {}", fmt::join(arguments.labels, " and "));
  std::ranges::copy_if(labelled.runs(), std::back_inserter(runs),
                       [&](const v1::Run& run) { return run.state() <= last; });
  // Waiting runs go first, or each would start in the slots of the one before it.
  std::ranges::stable_sort(runs, {}, &v1::Run::state);
  return runs;
}

bool is_about_one(const Arguments& arguments) { return arguments.runs.size() == 1; }

// Asks for each run. With several, one that is refused does not hold up the others.
std::vector<v1::Run> ask_for_each(Connection& daemon, const Arguments& arguments,
                                  const std::vector<v1::Run>& runs,
                                  Connection::Method<v1::RunRequest, v1::Run> method) {
  std::vector<v1::Run> done;
  for (const v1::Run& run : runs) {
    try {
      done.push_back(daemon.call(method, about(run.id())));
    } catch (const Error& error) {
      if (is_about_one(arguments)) throw;
      std::cerr << "muonctl: " + printable(error.what()) + "\n";
    }
  }
  return done;
}

void tell(const Arguments& arguments, const std::vector<v1::Run>& runs, bool shows_states) {
  if (arguments.json) {
    v1::ListRunsResponse all;
    all.mutable_runs()->Assign(runs.begin(), runs.end());
    is_about_one(arguments) ? print(arguments, runs.front()) : print(arguments, all);
    return;
  }
  for (const v1::Run& run : runs) {
    if (!shows_states || !is_about_one(arguments))
      std::cout << run.id() << (shows_states ? " " : "");
    std::cout << (shows_states ? v1::Run::State_Name(run.state()) : "") << "\n";
    if (shows_states) tell_error(run);
  }
}

}  // namespace

int list(const Arguments& arguments) {
  const bool sorts = !arguments.sort.empty() || arguments.reverse;
  Connection daemon;
  v1::ListRunsResponse found = listed(daemon, arguments, arguments.all || sorts);
  auto& runs = *found.mutable_runs();
  if (sorts) {
    std::stable_sort(runs.pointer_begin(), runs.pointer_end(),
                     [&](const v1::Run* a, const v1::Run* b) {
                       const auto one = sort_key(*a, arguments.sort);
                       const auto other = sort_key(*b, arguments.sort);
                       if (!one || !other) return one.has_value() && !other;
                       return arguments.reverse ? *other < *one : *one < *other;
                     });
  }
  warn(found);
  if (!arguments.all && runs.size() > kUsualRows) {
    std::cerr << fmt::format("these are the first {} of {}; `--all` shows the rest\n", kUsualRows,
                             runs.size());
    runs.DeleteSubrange(kUsualRows, runs.size() - kUsualRows);
  }
  return print(arguments, found);
}

int pause(const Arguments& arguments) {
  Connection daemon;
  const std::vector<v1::Run> asked = chosen_runs(daemon, arguments, v1::Run::pausing);
  std::vector<v1::Run> runs = ask_for_each(daemon, arguments, asked, &Stub::PauseRun);
  for (v1::Run& run : runs) run = follow(daemon, run.id());
  tell(arguments, runs, /*shows_states=*/true);
  return runs.size() < asked.size() || std::ranges::any_of(runs, exit_status) ? 1 : 0;
}

int cancel(const Arguments& arguments) {
  Connection daemon;
  const std::vector<v1::Run> asked = chosen_runs(daemon, arguments, v1::Run::paused);
  const std::vector<v1::Run> runs = ask_for_each(daemon, arguments, asked, &Stub::CancelRun);
  tell(arguments, runs, /*shows_states=*/true);
  return runs.size() < asked.size() ? 1 : 0;
}

int remove(const Arguments& arguments) {
  Connection daemon;
  const std::vector<v1::Run> asked = chosen_runs(daemon, arguments, v1::Run::State_MAX);
  for (const v1::Run& run : asked) {
    if (run.state() >= v1::Run::paused || is_about_one(arguments)) continue;
    fail(ErrorKind::kRefused, "run {} is {}, so none was deleted; cancel it first", run.id(),
         v1::Run::State_Name(run.state()));
  }
  const std::vector<v1::Run> runs = ask_for_each(daemon, arguments, asked, &Stub::DeleteRun);
  tell(arguments, runs, /*shows_states=*/false);
  return runs.size() < asked.size() ? 1 : 0;
}

}  // namespace muond::commands
