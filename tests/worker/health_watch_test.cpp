#include "worker/report/health_watch.h"

#include <gmock/gmock.h>

namespace muond {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::StartsWith;

// Over 100 steps, in which the ranks take the given times in turn.
std::vector<std::string> warnings_for(const std::vector<std::vector<std::int64_t>>& microseconds) {
  const v1::Job job;
  HealthWatch watch(job);
  std::vector<std::string> messages;
  for (std::size_t number = 0; number < 100; ++number) {
    Engine::Step step;
    step.pass_microseconds = microseconds[number % microseconds.size()];
    for (const Warning& warning : watch.check(step)) messages.push_back(warning.message);
  }
  return messages;
}

TEST(HealthWatch, NamesARankThatIsSlowStepAfterStep) {
  EXPECT_THAT(warnings_for({{100'000, 110'000, 200'000}}),
              ElementsAre(StartsWith("rank 2 is slow")));
  EXPECT_THAT(warnings_for({{100'000, 140'000}}), IsEmpty());
  EXPECT_THAT(warnings_for({{1'000, 9'000}}), IsEmpty()) << "too little to matter";
  EXPECT_THAT(warnings_for({{100'000, 0, 0}}), IsEmpty()) << "ranks without a lane are not fast";
  EXPECT_THAT(warnings_for({{100'000, 200'000}, {200'000, 100'000}}), IsEmpty());
}

}  // namespace
}  // namespace muond
