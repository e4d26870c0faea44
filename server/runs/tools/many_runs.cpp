#include "server/runs/tools/many_runs.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

#include "common/formats/run_words.h"
#include "common/judging/goal.h"
#include "core/base/fail.h"
#include "server/runs/store/run_state.h"
#include "server/schema/scalars.h"

namespace muond {
namespace {

// Every page of them, the newest first.
v1::ListRunsResponse all_that_match(const Supervisor& supervisor, v1::ListRunsRequest request) {
  request.set_page_size(kLargestPage);
  request.clear_page_token();
  v1::ListRunsResponse all = supervisor.list(request);
  while (!all.next_page_token().empty()) {
    request.set_page_token(all.next_page_token());
    all.clear_next_page_token();
    all.MergeFrom(supervisor.list(request));
  }
  return all;
}

// Nothing for a run that lacks the value.
std::optional<double> number_of(const v1::Run& run, const std::string& key) {
  if (key == "state") return run.state();
  if (key == "step") return run.step();
  if (key == "created_at")
    return static_cast<double>(run.created_at().seconds()) + 1e-9 * run.created_at().nanos();
  if (key == "best") return run.has_best() ? std::optional(cost_of(run.best())) : std::nullopt;
  const auto* field = v1::Run::descriptor()->FindFieldByName(key);
  if (field == nullptr) {
    if (run.best().metric() == key) return cost_of(run.best());
    const auto found = run.scalars().find(key);
    return found == run.scalars().end() ? std::nullopt : std::optional(found->second);
  }
  if (!v1::Run::GetReflection()->HasField(run, field)) return std::nullopt;
  const double number = v1::Run::GetReflection()->GetDouble(run, field);
  return std::isnan(number) ? std::nullopt : std::optional(number);
}

bool comes_first(const v1::Run& one, const v1::Run& other, const std::string& key, bool reverse) {
  if (key == "id") return reverse ? other.id() < one.id() : one.id() < other.id();
  if (key == "name") {
    // Digits count as numbers, so run-2 comes before run-10.
    const int order = ::strverscmp(one.name().c_str(), other.name().c_str());
    return reverse ? order > 0 : order < 0;
  }
  const std::optional<double> first = number_of(one, key);
  const std::optional<double> second = number_of(other, key);
  if (!first || !second) return first && !second;
  return reverse ? *second < *first : *first < *second;
}

// The request's runs, without those past the state `last` where it leaves them out.
std::vector<v1::Run> chosen_runs(const Supervisor& supervisor, const v1::RunsRequest& request,
                                 v1::Run::State last) {
  if (!request.runs().empty() && !request.labels().empty())
    fail(ErrorKind::kInvalid, "give runs or labels, and not both");
  std::vector<v1::Run> runs;
  std::set<std::string> ids;
  for (const std::string& name : request.runs()) {
    v1::Run run = supervisor.get(name).run();
    if (ids.insert(run.id()).second) runs.push_back(std::move(run));
  }
  if (!request.labels().empty()) {
    v1::ListRunsRequest listing;
    *listing.mutable_labels() = request.labels();
    const v1::ListRunsResponse labelled = all_that_match(supervisor, listing);
    runs.assign(labelled.runs().begin(), labelled.runs().end());
    std::set<std::string> labels;
    for (const auto& [name, value] : request.labels())
      labels.insert(fmt::format("{}={}", name, value));
    if (runs.empty() && !request.skips_settled())
      fail(ErrorKind::kNotFound, "no run has the labels {}", fmt::join(labels, " and "));
  }
  if (request.skips_settled() || !request.labels().empty())
    std::erase_if(runs, [&](const v1::Run& run) { return run.state() > last; });
  // Waiting runs go first, or each would start in the slots of the one before it.
  std::ranges::stable_sort(runs, {}, &v1::Run::state);
  return runs;
}

// One that is refused does not hold up the others.
v1::RunsResponse for_each(const std::vector<v1::Run>& runs, Supervisor& supervisor,
                          v1::Run (Supervisor::*change)(const std::string&)) {
  v1::RunsResponse response;
  for (const v1::Run& run : runs) {
    try {
      v1::Run changed = std::invoke(change, supervisor, run.id());
      changed.clear_job();
      *response.add_runs() = std::move(changed);
    } catch (const Error& error) {
      response.add_refusals(error.what());
    }
  }
  return response;
}

}  // namespace

v1::ListRunsResponse list_runs(const Supervisor& supervisor, const v1::ListRunsRequest& request) {
  const std::string& key = request.sort();
  if (key.empty() && !request.reverse()) return supervisor.list(request);
  if (!key.empty() && std::ranges::count(kRunOrders, key) == 0 && !key.starts_with("val_")) {
    fail(ErrorKind::kInvalid, "sort takes one of {}, or a val_ scalar, not {:.100}",
         fmt::join(kRunOrders, ", "), key);
  }
  // The store cannot sort by a live run's figures, so each page sorts all the runs that match. Its
  // token is the number of runs before it.
  const std::optional<std::int64_t> skipped =
      request.page_token().empty() ? 0 : parse_integer(request.page_token());
  if (!skipped || *skipped < 0)
    fail(ErrorKind::kInvalid, "page_token is not one that ListRuns returned");

  v1::ListRunsResponse page = all_that_match(supervisor, request);
  auto& runs = *page.mutable_runs();
  if (key.empty()) {
    std::reverse(runs.pointer_begin(), runs.pointer_end());
  } else {
    std::stable_sort(runs.pointer_begin(), runs.pointer_end(),
                     [&](const v1::Run* one, const v1::Run* other) {
                       return comes_first(*one, *other, key, request.reverse());
                     });
  }
  runs.DeleteSubrange(0, static_cast<int>(std::min<std::int64_t>(*skipped, runs.size())));
  if (const int size = page_size_of(request); runs.size() > size) {
    runs.DeleteSubrange(size, runs.size() - size);
    page.set_next_page_token(std::to_string(*skipped + size));
  }
  if (*skipped > 0) page.clear_warnings();
  return page;
}

v1::RunsResponse pause_runs(Supervisor& supervisor, const v1::RunsRequest& request) {
  return for_each(chosen_runs(supervisor, request, v1::Run::pausing), supervisor,
                  &Supervisor::pause);
}

v1::RunsResponse cancel_runs(Supervisor& supervisor, const v1::RunsRequest& request) {
  return for_each(chosen_runs(supervisor, request, v1::Run::paused), supervisor,
                  &Supervisor::cancel);
}

v1::RunsResponse delete_runs(Supervisor& supervisor, const v1::RunsRequest& request) {
  const std::vector<v1::Run> runs = chosen_runs(supervisor, request, v1::Run::State_MAX);
  for (const v1::Run& run : runs) {
    if (!is_live(run.state())) continue;
    fail(ErrorKind::kRefused, "run {} is {}, so none was deleted; cancel it first", run.id(),
         v1::Run::State_Name(run.state()));
  }
  return for_each(runs, supervisor, &Supervisor::remove);
}

}  // namespace muond
