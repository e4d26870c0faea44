#include "common/formats/metrics_file.h"

#include <fcntl.h>
#include <gmock/gmock.h>

#include "common/formats/metrics_writer.h"
#include "tests/support/temporary_folder.h"

namespace muond {
namespace {

using testing::ElementsAre;

void append(MetricsWriter& writer, std::int64_t first, std::int64_t last) {
  for (std::int64_t step = first; step <= last; ++step) {
    v1::StepMetrics row;
    row.set_step(step);
    row.set_loss(1.0 / static_cast<double>(step));
    writer.append(row);
  }
}

std::vector<std::int64_t> steps_after(const fs::path& path, std::int64_t after,
                                      std::int64_t limit) {
  std::vector<std::int64_t> steps;
  for (const v1::StepMetrics& row : read_metrics(path, after, limit)) {
    EXPECT_EQ(row.loss(), 1.0 / static_cast<double>(row.step()));
    steps.push_back(row.step());
  }
  return steps;
}

TEST(MetricsFile, FindsEveryStep) {
  const TemporaryFolder folder;
  EXPECT_THAT(steps_after(folder / "m", 0, 5), ElementsAre());
  MetricsWriter writer(folder / "m");
  append(writer, 11, 300);
  EXPECT_THAT(steps_after(folder / "m", 0, 2), ElementsAre(11, 12));
  for (std::int64_t after = 10; after < 300; ++after) {
    EXPECT_THAT(steps_after(folder / "m", after, 1), ElementsAre(after + 1));
  }
  EXPECT_THAT(steps_after(folder / "m", 300, 5), ElementsAre());
}

TEST(MetricsFile, ARestartSetsAsideLaterStepsAndWhatACrashLeft) {
  for (const std::string& remains : {std::string(R"({"step":6,"lo)"), std::string(9000, '\0'),
                                     std::string(300, '\0') + "0.5}\n"}) {
    const TemporaryFolder folder;
    MetricsWriter writer(folder / "m");
    append(writer, 1, 5);
    File(folder / "m", O_WRONLY | O_APPEND).write(remains);
    EXPECT_THAT(steps_after(folder / "m", 3, 9), ElementsAre(4, 5));
    const std::string before = read_file(folder / "m");
    const SetAside set_aside(folder / "aside", 2);
    MetricsWriter restarted(folder / "m");
    restarted.start_after(3, set_aside);
    EXPECT_EQ(read_file(folder / "m") + read_file(set_aside.place("m", 5)), before);
    append(restarted, 4, 6);
    EXPECT_THAT(steps_after(folder / "m", 0, 9), ElementsAre(1, 2, 3, 4, 5, 6));
    set_aside.clear_up_to(4);
    EXPECT_TRUE(fs::exists(folder / "aside"));
    set_aside.clear_up_to(5);
    EXPECT_FALSE(fs::exists(folder / "aside"));
  }
}

TEST(MetricsFile, FalseStepsSideBySideOrAmongEqualOnesCutNoGoodRow) {
  const TemporaryFolder folder;
  std::string text;
  for (const int step : {1, 1, 2, 92, 93, 2, 3, 99, 3, 3, 4, 4})
    text += R"({"step":)" + std::to_string(step) + "}\n";
  replace_file(folder / "m", text);
  std::vector<std::int64_t> steps;
  scan_rows<v1::ParameterStats>(folder / "m", 0, [&](const v1::ParameterStats& row) {
    steps.push_back(row.step());
    return true;
  });
  EXPECT_THAT(steps, ElementsAre(1, 1, 2, 2, 3, 3, 3, 4, 4));
  EXPECT_EQ(place_after(File(folder / "m", O_RDONLY), 3).offset, text.find(R"({"step":4)"));

  std::vector<std::string> reports;
  replace_file(folder / "m", "{\"step\":1}\n{\"step\":3}\n{\"step\":3}\n");
  const auto rows =
      read_metrics(folder / "m", 0, 9, [&](const auto& line) { reports.push_back(line); });
  EXPECT_EQ(rows.size(), 2);
  EXPECT_THAT(reports, testing::Contains(testing::EndsWith("step 3 follows step 1")));
}

TEST(MetricsFile, AFileThatAnEditorReplacesGetsTheRowsThatItMissed) {
  const TemporaryFolder folder;
  MetricsWriter writer(folder / "m");
  append(writer, 1, 2);
  replace_file(folder / "m", read_file(folder / "m"));
  append(writer, 3, 4);
  writer.sync();
  append(writer, 5, 5);
  EXPECT_THAT(steps_after(folder / "m", 0, 9), ElementsAre(1, 2, 3, 4, 5));
}

TEST(MetricsFile, DamageToOneLineCostsThatLineAtMost) {
  const TemporaryFolder folder;
  MetricsWriter writer(folder / "m");
  append(writer, 1, 300);
  const std::string clean = read_file(folder / "m");
  for (const std::int64_t victim : {100, 149, 150, 151, 152, 225, 299}) {
    const std::size_t start = clean.find(R"({"step":)" + std::to_string(victim));
    // The brace, the step's first digit downward and upward, a comma, and the line's end.
    for (const auto& [at, byte] : {std::pair{start, 'x'},
                                   {start + 8, '-'},
                                   {start + 8, '9'},
                                   {start + 11, '\n'},
                                   {clean.find('\n', start), 'x'}}) {
      replace_file(folder / "m", std::string(clean).replace(at, 1, 1, byte));
      for (const std::int64_t after : {0L, victim - 1, victim + 1}) {
        SCOPED_TRACE(testing::Message() << victim << " at " << at - start << " after " << after);
        std::vector<std::string> reports;
        const auto rows = read_metrics(folder / "m", after, 1000,
                                       [&](const std::string& line) { reports.push_back(line); });
        EXPECT_EQ(std::ssize(rows), 300 - after - (after < victim ? 1 : 0));
        ASSERT_EQ(reports.empty(), after > victim);
        if (after < victim) {
          EXPECT_THAT(reports[0], testing::StartsWith("line " + std::to_string(victim) + " of"));
        }
      }
      EXPECT_EQ(place_after(File(folder / "m", O_RDONLY), 300).offset, std::ssize(clean));
    }
  }
}

}  // namespace
}  // namespace muond
