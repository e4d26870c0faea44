#include "server/runs/tools/sweep_ranking.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/base/fail.h"
#include "server/schema/scalars.h"

namespace muond {
namespace {

using Candidate = v1::Sweep::Candidate;

// Oldest first. A fork is no run of the sweep, whatever its label.
std::vector<v1::Run> runs_of(const std::string& id, const Supervisor& supervisor) {
  v1::ListRunsRequest request;
  request.set_page_size(INT32_MAX);
  (*request.mutable_labels())[kSweepLabel] = id;
  std::vector<v1::Run> runs;
  do {
    const v1::ListRunsResponse page = supervisor.list(request);
    std::ranges::copy_if(page.runs(), std::back_inserter(runs),
                         [](const v1::Run& run) { return !run.has_forked_from(); });
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  std::ranges::reverse(runs);
  return runs;
}

// What a sweep's runs are ranked by.
class Measure {
 public:
  explicit Measure(const std::vector<v1::Run>& runs) {
    const auto chooses =
        std::ranges::find_if(runs, [](const v1::Run& run) { return run.best().is_result(); });
    if (chooses != runs.end()) goal_ = chooses->best();
    const bool by_validation = std::ranges::any_of(runs, &v1::Run::has_val_loss);
    name_ = by_validation ? "val_loss" : "loss";
    if (goal_) name_ = goal_->metric();
  }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] double cost(double value) const {
    return goal_ && goal_->goal() == "max" ? -value : value;
  }

  [[nodiscard]] std::optional<double> of(const v1::Run& run) const {
    if (run.state() != v1::Run::succeeded) return std::nullopt;
    if (goal_)
      return run.best().metric() == name_ ? std::optional(run.best().score()) : std::nullopt;
    if (!run.has_loss() || run.has_val_loss() != (name_ == "val_loss")) return std::nullopt;
    return run.has_val_loss() ? run.val_loss() : run.loss();
  }

 private:
  std::optional<v1::Standing> goal_;
  std::string name_;
};

Candidate judge(const std::vector<v1::Run>& runs, const Measure& measure) {
  Candidate candidate;
  *candidate.mutable_settings() = runs.front().sweep().settings();
  std::vector<double> losses;
  for (const v1::Run& run : runs) {
    candidate.add_runs(run.id());
    if (const std::optional<double> value = measure.of(run)) losses.push_back(*value);
  }
  const bool is_whole = losses.size() == runs.size();
  candidate.set_state(is_whole ? "finished" : "unfinished");
  if (std::ranges::any_of(runs, &v1::Run::diverged)) candidate.set_state("diverged");
  if (!is_whole) return candidate;
  const auto count = static_cast<double>(losses.size());
  const double mean = std::reduce(losses.begin(), losses.end()) / count;
  candidate.set_mean(mean);
  double squares = 0;
  for (const double loss : losses) squares += (loss - mean) * (loss - mean);
  if (count > 1) candidate.set_spread(std::sqrt(squares / (count - 1)));
  return candidate;
}

// A number is at an edge if it is in the outer tenth of those that were tried.
void note_edges(v1::Sweep& sweep) {
  const Candidate& best = sweep.ranking(0);
  if (best.state() != "finished") return;
  for (const std::string& setting : best.settings()) {
    const std::string start = setting.substr(0, setting.find('=') + 1);
    const std::optional<double> number = parse_number(setting.substr(start.size()));
    std::set<double> tried;
    for (const Candidate& other : sweep.ranking()) {
      for (const std::string& given : other.settings()) {
        const auto value =
            given.starts_with(start) ? parse_number(given.substr(start.size())) : std::nullopt;
        if (value) tried.insert(*value);
      }
    }
    if (!number || tried.size() < 2 || start == "training.seed=" || start.starts_with("resources."))
      continue;
    const std::int64_t below = std::distance(tried.begin(), tried.find(*number));
    const std::int64_t above = std::ssize(tried) - 1 - below;
    // No setting that is worth a sweep goes below 0.
    if (10 * std::min(below, above) >= std::ssize(tried) || *number == 0) continue;
    sweep.add_notes(fmt::format("the best has {}, at the {} edge of {} to {}; try {} values too",
                                setting, below < above ? "lower" : "upper", *tried.begin(),
                                *tried.rbegin(), below < above ? "lower" : "higher"));
  }
}

}  // namespace

bool is_a_sweep(const std::string& id, const Supervisor& supervisor) {
  return std::ranges::any_of(runs_of(id, supervisor), &v1::Run::has_sweep);
}

v1::Sweep rank_sweep(const std::string& id, const Supervisor& supervisor) {
  const std::vector<v1::Run> runs = runs_of(id, supervisor);
  if (runs.empty()) {
    fail(ErrorKind::kNotFound, "there is no sweep {:.100}; `muonctl inspect` shows a run's sweep",
         id);
  }
  // A run that has only the label stands alone.
  std::map<std::pair<int, std::string>, std::vector<v1::Run>> by_candidate;
  for (const v1::Run& run : runs)
    by_candidate[{run.sweep().candidate(), run.sweep().id() == id ? "" : run.id()}].push_back(run);

  const Measure measure(runs);
  std::vector<Candidate> ranking;
  ranking.reserve(by_candidate.size());
  for (const auto& [place, number] : by_candidate) ranking.push_back(judge(number, measure));
  std::ranges::stable_sort(ranking, {}, [&](const Candidate& candidate) {
    return std::pair(candidate.state() == "diverged",
                     candidate.has_mean() ? measure.cost(candidate.mean()) : HUGE_VAL);
  });
  v1::Sweep sweep;
  sweep.set_id(id);
  sweep.set_measure(measure.name());
  sweep.mutable_ranking()->Assign(ranking.begin(), ranking.end());
  note_edges(sweep);
  return sweep;
}

}  // namespace muond
