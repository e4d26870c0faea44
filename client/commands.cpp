#include "client/commands.h"

#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "client/plan_report.h"
#include "client/printing.h"
#include "client/requests.h"
#include "client/text.h"
#include "common/formats/json.h"
#include "common/formats/text_file.h"
#include "core/base/fail.h"
#include "core/base/stopwatch.h"
#include "core/base/wording.h"

namespace muond::commands {
namespace {

// Prints the run's id and, with --wait, follows the run. Submit, resume and fork all end with this.
int announce(Connection& daemon, const Arguments& arguments, const v1::Run& run) {
  if (!arguments.json) std::cout << run.id() << "\n" << std::flush;
  const v1::Run last = arguments.wait ? follow_with_bar(daemon, run.id()) : run;
  if (arguments.json) print(arguments, last);
  return arguments.wait ? exit_status(last) : 0;
}

}  // namespace

int submit(const Arguments& arguments) {
  v1::SubmitRunRequest request;
  *request.mutable_job() = job_of(arguments);
  request.set_request_id(request_id_of(arguments));
  if (arguments.until) request.set_until_step(*arguments.until);
  Connection daemon;
  const v1::Run run = call_showing_progress(daemon, &Stub::SubmitRun, request);
  if (!arguments.wait) warn(run);
  return announce(daemon, arguments, run);
}

int resume(const Arguments& arguments) {
  auto request = about<v1::ResumeRunRequest>(arguments.run);
  *request.mutable_overrides() = overrides_of(arguments);
  if (arguments.until) request.set_until_step(*arguments.until);
  Connection daemon;
  return announce(daemon, arguments, call_showing_progress(daemon, &Stub::ResumeRun, request));
}

int fork(const Arguments& arguments) {
  auto request = about<v1::ForkRunRequest>(arguments.run);
  *request.mutable_overrides() = overrides_of(arguments);
  request.set_request_id(request_id_of(arguments));
  if (arguments.until) request.set_until_step(*arguments.until);
  Connection daemon;
  if (const auto step = step_of(daemon, arguments)) request.set_step(*step);
  const v1::Run run = call_showing_progress(daemon, &Stub::ForkRun, request);
  if (run.has_forked_from()) {
    std::cerr << fmt::format("forked {} at step {}\n", run.forked_from().run(),
                             run.forked_from().step());
  }
  for (const std::string& line : run.forked_from().kept())
    std::cerr << "  " + printable(line) + "\n";
  if (!arguments.wait) warn(run);
  return announce(daemon, arguments, run);
}

int checkpoint(const Arguments& arguments) {
  return print(arguments, Connection().call(&Stub::CheckpointRun, about(arguments.run)));
}

int wait(const Arguments& arguments) {
  Connection daemon;
  const v1::Run run = follow(daemon, arguments.run);
  if (arguments.json) {
    print(arguments, run);
  } else {
    std::cout << v1::Run::State_Name(run.state()) << "\n";
    tell_error(run);
  }
  return exit_status(run);
}

int watch(const Arguments& arguments) {
  Connection daemon;
  if (!arguments.json) return exit_status(follow_with_bar(daemon, arguments.run));
  return exit_status(follow(daemon, arguments.run, [](const v1::Run& run) {
    print_json(to_json(run));
    std::cout << std::flush;
  }));
}

int plan(const Arguments& arguments) {
  v1::JobSource source = job_of(arguments);
  if (arguments.ranks_per_host < 0 || arguments.ranks_per_host > INT32_MAX)
    fail(ErrorKind::kInvalid, "--ranks-per-host takes a count of ranks");
  source.set_ranks_per_host(static_cast<int>(arguments.ranks_per_host));
  Connection daemon;
  const v1::Plan found = call_showing_progress(daemon, &Stub::PlanJob, source);
  return print(arguments, arguments.json || arguments.all ? found : with_layers_folded(found));
}

int inspect(const Arguments& arguments) {
  return print(arguments, Connection().call(&Stub::GetRun, about(arguments.run)));
}

int metrics(const Arguments& arguments) {
  Connection daemon;
  const v1::Run run = daemon.call(&Stub::GetRun, about(arguments.run));
  auto request = about<v1::ReadMetricsRequest>(run.id());
  request.set_after_step(arguments.after);
  request.set_limit(arguments.limit);
  if (arguments.samples) {
    daemon.stream(&Stub::ReadSamples, request, [&](const v1::TextSamples& row) {
      arguments.json ? print_json(to_json(row)) : void(std::cout << report(row));
      request.set_after_step(row.step());
    });
    return 0;
  }
  const bool csv = arguments.format == "csv";
  // Every row of a table has the same columns, and the run knows only the names since its last
  // restart.
  std::set<std::string> scalars;
  for (const auto& [name, value] : run.scalars()) scalars.insert(name);
  if (csv && !arguments.parameters && run.job().model().has_entry()) {
    daemon.stream(&Stub::ReadMetrics, request, [&](const v1::MetricsPage& page) {
      for (const v1::StepMetrics& row : page.rows()) {
        for (const auto& [name, value] : row.scalars()) scalars.insert(name);
      }
    });
  }
  request.set_follow(arguments.follow);
  if (csv)
    std::cout << (arguments.parameters ? csv_header(v1::ParameterStats())
                                       : csv_header(v1::StepMetrics(), scalars));
  if (arguments.parameters) {
    daemon.stream(&Stub::ReadParameterStats, request, [&](const v1::ParameterStats& row) {
      std::cout << (csv ? csv_row(row) : to_json(row) + "\n");
    });
    return 0;
  }
  bool is_whole = true;
  daemon.stream(&Stub::ReadMetrics, request, [&](const v1::MetricsPage& page) {
    for (const std::string& line : page.damaged())
      std::cerr << "muonctl: " + printable(line) + "\n";
    is_whole = is_whole && page.damaged().empty();
    for (const v1::StepMetrics& row : page.rows()) {
      std::cout << (csv ? csv_row(row, scalars) : to_json(row) + "\n");
      request.set_after_step(row.step());
      if (request.limit() > 1) request.set_limit(request.limit() - 1);
    }
    std::cout << std::flush;
  });
  return is_whole ? 0 : 1;
}

int logs(const Arguments& arguments) {
  auto request = about<v1::ReadLogRequest>(arguments.run);
  request.set_follow(arguments.follow);
  std::string pending;
  const auto print_line = [&](std::size_t length) {
    const std::string line = as_utf8(pending.substr(0, length));
    std::cout << (arguments.json ? nlohmann::json{{"line", line}}.dump() : printable(line)) << "\n";
    pending.erase(0, length + 1);
  };
  Connection().stream(&Stub::ReadLog, request, [&](const v1::FileChunk& chunk) {
    request.set_offset(request.offset() + std::ssize(chunk.data()));
    pending += chunk.data();
    while (pending.find('\n') != std::string::npos) print_line(pending.find('\n'));
    std::cout << std::flush;
  });
  if (!pending.empty()) print_line(pending.size());
  return 0;
}

int verify(const Arguments& arguments) {
  const v1::VerifyRunResponse verified = Connection().call(&Stub::VerifyRun, about(arguments.run));
  print(arguments, verified);
  const auto is_good = [](const v1::Checkpoint& saved) { return saved.problem().empty(); };
  return std::ranges::all_of(verified.checkpoints(), is_good) ? 0 : 1;
}

int evaluate(const Arguments& arguments) {
  auto request = about<v1::EvaluateRunRequest>(arguments.run);
  *request.mutable_overrides() = overrides_of(arguments);
  request.set_ema(arguments.ema);
  Connection daemon;
  if (const auto step = step_of(daemon, arguments)) request.set_step(*step);
  const v1::Evaluation found = call_showing_progress(daemon, &Stub::EvaluateRun, request);
  for (const std::string& note : found.notes()) std::cerr << "note: " + printable(note) + "\n";
  print(arguments, found);
  return found.has_val_loss() || found.targets() == 0 ? 0 : 1;
}

int report_run(const Arguments& arguments) {
  auto request = about<v1::ReportRunRequest>(arguments.run);
  request.mutable_trackers()->Assign(arguments.trackers.begin(), arguments.trackers.end());
  Connection daemon;
  v1::Run run = daemon.call(&Stub::ReportRun, request);
  if (arguments.trackers.empty()) *request.mutable_trackers() = run.job().report_to();
  int status = 0;
  for (const std::string& name : request.trackers()) {
    v1::TrackerState state;
    // A live run is sent for as long as it trains, so its link is all that there is to wait for.
    const auto has_answered = [&] {
      const bool is_live = run.state() < v1::Run::paused;
      return !state.problem().empty() || !state.ending().empty() ||
             run.state() == v1::Run::queued || (is_live && !state.url().empty());
    };
    for (; !has_answered(); std::this_thread::sleep_for(std::chrono::milliseconds(200))) {
      run = daemon.call(&Stub::GetRun, about(run.id()));
      const auto found = std::ranges::find(run.trackers(), name, &v1::TrackerState::name);
      if (found == run.trackers().end()) break;
      state = *found;
    }
    if (!state.url().empty() && !arguments.json) std::cout << printable(state.url()) << "\n";
    if (state.problem().empty()) continue;
    std::cerr << fmt::format("muonctl: {} is behind, and the daemon goes on trying: {}\n", name,
                             printable(state.problem()));
    status = 1;
  }
  if (arguments.json) print(arguments, run);
  return status;
}

int status(const Arguments& arguments) {
  return print(arguments, Connection().call(&Stub::GetStatus, v1::GetStatusRequest()));
}

int dashboard(const Arguments& /*arguments*/) {
  std::cout << Connection().call(&Stub::GetStatus, v1::GetStatusRequest()).dashboard_url() << "\n";
  return 0;
}

int shutdown(const Arguments& /*arguments*/) {
  Connection daemon;
  if (daemon.home() != nullptr && !daemon.home()->is_served()) {
    std::cerr << "no daemon is running\n";
    return 0;
  }
  const v1::DaemonStatus last = daemon.call(&Stub::Shutdown, v1::ShutdownRequest());
  for (const Stopwatch waited;
       daemon.home() != nullptr && daemon.home()->is_served() && waited.seconds() < 5;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  for (const v1::Run& run : last.live_runs()) {
    std::cerr << fmt::format("run {} trains on, and the next daemon will adopt it\n", run.id());
  }
  return 0;
}

}  // namespace muond::commands
