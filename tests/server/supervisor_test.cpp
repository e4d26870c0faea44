#include "server/runs/scheduling/supervisor.h"

#include <gmock/gmock.h>
#include <spdlog/spdlog.h>

#include <csignal>

#include "common/formats/json.h"
#include "tests/support/temporary_folder.h"

namespace muond {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Phase = Launcher::Phase;

// What a test sees and sets of one attempt's processes.
struct Processes {
  std::optional<v1::Attempt> started;
  bool was_stopped = false;
  Launcher::Status status;
};

class FakeLauncher final : public Launcher {
 public:
  explicit FakeLauncher(Processes& processes) : processes_(processes) {}

  void start(const v1::Attempt& attempt) override { processes_.started = attempt; }
  void stop() override {
    processes_.was_stopped = true;
    processes_.status = {Phase::kGone, "it ended"};
  }
  Status poll(double /*seconds*/) override { return processes_.status; }
  bool identify(v1::Launch& /*launch*/) const override { return false; }

 private:
  Processes& processes_;
};

// A host with two CPU slots. No process starts, and time passes only in `wait`.
class Supervising : public testing::Test {
 protected:
  Supervising() {
    spdlog::set_level(spdlog::level::err);
    make_directories(home.runs());
    restart_daemon();
  }

  void restart_daemon() {
    v1::DaemonConfig config;
    from_json(R"({"max_queued": 2, "hosts": [{"name": "localhost", "cpus": 2}]})", "", config);
    supervisor.emplace(home, config, store, children, [this](const v1::StoredRun& record) {
      return std::make_unique<FakeLauncher>(attempts[{record.run().id(), record.attempts()}]);
    });
  }

  void submit(const std::string& id, int ranks = 2, int priority = 0) {
    v1::StoredRun record;
    v1::Run& run = *record.mutable_run();
    run.set_id(id);
    run.set_priority(priority);
    from_json(
        R"({"threads_per_rank": 1, "max_restarts": 2, "stall_seconds": 20, "transfer_timeout_seconds": 100})",
        "", *run.mutable_job()->mutable_resources());
    run.mutable_job()->mutable_resources()->set_ranks(ranks);
    make_directories(home.runs() / id);
    supervisor->add(record);
  }

  [[nodiscard]] v1::Run run(const std::string& id) const { return supervisor->get(id).run(); }
  Processes& newest(const std::string& id) {
    return attempts.at({id, supervisor->get(id).attempts()});
  }

  std::optional<v1::Orders> report(const std::string& id, int rank, bool has_news = true) {
    v1::RankReport own;
    own.set_run(id);
    own.set_attempt(newest(id).started->number());
    own.set_joined(true);
    own.set_sequence(has_news ? ++sequence : 0);
    own.mutable_worker()->set_rank(rank);
    own.mutable_worker()->set_host("localhost");
    if (rank == 0) own.mutable_progress()->set_step(5);
    if (saved_step > 0) own.mutable_progress()->mutable_checkpoint()->set_step(saved_step);
    return supervisor->hear(own, newest(id).started->token());
  }

  void wait(double seconds, const std::function<void()>& meanwhile = [] {}) {
    for (int tick = 0; tick < seconds * 4; ++tick) {
      meanwhile();
      supervisor->advance(0.25);
    }
  }

  void end(const std::string& id, v1::Run::State outcome) {
    v1::Progress last;
    last.set_attempt(supervisor->get(id).attempts());
    last.set_outcome(outcome);
    replace_file(RunFolder(home.runs() / id).outcome(), to_json(last));
    newest(id).status.phase = Phase::kGone;
    wait(0.25);
  }

  void kill_a_rank(const std::string& id) {
    newest(id).status = {.phase = Phase::kGone, .rank_signal = SIGKILL};
    wait(0.25);
  }

