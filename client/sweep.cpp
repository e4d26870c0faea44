#include <fmt/ranges.h>

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "client/requests.h"
#include "client/text.h"
#include "common/json.h"
#include "common/secrets.h"
#include "core/base/fail.h"
#include "core/base/wording.h"

namespace muond::commands {
namespace {

using Settings = std::vector<std::string>;

constexpr std::size_t kMostRuns = 1000;

struct Candidate {
  Settings settings;
  std::string resolved_job;
  std::vector<std::string> runs;
  // The mean over the runs; none unless all of them succeeded.
  std::optional<double> score;
};

// "KEY=A,[B,C]" gives "KEY=A" and "KEY=[B,C]".
Settings alternatives(const std::string& axis) {
  const std::size_t start = checked(axis, "--grid").find('=') + 1;
  if (start < 2) fail(ErrorKind::kInvalid, "--grid {}: write KEY=A,B,C", axis);
  Settings all{axis.substr(0, start)};
  int depth = 0;
  for (const char c : axis.substr(start)) {
    depth += static_cast<int>(c == '[' || c == '{') - static_cast<int>(c == ']' || c == '}');
    if (c == ',' && depth == 0) {
      all.push_back(axis.substr(0, start));
    } else {
      all.back() += c;
    }
  }
  return all;
}

std::vector<Settings> combinations(const std::vector<std::string>& grid, std::size_t seeds) {
  std::vector<Settings> all{{}};
  for (const std::string& axis : grid) {
    const Settings choices = alternatives(axis);
    if (all.size() * choices.size() * seeds > kMostRuns)
      fail(ErrorKind::kInvalid, "a sweep has at most {} runs", kMostRuns);
    for (const Settings& before : std::exchange(all, {})) {
      for (const std::string& choice : choices) all.emplace_back(before).push_back(choice);
    }
  }
  return all;
}

v1::JobSource with(v1::JobSource job, const Settings& settings) {
  for (const std::string& assignment : settings) job.mutable_overrides()->add_set(assignment);
  return job;
}

// Checks every combination before any is queued. Combinations that resolve to the same job, such as
// several Muon rates under `optimizer: adamw`, become one candidate with the settings that they
// share.
std::vector<Candidate> distinct_candidates(Connection& daemon, const v1::JobSource& job,
                                           const std::vector<Settings>& all) {
  std::vector<Candidate> candidates;
  for (const Settings& settings : all) {
    const std::string resolved =
        to_json(call_showing_progress(daemon, &Stub::PlanJob, with(job, settings)).job());
    const auto same = std::ranges::find(candidates, resolved, &Candidate::resolved_job);
    if (same == candidates.end()) {
      candidates.push_back({settings, resolved});
    } else {
      std::erase_if(same->settings,
                    [&](const std::string& own) { return std::ranges::count(settings, own) == 0; });
    }
  }
  return candidates;
}

// Returns the name of the metric that the scores come from.
std::string await_scores(Connection& daemon, std::vector<Candidate>& candidates) {
  std::string measure = "loss";
  for (Candidate& candidate : candidates) {
    candidate.score = 0;
    for (const std::string& id : candidate.runs) {
      std::cerr << printable(fmt::format("{}", fmt::join(candidate.settings, " "))) << "\n";
      const v1::Run run = follow_with_bar(daemon, id);
      if (run.has_val_loss()) measure = "val_loss";
      if (run.state() != v1::Run::succeeded || !run.has_loss()) candidate.score.reset();
      const double loss = run.has_val_loss() ? run.val_loss() : run.loss();
      if (candidate.score) *candidate.score += loss / static_cast<double>(candidate.runs.size());
    }
  }
  std::ranges::stable_sort(candidates, {},
                           [](const Candidate& own) { return own.score.value_or(HUGE_VAL); });
  return measure;
}

}  // namespace

int sweep(const Arguments& arguments) {
  if (arguments.grid.empty() && arguments.seeds.empty())
    fail(ErrorKind::kInvalid, "give --grid KEY=A,B,C or --seeds A,B,C");
  std::vector<Settings> seeds = combinations(
      arguments.seeds.empty() ? Settings() : Settings{"training.seed=" + arguments.seeds}, 1);
  const std::vector<Settings> all = combinations(arguments.grid, seeds.size());
  const std::string name = random_hex(4);
  const v1::JobSource job = with(job_of(arguments), {"labels.sweep=" + name});
  Connection daemon;
  if (seeds.size() > 1) std::ignore = distinct_candidates(daemon, with(job, all.front()), seeds);
  std::vector<Candidate> candidates = distinct_candidates(daemon, job, all);

  for (Candidate& candidate : candidates) {
    for (const Settings& seed : seeds) {
      v1::SubmitRunRequest request;
      *request.mutable_job() = with(with(job, candidate.settings), seed);
      request.set_request_id(request_id_of(arguments));
      try {
        candidate.runs.push_back(daemon.call(&Stub::SubmitRun, request).id());
      } catch (const Error& error) {
        fail(error.kind(),
             "{}; `muonctl list --label sweep={}` shows what the sweep had queued, which goes on",
             error.what(), name);
      }
      if (arguments.no_wait && !arguments.json) std::cout << candidate.runs.back() << "\n";
    }
  }
  std::cerr << fmt::format("queued {}; `muonctl list --label sweep={}` shows them\n",
                           counted(std::ssize(candidates) * std::ssize(seeds), "run"), name);
  const std::string measure = arguments.no_wait ? "loss" : await_scores(daemon, candidates);

  nlohmann::ordered_json ranking = nlohmann::json::array();
  std::vector<std::vector<std::string>> rows{{"RANK", measure, "SETTINGS", "RUNS"}};
  for (const Candidate& own : candidates) {
    ranking.push_back({{"settings", own.settings},
                       {measure, own.score ? nlohmann::json(*own.score) : nullptr},
                       {"runs", own.runs}});
    rows.push_back({std::to_string(rows.size()),
                    own.score ? fmt::format("{:.4f}", *own.score) : "unfinished",
                    fmt::format("{}", fmt::join(own.settings, " ")),
                    fmt::format("{}", fmt::join(own.runs, " "))});
  }
  if (arguments.json)
    std::cout << nlohmann::ordered_json{{"sweep", name}, {"ranking", ranking}}.dump(2) << "\n";
  if (arguments.no_wait) return 0;
  if (!arguments.json) std::cout << table(rows);
  return candidates.front().score ? 0 : 1;
}

}  // namespace muond::commands
