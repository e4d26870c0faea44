#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "client/printing.h"
#include "client/requests.h"
#include "core/base/wording.h"

namespace muond::commands {
namespace {

using Candidate = v1::Sweep::Candidate;

v1::Sweep get_sweep(Connection& daemon, const std::string& id) {
  v1::GetSweepRequest request;
  request.set_sweep(as_utf8(id));
  return daemon.call(&Stub::GetSweep, request);
}

std::string joined(const google::protobuf::RepeatedPtrField<std::string>& words) {
  return fmt::format("{}", fmt::join(words, " "));
}

v1::Sweep once_ended(Connection& daemon, const v1::Sweep& sweep) {
  for (const Candidate& candidate : sweep.ranking()) {
    for (const std::string& id : candidate.runs()) {
      std::cerr << printable(joined(candidate.settings())) << "\n";
      follow_with_bar(daemon, id);
    }
  }
  return get_sweep(daemon, sweep.id());
}

void print_as_json(const v1::Sweep& sweep) {
  auto all = nlohmann::ordered_json::parse(to_json(sweep));
  for (auto& row : all["ranking"]) {
    const auto mean = row["mean"];
    row[sweep.measure()] = mean;
  }
  all["sweep"] = sweep.id();
  print_json(all.dump(2));
}

// Returns the exit status.
int print_ranking(const Arguments& arguments, const v1::Sweep& sweep) {
  std::vector<std::vector<std::string>> rows{
      {"RANK", sweep.measure(), "SPREAD", "SETTINGS", "RUNS"}};
  for (const Candidate& candidate : sweep.ranking()) {
    rows.push_back({std::to_string(rows.size()),
                    candidate.state() == "finished" ? fmt::format("{:.4f}", candidate.mean())
                                                    : candidate.state(),
                    candidate.has_spread() ? fmt::format("{:.4f}", candidate.spread()) : "-",
                    joined(candidate.settings()), joined(candidate.runs())});
  }
  if (arguments.json) {
    print_as_json(sweep);
  } else {
    std::cout << table(rows) << std::flush;
    for (const std::string& note : sweep.notes()) std::cerr << "note: " + printable(note) + "\n";
  }
  return sweep.ranking(0).state() == "finished" ? 0 : 1;
}

}  // namespace

int sweep(const Arguments& arguments) {
  v1::StartSweepRequest request;
  *request.mutable_job() = job_of(arguments);
  for (const std::string& axis : arguments.grid) request.add_grid(checked(axis, "--grid"));
  for (const std::string& range : arguments.ranges) request.add_ranges(checked(range, "--range"));
  for (const std::string& range : arguments.log_ranges)
    request.add_log_ranges(checked(range, "--log-range"));
  request.set_draws(static_cast<int>(std::clamp<std::int64_t>(arguments.draws, -1, INT32_MAX)));
  request.set_draw_seed(arguments.draw_seed);
  request.set_seeds(checked(arguments.seeds, "--seeds"));
  request.set_request_id(request_id_of(arguments));
  Connection daemon;
  const v1::Sweep queued = call_showing_progress(daemon, &Stub::StartSweep, request);

  std::vector<std::string> ids;
  for (const Candidate& candidate : queued.ranking())
    ids.insert(ids.end(), candidate.runs().begin(), candidate.runs().end());
  std::cerr << fmt::format("queued {0} as sweep {1}; `muonctl rank {1}` ranks them\n",
                           counted(std::ssize(ids), "run"), queued.id());
  if (!arguments.no_wait) return print_ranking(arguments, once_ended(daemon, queued));
  if (arguments.json) {
    print_as_json(queued);
  } else {
    std::cout << fmt::format("{}\n", fmt::join(ids, "\n"));
  }
  return 0;
}

int rank(const Arguments& arguments) {
  Connection daemon;
  const v1::Sweep now = get_sweep(daemon, arguments.sweep);
  return print_ranking(arguments, arguments.wait ? once_ended(daemon, now) : now);
}

}  // namespace muond::commands
