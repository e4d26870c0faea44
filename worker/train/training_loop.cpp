#include "worker/train/training_loop.h"

#include "common/formats/checkpoint_folder.h"
#include "common/formats/experiment.h"
#include "common/formats/text_file.h"
#include "core/base/fail.h"
#include "core/base/wording.h"
#include "models/data/input_file.h"
#include "models/data/patience.h"
#include "worker/checkpoint/best_checkpoints.h"
#include "worker/checkpoint/checkpoint_writer.h"
#include "worker/job/job_inputs.h"
#include "worker/job/job_routes.h"
#include "worker/report/health_watch.h"
#include "worker/report/journal.h"
#include "worker/report/step_profile.h"
#include "worker/train/engine.h"
#include "worker/train/environment.h"
#include "worker/train/generation.h"
#include "worker/train/hidden_state.h"
#include "worker/train/kernel_check.h"
#include "worker/train/user_signals.h"
#include "worker/train/world.h"

namespace muond {
namespace {

// Decides when to evaluate, save and stop. Each decision is agreed, so the ranks stay in step.
class TrainingLoop {
 public:
  // `journal` is null on every rank but 0.
  TrainingLoop(const RunFolder& folder, const v1::Attempt& attempt, const Workload& workload,
               Engine& engine, HiddenStateCheck& hidden_state, const World& world, DaemonLink& link,
               Journal* journal)
      : folder_(folder),
        attempt_(attempt),
        job_(attempt.job()),
        has_validation_(workload.validation_batches() > 0),
        is_evaluated_(is_evaluated(job_, workload)),
        generator_(job_, workload, folder.tokenizer()),
        engine_(engine),
        hidden_state_(hidden_state),
        world_(world),
        comm_(world.host()),
        link_(link),
        journal_(journal),
        best_(folder, Goal(job_), journal != nullptr ? job_.checkpoint().keep_best() : 0),
        writer_({.folder = folder.checkpoints(),
                 .attempt = attempt.number(),
                 .keep = job_.checkpoint().keep(),
                 .keep_every = job_.checkpoint().keep_every(),
                 .spared = [this] { return best_.steps(); },
                 .before_commit =
                     [journal] {
                       check_inputs_unchanged();
                       journal->sync_metrics();
                     },
                 .after_commit = std::bind_front(&SetAside::clear_up_to,
                                                 SetAside(folder.set_aside(), attempt.number())),
                 .buffers = workload.buffers()},
                comm_) {}

  // `loaded` is the checkpoint that the engine started from, if it is this run's own, and
  // `last_row` rank 0's row for that step.
  void run(const std::optional<v1::Checkpoint>& loaded, std::optional<v1::StepMetrics> last_row) {
    if (loaded) {
      saving_step_ = loaded->step();
      announce(*loaded);
    }
    // A pause may have cut that step's evaluation short.
    if (anyone(last_row && !is_evaluated(*last_row)) && evaluation_due()) {
      v1::StepMetrics row = last_row.value_or(v1::StepMetrics());
      finish_row(row);
    }
    if (journal_ != nullptr) watch_.go_on_from(folder_, engine_.step());
    while (!pausing() && !is_done()) {
      train_one_step();
      hidden_state_.after_step();
      const Stopwatch held_up;
      if (anyone(save_wanted())) begin_save();
      advance_save(/*wait=*/false);
      checkpoint_ms_ = held_up.milliseconds();
    }
    begin_save();
    advance_save(/*wait=*/true);
    const bool done = is_done() && !evaluation_cut_short_;
    if (journal_ == nullptr) link_.send();
    if (journal_ != nullptr) journal_->end(done ? v1::Run::succeeded : v1::Run::paused);
  }

 private:
  [[nodiscard]] bool anyone(bool holds_here) {
    const std::int64_t vote = holds_here ? 1 : 0;
    return sum(comm_, {&vote, 1}).front() > 0;
  }

  [[nodiscard]] bool is_done() {
    return engine_.step() >= job_.training().steps() ||
           (job_.training().has_stop_after_evaluations() &&
            anyone(journal_ != nullptr && journal_->has_run_out_of_patience()));
  }

