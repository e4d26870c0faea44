#include <fmt/format.h>

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "client/printing.h"
#include "client/requests.h"
#include "client/text.h"
#include "core/base/wording.h"

namespace muond::commands {
namespace {

using Json = nlohmann::ordered_json;

// The first step that both runs have taken, and in which their loss or gradient norm differs.
std::optional<std::int64_t> first_difference(Connection& daemon, const v1::Run& a,
                                             const v1::Run& b) {
  constexpr std::int64_t kRows = 5000;
  for (std::int64_t after = std::max(a.forked_from().step(), b.forked_from().step());;
       after += kRows) {
    const auto ours = rows_after(daemon, a.id(), after, kRows);
    const auto theirs = rows_after(daemon, b.id(), after, kRows);
    const auto [one, other] = std::ranges::mismatch(ours, theirs, [](const auto& x, const auto& y) {
      return x.loss() == y.loss() && x.grad_norm() == y.grad_norm();
    });
    if (one != ours.end() && other != theirs.end()) return one->step();
    if (one - ours.begin() < kRows) return std::nullopt;
  }
}

// By key, each run's value.
std::map<std::string, std::vector<std::string>> differing_settings(
    const std::vector<v1::Run>& runs, const v1::Job& (v1::Run::*job_of_run)() const) {
  std::map<std::string, std::vector<std::string>> settings;
  for (std::size_t index = 0; index < runs.size(); ++index) {
    for (const std::vector<std::string>& row : settings_of((runs[index].*job_of_run)())) {
      settings.try_emplace(row[0], runs.size(), "-").first->second[index] = row[1];
    }
  }
  std::erase_if(settings, [](const auto& entry) {
    return std::ranges::count(entry.second, entry.second.front()) == std::ssize(entry.second);
  });
  return settings;
}

}  // namespace

int compare(const Arguments& arguments) {
  Connection daemon;
  std::vector<v1::Run> runs;
  Json results = Json::array();
  for (const std::string& id : arguments.runs) {
    const v1::Run& run = runs.emplace_back(daemon.call(&Stub::GetRun, about(id)));
    const Json whole = Json::parse(to_json(run));
    Json& result = results.emplace_back();
    for (const char* key :
         {"id", "state", "step", "loss", "val_loss", "tokens_per_second", "fingerprint"})
      result[key] = whole[key];
    result["scalars"] = whole["scalars"];
    const auto step = runs.size() > 1 ? first_difference(daemon, runs.front(), run) : std::nullopt;
    // A fork has no rows of its own before its start.
    const std::int64_t first =
        std::max(runs.front().forked_from().step(), run.forked_from().step());
    result["steps_in_common"] =
        std::max<std::int64_t>(0, std::min(runs.front().step(), run.step()) - first);
    result["parts_at_step"] = step ? Json(*step) : Json();
  }
  const auto settings = differing_settings(runs, &v1::Run::job);
  const auto written = differing_settings(runs, &v1::Run::written_job);
  if (arguments.json) {
    print_json(Json{{"runs", results}, {"settings", settings}, {"written", written}}.dump(2));
    return 0;
  }

  // In a table, each scalar that any of the runs logged has a row.
  for (const v1::Run& run : runs) {
    for (const auto& [name, value] :
         std::map<std::string, double>(run.scalars().begin(), run.scalars().end())) {
      for (Json& result : results) result.emplace(name, result["scalars"].value(name, Json()));
    }
  }
  results.front().erase("scalars");
  std::vector<std::vector<std::string>> rows;
  for (const auto& entry : results.front().items()) {
    std::vector<std::string>& row = rows.emplace_back(1, entry.key());
    for (const Json& result : results) {
      const Json& value = result[entry.key()];
      if (value.is_number_float()) {
        row.push_back(fmt::format("{:.6g}", value.get<double>()));
      } else {
        row.push_back(value.is_string() ? value.get<std::string>()
                      : value.is_null() ? "-"
                                        : value.dump());
      }
    }
  }
  // What the users set comes first, under the ids, and what follows from that comes last.
  std::vector<std::vector<std::string>> leading;
  std::vector<std::vector<std::string>> following;
  const auto add = [](auto& to, const std::string& key, const std::vector<std::string>& values) {
    std::vector<std::string>& row = to.emplace_back(values);
    row.insert(row.begin(), key);
  };
  for (const auto& [key, values] : written) {
    if (!settings.contains(key)) continue;
    add(leading, key, settings.at(key));
  }
  for (const auto& [key, values] : settings) {
    if (!written.contains(key)) add(following, key, values);
  }
  if (!leading.empty()) leading.emplace_back();
  rows.insert(rows.begin() + 1, leading.begin(), leading.end());
  if (arguments.all || leading.empty()) {
    rows.emplace_back();
    rows.insert(rows.end(), following.begin(), following.end());
  }
  std::cout << table(rows) << (settings.empty() ? "their settings are the same\n" : "");
  if (!arguments.all && !leading.empty() && !following.empty()) {
    std::cout << fmt::format("\n`--all` also shows {} that no user wrote\n",
                             counted(std::ssize(following), "differing setting"));
  }
  return 0;
}

}  // namespace muond::commands
