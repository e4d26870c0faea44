#include "server/runs/scheduling/scheduler.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

namespace muond {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

std::vector<HostSlots> two_hosts(HostHealth second = HostHealth::kUp) {
  return {{"a", 2, 2}, {"b", 4, 0, true, second}};
}

// "run: a a0 b" for each start.
std::vector<std::string> starts(const Schedule& plan) {
  std::vector<std::string> lines;
  for (const Allocation& start : plan.starts) {
    std::string& line = lines.emplace_back(start.run + (start.alone ? " alone:" : ":"));
    for (const Seat& seat : start.seats) {
      line += fmt::format(" {}{}", seat.host, seat.gpu ? std::to_string(*seat.gpu) : "");
    }
  }
  return lines;
}

Allocation on_b(const std::string& run, int priority, std::size_t ranks) {
  return {run, priority, 1, {ranks, Seat{"b", {}}}};
}

TEST(Schedule, PrefersOneHostAndElseFillsThemInOrder) {
  EXPECT_THAT(starts(schedule(two_hosts(), {}, {{"x", 0, 3}, {"y", 0, 3}})),
              ElementsAre("x: b b b", "y: a a b"));
  EXPECT_THAT(starts(schedule(two_hosts(), {}, {{"x", 0, 3, 2}})), ElementsAre("x: a b b"));
}

TEST(Schedule, HigherPrioritiesGoFirstAndNoRunOvertakesOneThatWaits) {
  const Schedule plan = schedule(two_hosts(), {on_b("live", 5, 4)},
                                 {{"small", 0, 1}, {"large", 1, 3}, {"gpu", 0, 1, 1, true}});
  EXPECT_THAT(starts(plan), ElementsAre("gpu: a0"));
  EXPECT_THAT(plan.preempted, IsEmpty());
  EXPECT_EQ(plan.reasons.at("large"), "it needs 3 CPU slots, and 2 can be had beside live");
  EXPECT_EQ(plan.reasons.at("small"), "run large is ahead of it");
}

TEST(Schedule, NoGpuIsGivenTwice) {
  const Schedule plan = schedule(two_hosts(), {{"live", 0, 1, {{"a", 0}}}},
                                 {{"x", 0, 1, 1, true}, {"y", 0, 1, 1, true}});
  EXPECT_THAT(starts(plan), ElementsAre("x: a1"));
  EXPECT_THAT(plan.reasons.at("y"), HasSubstr("needs 1 GPU"));
}

TEST(Schedule, PreemptsAsFewAndAsLowAsWillDo) {
  std::vector<Allocation> live{on_b("old", 0, 1), on_b("new", 0, 1), on_b("low", -1, 1),
                               on_b("peer", 2, 1)};
  const auto victims = [&](int ranks) {
    return schedule(two_hosts(), live, {{"x", 2, ranks}}).preempted;
  };
  EXPECT_THAT(victims(2), IsEmpty());
  EXPECT_THAT(victims(3), ElementsAre("low"));
  EXPECT_THAT(victims(4), ElementsAre("new", "low"));
  EXPECT_THAT(victims(6), IsEmpty())
      << "an equal priority stays, so pausing the others gains nothing";
  live[0].leaving = true;
  EXPECT_THAT(victims(3), IsEmpty()) << "a run that is leaving makes room already";
}

TEST(Schedule, AnOversubscribedRunHasTheHostsToItself) {
  EXPECT_THAT(
      starts(schedule(two_hosts(), {on_b("live", 0, 1)}, {{"x", 0, 9}, {"y", 0, 1, 1, true}})),
      IsEmpty());
  EXPECT_THAT(starts(schedule(two_hosts(), {}, {{"x", 0, 9}, {"y", 0, 1}})),
              ElementsAre("x alone: a a a b b b b b b"));
}

TEST(Schedule, ALostHostShrinksOnlyTheRunsThatAllowIt) {
  const std::vector<Demand> queue{
      {"fixed", 0, 5}, {"floor", 0, 5, 1, false, 3}, {"elastic", 0, 5, 1, false, 1}};
  const Schedule plan = schedule(two_hosts(HostHealth::kDown), {}, queue);
  EXPECT_THAT(starts(plan), ElementsAre("elastic: a a"));
  EXPECT_THAT(plan.reasons.at("floor"), HasSubstr("host b does not answer"));
  EXPECT_EQ(schedule(two_hosts(HostHealth::kUnknown), {}, queue).reasons.at("elastic"),
            "checking host b");
}

TEST(Scheduler, ARunThatShrankGrowsOnlyIntoRoomThatItWouldGetAtOnce) {
  const Allocation shrunk{.run = "small", .seats = {2, Seat{"a", {}}}, .wanted_ranks = 5};
  EXPECT_THAT(schedule(two_hosts(), {shrunk}, {}).growing, ElementsAre("small"));
  EXPECT_THAT(schedule(two_hosts(), {shrunk, on_b("other", 0, 1)}, {}).growing,
              ElementsAre("small"));
  EXPECT_THAT(schedule(two_hosts(), {shrunk, on_b("other", 0, 2)}, {}).growing, IsEmpty());
  EXPECT_THAT(schedule(two_hosts(), {shrunk}, {{"waiting", 0, 6}}).growing, IsEmpty());
  for (const HostHealth health : {HostHealth::kDown, HostHealth::kUnknown})
    EXPECT_THAT(schedule(two_hosts(health), {shrunk}, {}).growing, IsEmpty());
}

}  // namespace
}  // namespace muond