  TemporaryFolder folder;
  DaemonHome home{folder / "."};
  RunStore store{home.database()};
  Children children;
  std::map<std::pair<std::string, int>, Processes> attempts;
  std::int64_t sequence = 0;
  std::int64_t saved_step = 0;
  std::optional<Supervisor> supervisor;
};

TEST_F(Supervising, TheNextRunStartsWhenTheSlotsAreFree) {
  submit("a");
  submit("b");
  EXPECT_EQ(run("a").state(), v1::Run::starting);
  report("a", 0);
  EXPECT_EQ(run("a").state(), v1::Run::running);
  EXPECT_THAT(run("b").waiting_reason(), HasSubstr("beside a"));
  end("a", v1::Run::succeeded);
  EXPECT_EQ(store.get("a").run().state(), v1::Run::succeeded);
  EXPECT_TRUE(newest("b").started);
}

TEST_F(Supervising, CrashesAreRetriedUpToTheLimitAndAResumeStartsTheCountAgain) {
  submit("a");
  kill_a_rank("a");
  kill_a_rank("a");
  wait(0.5);
  kill_a_rank("a");
  EXPECT_EQ(run("a").state(), v1::Run::failed);
  EXPECT_THAT(run("a").error(), HasSubstr("gave up after 2 restarts"));
  supervisor->requeue("a", [](v1::StoredRun&) {});
  kill_a_rank("a");
  EXPECT_EQ(newest("a").started->number(), 5);
}

TEST_F(Supervising, RestartsAreCountedSinceTheLastNewCheckpoint) {
  submit("a", 1);
  for (saved_step = 1; saved_step < 6; ++saved_step) {
    report("a", 0);
    kill_a_rank("a");
  }
  EXPECT_EQ(std::pair(run("a").state(), run("a").restarts()), std::pair(v1::Run::starting, 5));
  EXPECT_TRUE(newest("a").started->has_saved());
}

TEST_F(Supervising, ARunThatCannotStartBacksOffKeepsItsPlaceAndThenGivesItUp) {
  submit("a", 2, 5);
  submit("b");
  const auto fail_to_start = [&] { newest("a").status = {Phase::kGone, "mpirun exited"}; };
  wait(6, fail_to_start);
  EXPECT_EQ(run("a").setbacks(), 4);
  EXPECT_THAT(run("a").waiting_reason(), HasSubstr("mpirun exited"));
  EXPECT_EQ(supervisor->get("b").attempts(), 0);
  wait(30, fail_to_start);
  EXPECT_FALSE(report("b", 0)->pause());
  end("b", v1::Run::succeeded);
  EXPECT_EQ(std::pair(run("a").state(), run("a").restarts()), std::pair(v1::Run::starting, 0));
}

TEST_F(Supervising, ARunThatCanNeverStartFailsAfterAnHour) {
  submit("a");
  const auto fail_to_start = [&] { newest("a").status = {Phase::kGone, "mpirun exited"}; };
  wait(3600, fail_to_start);
  EXPECT_NE(run("a").state(), v1::Run::failed);
  wait(600, fail_to_start);
  EXPECT_EQ(run("a").state(), v1::Run::failed);
  EXPECT_THAT(run("a").error(), HasSubstr("gave up after an hour"));
}

TEST_F(Supervising, AFailureIsRetriedByItsTypeAndNotByItsWords) {
  for (const auto& [id, kind] :
       {std::pair{"a", ErrorKind::kOutOfMemory}, {"b", ErrorKind::kTransient}}) {
    submit(id);
    replace_file(RunFolder(home.runs() / id).log(),
                 "muond failure: " + to_json(failure_of(Error(kind, "fatal, do not retry"))));
    newest(id).status.phase = Phase::kGone;
    wait(0.25);
  }
  EXPECT_EQ(std::pair(run("a").state(), run("a").restarts()), std::pair(v1::Run::failed, 0));
  EXPECT_EQ(std::pair(run("b").state(), run("b").restarts()), std::pair(v1::Run::starting, 1));
}

TEST_F(Supervising, ASilentRankIsGivenItsStallTimeAndNoMore) {
  submit("a");
  report("a", 1);
  wait(20, [&] { report("a", 0); });
  EXPECT_FALSE(newest("a").was_stopped);
  wait(0.5, [&] { report("a", 0); });
  EXPECT_THAT(run("a").warnings(),
              ElementsAre(HasSubstr("rank 1 on localhost gave no sign of life")));
}

TEST_F(Supervising, TimeInWhichTheDaemonStoodStillIsNotHeldAgainstARank) {
  submit("a", 1);
  report("a", 0);
  supervisor->advance(3600);
  wait(1);
  EXPECT_THAT(run("a").warnings(), IsEmpty());
}

TEST_F(Supervising, RanksThatNeverJoinOrNeverGetAnywhereAreRestarted) {
  submit("a", 1);
  wait(60.5);
  report("a", 0);
  wait(120.5, [&] { report("a", 0, /*has_news=*/false); });
  EXPECT_THAT(run("a").warnings(),
              ElementsAre(HasSubstr("did not join"), HasSubstr("no rank made headway")));
}

TEST_F(Supervising, AHigherPriorityPausesALowerRunWhichThenGoesOnAtNoCost) {
  submit("a");
  submit("b", 2, 5);
  EXPECT_TRUE(report("a", 0)->pause());
  end("a", v1::Run::paused);
  EXPECT_EQ(std::pair(run("a").state(), run("b").state()),
            std::pair(v1::Run::queued, v1::Run::starting));
  end("b", v1::Run::succeeded);
  EXPECT_EQ(std::pair(newest("a").started->number(), run("a").restarts()), std::pair(2, 0));
}

TEST_F(Supervising, CancelStopsTheProcessesAndACrashDuringAPauseEndsPaused) {
  submit("a", 1);
  submit("b", 1);
  supervisor->cancel("a");
  supervisor->pause("b");
  kill_a_rank("b");
  EXPECT_TRUE(newest("a").was_stopped);
  EXPECT_EQ(std::pair(run("a").state(), run("b").state()),
            std::pair(v1::Run::cancelled, v1::Run::paused));
}

TEST_F(Supervising, ANewDaemonAdoptsAnAttemptAndHearsOnlyItsToken) {
  submit("a");
  restart_daemon();
  wait(1);
  EXPECT_TRUE(report("a", 0));
  const v1::Attempt first = *newest("a").started;
  EXPECT_EQ(first.number(), 1);
  kill_a_rank("a");
  newest("a").started->set_token(first.token());
  EXPECT_FALSE(report("a", 0));
}

}  // namespace

}  // namespace muond
