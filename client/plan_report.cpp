#include "client/plan_report.h"

#include <absl/strings/str_split.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "client/text.h"
#include "core/base/wording.h"

namespace muond {
namespace {

using Rows = std::vector<std::vector<std::string>>;

std::string conversations_text(const v1::Plan& plan) {
  if (plan.conversations().empty()) return "";
  Rows rows{
      {"DATA", "CONVERSATIONS", "SEQUENCES", "UNUSED", "TOKENS", "TARGETS", "CUT", "DROPPED"}};
  for (const v1::ConversationsPlan& source : plan.conversations()) {
    rows.push_back({source.source(), std::to_string(source.conversations()),
                    std::to_string(source.sequences()),
                    fmt::format("{:.1f}%", 100 * source.unused()), std::to_string(source.tokens()),
                    std::to_string(source.targets()), std::to_string(source.cut()),
                    std::to_string(source.dropped())});
  }
  std::string sample;
  bool is_open = false;
  for (const v1::ConversationsPlan::Part& part : plan.conversations(0).sample()) {
    if (part.is_target() != std::exchange(is_open, part.is_target())) sample += is_open ? "«" : "»";
    sample += part.text();
  }
  return fmt::format("{}\nthe first conversation, with its «targets»:\n{}\n", table(rows),
                     printable_lines(is_open ? sample + "»" : sample));
}

std::string matrices_text(const v1::ParameterPlan& parameter) {
  std::vector<std::string> parts;
  for (const v1::MatrixPlan& matrix : parameter.matrices()) {
    parts.push_back(fmt::format("{}{}x{} scale {:.4g} ({})",
                                matrix.count() > 1 ? fmt::format("{} of ", matrix.count()) : "",
                                matrix.rows(), matrix.cols(), matrix.scale(), matrix.method()));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

bool is_index(const std::string& part) {
  return !part.empty() && part.size() < 10 &&
         part.find_first_not_of("0123456789") == std::string::npos;
}

// "{0..3,7}", as a shell would write it, or a lone number.
std::string braced(const std::set<int>& numbers) {
  if (numbers.size() == 1) return std::to_string(*numbers.begin());
  std::vector<std::string> runs;
  for (int first = 0; const int number : numbers) {
    if (!numbers.contains(number - 1)) first = number;
    if (numbers.contains(number + 1)) continue;
    runs.push_back(first == number ? std::to_string(first) : fmt::format("{}..{}", first, number));
  }
  return fmt::format("{{{}}}", fmt::join(runs, ","));
}

std::string share_text(const v1::Plan& plan) {
  if (!plan.has_newton_schulz_share()) return "";
  const double share = plan.newton_schulz_share();
  const std::string text = fmt::format("Newton-Schulz is {:.0f}% of a step's matmuls", 100 * share);
  if (share <= 0.5) return text + "\n";
  const v1::Job& job = plan.job();
  return fmt::format(
      "{}, which is less with a larger training.batch_size{}{}\n", text,
      job.training().muon().fraction() < 1 ? "" : ", or training.muon.fraction: 0.25",
      job.model().has_lora() || !job.model().has_from() ? "" : ", or model.lora");
}

}  // namespace

v1::Plan with_layers_folded(v1::Plan plan) {
  struct Fold {
    v1::ParameterPlan first;
    // By part of the name, the numbers that stand there.
    std::map<std::size_t, std::set<int>> numbers;
  };
  std::vector<Fold> folds;
  std::map<std::string, std::size_t> places;
  for (const v1::ParameterPlan& parameter : plan.parameters()) {
    const std::vector<std::string> parts = absl::StrSplit(parameter.name(), '.');
    v1::ParameterPlan likeness = parameter;
    likeness.clear_name();
    for (const std::string& part : parts)
      likeness.mutable_name()->append(is_index(part) ? "" : part).append(".");
    const auto [place, is_new] = places.emplace(likeness.SerializeAsString(), folds.size());
    if (is_new) folds.push_back({parameter});
    for (std::size_t index = 0; index < parts.size(); ++index) {
      if (is_index(parts[index]))
        folds[place->second].numbers[index].insert(std::stoi(parts[index]));
    }
  }
  plan.clear_parameters();
  for (const Fold& fold : folds) {
    std::vector<std::string> parts = absl::StrSplit(fold.first.name(), '.');
    for (const auto& [index, numbers] : fold.numbers) parts[index] = braced(numbers);
    (*plan.add_parameters() = fold.first).set_name(fmt::format("{}", fmt::join(parts, ".")));
  }
  return plan;
}

std::string report(const v1::Plan& plan) {
  Rows parameters{{"PARAMETER", "SHAPE", "ROUTE", "RATE", "DECAY", "REASON", "MATRICES"}};
  for (const v1::ParameterPlan& parameter : plan.parameters()) {
    const std::string aliases = fmt::format(" (also {})", fmt::join(parameter.aliases(), ", "));
    const bool trains = parameter.route() != "frozen";
    parameters.push_back({parameter.name() + (parameter.aliases().empty() ? "" : aliases),
                          fmt::format("[{}]", fmt::join(parameter.shape(), ", ")),
                          parameter.route(),
                          trains ? fmt::format("x{:g}", parameter.lr_scale()) : "",
                          trains ? fmt::format("{:g}", parameter.weight_decay()) : "",
                          parameter.reason(), matrices_text(parameter)});
  }
  Rows ranks{{"RANK", "HOST", "MEMORY", "STATE", "LANES", "MATRICES", "NEWTON-SCHULZ/STEP",
              "SENT/STEP", "WITHIN HOST", "BETWEEN HOSTS"}};
  for (const v1::RankPlan& rank : plan.ranks()) {
    const auto bytes = [](std::int64_t count) {
      return with_prefix(static_cast<double>(count)) + "B";
    };
    const std::int64_t away = rank.sent_between_hosts_bytes();
    ranks.push_back({std::to_string(rank.rank()), std::to_string(rank.host()),
                     bytes(rank.memory_bytes()), bytes(rank.state_bytes()),
                     std::to_string(rank.lanes()), std::to_string(rank.matrices()),
                     with_prefix(rank.newton_schulz_flops()) + "FLOP", bytes(rank.sent_bytes()),
                     bytes(rank.sent_bytes() - away), bytes(away)});
  }
  std::string notes;
  for (const std::string& note : plan.notes()) notes += fmt::format("note: {}\n", printable(note));
  const bool keeps_sums =
      plan.ranks_size() > 1 && plan.job().training().lanes() > plan.ranks_size();
  const std::string sums =
      keeps_sums ? fmt::format("with resources.partial_sums: {}\n", plan.placement().partial_sums())
                 : "";
  const std::string suggestion = plan.suggestion().empty() ? "" : plan.suggestion() + "\n";
  const std::string batches =
      plan.micro_batch_reason().empty()
          ? ""
          : fmt::format("{} at a time, since {}\n",
                        counted(plan.job().training().micro_batch_size(), "sample"),
                        printable(plan.micro_batch_reason()));
  return fmt::format("{}{}{}\n{}{}\n{}{} on device {}, for {}\n", notes, notes.empty() ? "" : "\n",
                     table(parameters), table(ranks), sums + suggestion + share_text(plan),
                     conversations_text(plan) + batches,
                     counted(plan.parameter_count(), "parameter"), plan.job().resources().device(),
                     counted(plan.job().training().steps(), "step"));
}

}  // namespace muond
