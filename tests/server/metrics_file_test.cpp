#include "common/metrics_file.h"

#include <fcntl.h>
#include <gmock/gmock.h>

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

TEST(MetricsFile, ARestartDropsLaterStepsAndWhatACrashLeft) {
  for (const std::string& remains : {std::string(R"({"step":6,"lo)"), std::string(9000, '\0'),
                                     std::string(300, '\0') + "0.5}\n"}) {
    const TemporaryFolder folder;
    MetricsWriter writer(folder / "m");
    append(writer, 1, 5);
    File(folder / "m", O_WRONLY | O_APPEND).write(remains);
    EXPECT_THAT(steps_after(folder / "m", 3, 9), ElementsAre(4, 5));
    writer.rewind_to(3);
    append(writer, 4, 6);
    EXPECT_THAT(steps_after(folder / "m", 0, 9), ElementsAre(1, 2, 3, 4, 5, 6));
  }
}

}  // namespace
}  // namespace muond
