#include <gmock/gmock.h>

#include "server/launch/hosts.h"
#include "server/runs/scheduling/scheduler.h"
#include "server/slurm/slurm_request.h"

namespace muond {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

TEST(Slurm, CountsByNodeAreExpanded) {
  EXPECT_THAT(expand_counts("72(x2),36,1(x1)"), ElementsAre(72, 72, 36, 1));
  for (const char* text : {"", "4,", "4(x)", "four"}) EXPECT_THAT(expand_counts(text), IsEmpty());
}

TEST(Slurm, GpuRanksAreSpreadEvenlyOverAsFewNodesAsHoldThem) {
  v1::Slurm config;
  config.set_gpus_per_node(8);
  v1::Resources resources;
  resources.set_ranks(12);
  resources.set_threads_per_rank(2);
  EXPECT_THAT(sbatch_resources(config, resources), ElementsAre("--ntasks=12", "--cpus-per-task=2"));
  resources.set_device("cuda");
  EXPECT_THAT(sbatch_resources(config, resources),
              ElementsAre("--ntasks=12", "--cpus-per-task=2", "--nodes=2", "--ntasks-per-node=6",
                          "--gres=gpu:6"));
}

TEST(Slurm, OnlyALimitOnAJobsOwnMemoryLasts) {
  for (const char* reason : {"MaxMemPerLimit", "QOSMaxMemoryPerJob", "AssocMaxMemPerNode"})
    EXPECT_TRUE(is_lasting_memory_limit(reason)) << reason;
  for (const char* reason : {"QOSMaxMemoryPerUser", "MaxMemoryPerAccount", "QOSGrpMemLimit"})
    EXPECT_FALSE(is_lasting_memory_limit(reason)) << reason;
}

TEST(Slurm, RunsGoToItOneAtATimeByPriorityUpToTheLimit) {
  const std::vector<Demand> queue{{"low", 0, 2}, {"high", 1, 3}};
  const Schedule first = schedule_for_slurm(2, {{"listed"}}, queue);
  ASSERT_EQ(first.starts.size(), 1);
  EXPECT_EQ(first.starts[0].run, "high");
  EXPECT_EQ(first.starts[0].seats.size(), 3);
  EXPECT_EQ(first.reasons.at("low"), "run high is ahead of it");

  EXPECT_THAT(schedule_for_slurm(2, {{.run = "sent", .unlisted = true}}, queue).starts, IsEmpty());
  EXPECT_EQ(schedule_for_slurm(1, {{"listed"}}, queue).reasons.at("high"),
            "Slurm has 1 job already (slurm.max_jobs)");
}

}  // namespace
}  // namespace muond