  // A request to requeue waits for one step, or a run could requeue for ever and never train.
  [[nodiscard]] bool pause_ordered() {
    return anyone(link_.orders().pause() || (user_signals().requeue && has_trained_));
  }

  [[nodiscard]] bool pausing() {
    return evaluation_cut_short_ ||
           (attempt_.has_until_step() && engine_.step() >= attempt_.until_step()) ||
           pause_ordered();
  }

  [[nodiscard]] bool is_multiple(std::int64_t every) const {
    return every > 0 && engine_.step() % every == 0;
  }

  [[nodiscard]] bool evaluation_due() const {
    return is_evaluated_ &&
           (engine_.step() == job_.training().steps() || is_multiple(job_.training().eval_every()));
  }

  [[nodiscard]] Engine::Step take_step() {
    const std::int64_t number = engine_.step() + 1;
    if (std::ranges::count(job_.training().profile_steps(), number) == 0)
      return engine_.train_step();
    Engine::Step step;
    const std::optional<std::string> problem =
        profile_step(world_.device(),
                     folder_.profiles() / fmt::format("step-{}-rank-{}.json", number, comm_.rank()),
                     [&] { step = engine_.train_step(); });
    for (const std::string& reported : all_gather(comm_, problem.value_or(""))) {
      if (journal_ != nullptr && !reported.empty())
        journal_->warn("profile", fmt::format("step {} has no profile: {}", number, reported));
    }
    return step;
  }

  void train_one_step() {
    Engine::Step step = take_step();
    has_trained_ = true;
    step.metrics.set_checkpoint_ms(checkpoint_ms_);
    if (journal_ != nullptr) journal_->record(step.parameters);
    finish_row(step.metrics);
    if (const std::optional<std::int64_t> peak = world_.peak_gpu_bytes()) {
      link_.update([&](v1::RankReport& report) {
        report.mutable_worker()->set_peak_gpu_memory_bytes(*peak);
      });
    }
    if (engine_.skipped_in_a_row() >= kMostSkipsInARow) {
      advance_save(/*wait=*/true);
      fail(ErrorKind::kInvalid,
           "the gradient of {} was not finite at step {}, and {} steps in a row have been skipped; "
           "`muonctl fork` can go on from an earlier checkpoint with a lower learning rate",
           first_few(step.non_finite, 3), engine_.step(), engine_.skipped_in_a_row());
    }
    if (journal_ == nullptr) return;
    for (const Warning& warning : watch_.check(step))
      journal_->warn(warning.topic, warning.message);
  }

  void finish_row(v1::StepMetrics& row) {
    if (evaluation_due()) evaluate(row);
    last_row_ = row;
    is_among_best_ = best_.admit(row);
    if (journal_ != nullptr) journal_->record(row);
  }

  // Leaves the row as it is if a pause cuts the evaluation short.
  void evaluate(v1::StepMetrics& row) {
    // A save in flight is not held back by a long evaluation.
    const auto interrupted = [&] {
      link_.update(
          [](v1::RankReport&) {});  // Any update tells the daemon that the run is not stuck.
      advance_save(/*wait=*/false);
      return pause_ordered();
    };
    std::optional<v1::Evaluation> plain = engine_.evaluate(interrupted);
    const bool has_average = job_.training().has_ema();
    const auto averaged =
        plain && has_average ? engine_.evaluate_average(interrupted) : std::nullopt;
    evaluation_cut_short_ = !plain || (has_average && !averaged) ||
                            !generator_.add_samples(engine_, comm_, interrupted, *plain);
    if (!plain || evaluation_cut_short_) return;

    if (plain->has_val_loss()) row.set_val_loss(plain->val_loss());
    row.mutable_scalars()->insert(plain->scalars().begin(), plain->scalars().end());
    if (averaged) add_average(*averaged, row);
    if (journal_ != nullptr) report(*plain, row);
  }

