#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "client/printing.h"
#include "client/requests.h"
#include "core/base/wording.h"

namespace muond::commands {
namespace {

using Rows = std::vector<std::vector<std::string>>;
using Sample = v1::Explanation::Sample;

std::string findings_of(const v1::Explanation& found) {
  if (found.findings().empty())
    return found.notes().empty() ? "nothing looks wrong\n" : "the metrics show no fault\n";
  std::vector<std::string> parts;
  for (const v1::Explanation::Finding& finding : found.findings()) {
    parts.push_back(fmt::format("{}, at step {}\n", finding.cause(), finding.step()) +
                    table({{"evidence", finding.evidence()},
                           {"key", finding.key()},
                           {"advice", finding.advice()}},
                          "  "));
  }
  return fmt::format("{}", fmt::join(parts, "\n"));
}

std::string place_of(const Sample& sample) {
  std::vector<std::string> parts;
  if (!sample.source().empty()) parts.push_back(sample.source());
  if (!sample.file().empty())
    parts.push_back(sample.file() + (sample.has_line() ? fmt::format(":{}", sample.line()) : ""));
  if (sample.has_offset()) parts.push_back(fmt::format("offset {}", sample.offset()));
  if (sample.has_stream()) parts.push_back(fmt::format("stream {}", sample.stream()));
  if (sample.has_index()) parts.push_back(fmt::format("sample {}", sample.index()));
  return printable(fmt::format("{}", fmt::join(parts, ", ")));
}

std::string loss_text(bool is_finite, double loss) {
  return is_finite ? fmt::format("{:.6g}", loss) : "not finite";
}

std::string samples_of(const v1::Explanation& found, bool is_whole) {
  constexpr std::size_t kShownBytes = 240;
  std::vector<Sample> samples(found.samples().begin(), found.samples().end());
  std::ranges::stable_sort(samples, std::greater(), [](const Sample& sample) {
    return sample.targets() > 0 && !sample.has_loss() ? HUGE_VAL : sample.loss();
  });
  std::string text;
  for (const Sample& sample : samples) {
    text += "\n" + place_of(sample);
    if (sample.targets() > 0) {
      text += fmt::format(": loss {} over {}", loss_text(sample.has_loss(), sample.loss()),
                          counted(std::llround(sample.targets()), "target"));
    }
    const bool is_cut = !is_whole && sample.text().size() > kShownBytes;
    text += "\n" + printable_lines(is_cut ? as_utf8(sample.text().substr(0, kShownBytes)) + " [...]"
                                          : sample.text());
  }
  return text;
}

std::string parameters_of(std::string_view title,
                          const google::protobuf::RepeatedPtrField<v1::ParameterStats>& all) {
  Rows rows{{"NAME", "ROUTE", "GRADIENT_RMS", "UPDATE_RMS", "UPDATE/WEIGHT"}};
  for (const v1::ParameterStats& row : all) {
    rows.push_back({row.name(), row.route(), fmt::format("{:.3g}", row.gradient_rms()),
                    fmt::format("{:.3g}", row.update_rms()),
                    fmt::format("{:.3g}", row.update_ratio())});
  }
  return all.empty() ? "" : fmt::format("\n{}:\n{}", title, table(rows, "  "));
}

std::string step_report(const v1::Explanation& found, bool is_whole) {
  Rows rows{{"step", std::to_string(found.step())},
            {"samples", std::to_string(found.samples_size())}};
  if (found.has_logged_loss())
    rows.push_back({"logged loss", loss_text(true, found.logged_loss())});
  const v1::Explanation::Recomputed& again = found.recomputed();
  if (found.has_recomputed()) {
    rows.push_back({"recomputed", loss_text(again.has_loss(), again.loss()) +
                                      (again.matches() ? ", the same bits" : ", which differs")});
  }
  return table(rows) + parameters_of("largest gradients", again.largest_gradients()) +
         parameters_of("largest updates", again.largest_updates()) + samples_of(found, is_whole);
}

void announce(const v1::Explanation& coming) {
  const v1::Explanation::Recomputed& work = coming.recomputed();
  std::cerr << fmt::format(
      "recomputing {} from {}, which takes about {} once the model is loaded\n",
      counted(coming.step() - work.from_step(), "step"),
      work.from_step() == 0 ? "the start" : fmt::format("the checkpoint of {}", work.from_step()),
      duration_text(std::ceil(work.expected_seconds())));
}

}  // namespace

int explain(const Arguments& arguments) {
  auto request = about<v1::ExplainRunRequest>(arguments.run);
  if (arguments.step) request.set_step(*arguments.step);
  request.set_recompute(arguments.recompute);
  v1::Explanation found;
  {
    Connection daemon;
    const PreparationLine line;
    daemon.stream(&Stub::ExplainRun, request, [&](const v1::Explanation& message) {
      found = message;
      if (found.has_recomputed() && found.samples().empty()) announce(found);
    });
  }
  if (arguments.json) {
    print_json(to_json(found, 2));
  } else {
    std::cout << (found.has_step() ? step_report(found, arguments.all) : findings_of(found));
  }
  std::cout << std::flush;
  for (const std::string& note : found.notes()) std::cerr << "note: " + printable(note) + "\n";
  return 0;
}

}  // namespace muond::commands