  void add_average(const v1::Evaluation& averaged, v1::StepMetrics& row) {
    if (averaged.has_val_loss()) row.set_val_loss_ema(averaged.val_loss());
    for (const auto& [name, value] : averaged.scalars()) {
      if (row.mutable_scalars()->insert({name + "_ema", value}).second || journal_ == nullptr)
        continue;
      journal_->warn("average", fmt::format("{0}_ema is the task's own scalar, so the average's "
                                            "{0} is not logged; rename the scalar to get both",
                                            name));
    }
  }

  void report(const v1::Evaluation& found, const v1::StepMetrics& row) {
    v1::TextSamples texts;
    texts.set_step(engine_.step());
    *texts.mutable_texts() = found.samples();
    if (!texts.texts().empty()) journal_->record(texts);
    if (has_validation_ && !found.has_val_loss()) {
      journal_->warn("validation", fmt::format("step {} has no val_loss: the loss of some batch "
                                               "is not finite, or no batch has a target",
                                               engine_.step()));
    } else if (const Goal goal(job_); job_.training().has_best() && !goal.score(row)) {
      std::vector<std::string> names;
      for (const auto& [name, value] : row.scalars()) {
        if (name.starts_with("val_")) names.push_back(name);
      }
      if (row.has_val_loss()) names.emplace_back("val_loss");
      std::ranges::sort(names);
      const bool lacks_average = goal.metric().ends_with("_ema") && !job_.training().has_ema();
      journal_->warn(
          "best", fmt::format("step {} has no finite {}, which training.best names; it has {}. {}",
                              engine_.step(), goal.metric(), first_few(names, 12),
                              lacks_average ? "Results of an average need training.ema"
                                            : "If the name is wrong, a resume may set that key"));
    }
  }

  [[nodiscard]] bool save_wanted() {
    if (user_signals().save.exchange(false) || is_multiple(job_.checkpoint().every()) ||
        is_multiple(job_.checkpoint().keep_every()))
      return true;
    if (comm_.rank() != 0) return false;
    const double interval = job_.checkpoint().every_seconds();
    return is_among_best_ || link_.orders().saves_requested() > saves_begun_ ||
           (interval > 0 && !writer_.busy() && since_save_.seconds() >= interval);
  }

  void begin_save() {
    advance_save(/*wait=*/true);
    saves_begun_ = link_.orders().saves_requested();
    if (saving_step_ == engine_.step()) return;
    saving_step_ = engine_.step();
    since_save_ = {};
    const std::optional<double> rehearsed = hidden_state_.at_save();
    Snapshot snapshot = engine_.snapshot();
    if (rehearsed) snapshot.manifest.set_rehearsed_loss(*rehearsed);
    keep_evaluation(last_row_, snapshot.manifest);
    if (journal_ != nullptr) journal_->keep_best(snapshot.manifest);
    writer_.begin(std::move(snapshot));
  }

  void advance_save(bool wait) {
    if (const std::optional<v1::Checkpoint> committed = writer_.advance(wait)) announce(*committed);
  }

  void announce(const v1::Checkpoint& checkpoint) {
    if (journal_ != nullptr) journal_->saved(checkpoint, saves_begun_);
  }

  const RunFolder& folder_;
  const v1::Attempt& attempt_;
  const v1::Job& job_;
  bool has_validation_;
  bool is_evaluated_;
  Generator generator_;
  Engine& engine_;
  HiddenStateCheck& hidden_state_;
  const World& world_;
  Communicator& comm_;
  DaemonLink& link_;
  Journal* journal_;
  BestCheckpoints best_;
  CheckpointWriter writer_;
  HealthWatch watch_{job_};

  // The newest step that is saved or being saved.
  std::optional<std::int64_t> saving_step_;
  std::int64_t saves_begun_ = 0;
  Stopwatch since_save_;
  double checkpoint_ms_ = 0;
  bool has_trained_ = false;
  // On rank 0, of the last step.
  v1::StepMetrics last_row_;
  bool is_among_best_ = false;
  bool evaluation_cut_short_ = false;
};

// Refuses files that are not the run's own, and from then on has every read check for that.
void bind_to_inputs(const RunFolder& folder, const v1::Attempt& attempt, const Workload& workload,
                    int rank) {
  const v1::Inputs recorded = read_inputs(folder.inputs());
  // A task's samples take seconds to load, and the submit has done so for the first attempt.
  const bool loads_samples = rank == 0 && attempt.number() > 1 && recorded.samples().count() > 0;
  const std::optional<std::string> change = changed_input(
      recorded, loads_samples ? examine_job_inputs(recorded, workload) : bind_job_inputs(recorded));
  // A run in the foreground was never submitted.
  if (attempt.token().empty() || (!change && workload.data_digest() == attempt.data_digest()))
    return;
  fail(ErrorKind::kRefused,
       "the data on {} is not the data that the run was submitted with{}; put that back, or go "
       "on with the new data through `muonctl fork {}`{}",
       attempt.places(rank).host(), change ? ": " + *change : "", attempt.run(),
       workload.has_streams() ? ". A stream that shuffles needs a seed" : "");
}

}  // namespace

void run_attempt(const RunFolder& folder, const v1::Attempt& attempt, DaemonLink& link,
                 World& world) {
  const v1::Job& job = attempt.job();
  const int rank = link.report().worker().rank();
  Communicator& host = world.host();
  const at::Device device = world.device();
  prepare_process(job, device);
  link.update([](v1::RankReport& report) {
    report.set_joined(true);
    report.mutable_worker()->set_idle_memory_bytes(peak_memory_bytes());
  });
  Communicator& on_device = world.on_device();

  const std::unique_ptr<Workload> workload = make_workload(job, folder.code(), Purpose::kTrain);
  bind_to_inputs(folder, attempt, *workload, rank);
  workload->load_code(device);
  std::optional<Journal> journal;
  agree(host, [&] {
    if (rank == 0) journal.emplace(folder, attempt, link);
    return "";
  });

  std::vector<std::string> warnings;
  StartingPoint start = find_starting_point(folder, attempt, host, warnings);
  const v1::Manifest* manifest = start.checkpoint ? &start.checkpoint->manifest() : nullptr;
  const v1::Environment* saved = manifest != nullptr ? &manifest->environment() : nullptr;
  const v1::Environment environment = settle_environment(job, host, device, saved, warnings);
  check_fused_kernels(job, *workload, device, environment, start.is_origin ? nullptr : saved, host);
  const JobRoutes routes = manifest != nullptr && !start.is_origin
                               ? saved_routes_of(job, *workload, saved_parameters(*manifest))
                               : routes_of(job, *workload);
  warnings.insert(warnings.end(), routes.warnings.begin(), routes.warnings.end());
  Engine engine(job, *workload, routes.parameters, environment, device, host, on_device,
                placement_of(attempt));
  engine.start_from(start);
  workload->drop_initial_values();

  std::optional<v1::Checkpoint> loaded;
  if (manifest != nullptr && !start.is_origin)
    loaded = describe_checkpoint(folder.checkpoints(), *manifest);

  link.update([&](v1::RankReport& report) {
    report.mutable_worker()->set_threads(environment.threads_per_rank());
    report.mutable_worker()->set_state_bytes(engine.own_state_bytes());
  });
  link.send();
  std::optional<v1::StepMetrics> last_row;
  if (journal) {
    for (const std::string& warning : warnings) journal->warn(warning, warning);
    last_row = journal->begin(engine.step(), environment, loaded ? manifest : nullptr);
  }
  // From here on there is work to lose, so the rank waits out a fault, for as long as its peers
  // will.
  set_patience(job.resources().transfer_timeout_seconds() / 2, [&](const std::string& trouble) {
    link.update([&](v1::RankReport& report) { report.set_trouble(as_utf8(trouble)); });
  });
  Journal* own_journal = journal ? &*journal : nullptr;
  HiddenStateCheck hidden_state(job, *workload, engine, host, environment, own_journal);
  hidden_state.at_start(loaded ? manifest : nullptr);
  TrainingLoop(folder, attempt, *workload, engine, hidden_state, world, link, own_journal)
      .run(loaded, last_row);
}

}  // namespace muond
