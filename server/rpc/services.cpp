#include "server/rpc/services.h"

#include <fcntl.h>
#include <google/protobuf/util/message_differencer.h>

#include "common/formats/metrics_file.h"
#include "core/base/parts.h"
#include "core/base/wording.h"
#include "muond/v1/coordinator.grpc.pb.h"
#include "muond/v1/worker_link.grpc.pb.h"
#include "server/job/written_job.h"
#include "server/launch/caller.h"
#include "server/runs/backup/restore.h"
#include "server/runs/store/run_checkpoints.h"
#include "server/runs/store/run_state.h"
#include "server/runs/tools/export_files.h"
#include "server/runs/tools/export_target.h"
#include "server/runs/tools/installation.h"
#include "server/runs/tools/many_runs.h"
#include "server/runs/tools/run_evaluation.h"
#include "server/runs/tools/sweep_ranking.h"
#include "server/runs/tools/token_cache.h"

namespace muond {
namespace {

using namespace std::chrono_literals;
using Context = grpc::ServerContext;
using grpc::ServerWriter;
using grpc::Status;

constexpr std::int64_t kRowsPerPage = 1000;
constexpr std::size_t kMostDamageReports = 100;
constexpr std::int64_t kChunkBytes = 1 << 20;

// Sends the file from `offset` to its present end, which it returns.
std::int64_t send_file(const fs::path& path, const std::string& name, std::int64_t offset,
                       ServerWriter<v1::FileChunk>& out) {
  if (!fs::exists(path)) return offset;
  const File file(path, O_RDONLY);
  v1::FileChunk chunk;
  chunk.set_name(name);
  for (;; offset += std::ssize(chunk.data())) {
    chunk.set_data(file.read_at(offset, kChunkBytes));
    if (chunk.data().empty() || !out.Write(chunk)) return offset;
  }
}

template <typename Row>
void send_rows(const fs::path& path, const v1::ReadMetricsRequest& request,
               ServerWriter<Row>& out) {
  std::int64_t left = request.limit() > 0 ? request.limit() : INT64_MAX;
  std::vector<std::string> damaged;
  scan_rows<Row>(
      path, request.after_step(), [&](const Row& row) { return out.Write(row) && --left > 0; },
      [&](const std::string& line) { damaged.push_back(line); });
  // This stream has no place for it but its status, which comes after all the good rows.
  if (!damaged.empty()) throw Error(ErrorKind::kDamaged, first_few(damaged, 5, "; "));
}

// A stream holds no lock while it writes, so a stalled client stalls only its own thread.
class CoordinatorService final : public v1::Coordinator::Service {
 public:
  explicit CoordinatorService(const Backend& backend)
      : home_(backend.home),
        gate_(backend.gate),
        supervisor_(backend.supervisor),
        intake_(backend.intake),
        admission_(backend.admission),
        helper_(backend.helper),
        explainer_(backend.explainer),
        backups_(backend.backups),
        trackers_(backend.trackers),
        dashboard_url_(backend.dashboard_url) {}

  Status SubmitRun(Context* context, const v1::SubmitRunRequest* request, v1::Run* run) override {
    return gate_.serve(*context, [&] { *run = intake_.submit(*request); });
  }

  Status PlanJob(Context* context, const v1::JobSource* source, v1::Plan* plan) override {
    return gate_.serve(*context, [&] { *plan = intake_.plan(*source); });
  }

  Status ResolveJob(Context* context, const v1::JobSource* source, v1::Job* job) override {
    return gate_.serve(*context, [&] { *job = intake_.resolve(*source); });
  }

  Status ResumeRun(Context* context, const v1::ResumeRunRequest* request, v1::Run* run) override {
    return gate_.serve(*context, [&] { *run = intake_.resume(*request); });
  }

  Status ForkRun(Context* context, const v1::ForkRunRequest* request, v1::Run* run) override {
    return gate_.serve(*context, [&] { *run = intake_.fork(*request); });
  }

  Status PauseRun(Context* context, const v1::RunRequest* request, v1::Run* run) override {
    return gate_.serve(*context, [&] { *run = supervisor_.pause(request->run()); });
  }

  Status CancelRun(Context* context, const v1::RunRequest* request, v1::Run* run) override {
    return gate_.serve(*context,
                       [&] { *run = once_cancelled(supervisor_.cancel(request->run()).id()); });
  }

  Status DeleteRun(Context* context, const v1::RunRequest* request, v1::Run* run) override {
    return gate_.serve(*context,
                       [&] { deleting([&] { *run = supervisor_.remove(request->run()); }); });
  }

  Status PauseRuns(Context* context, const v1::RunsRequest* request,
                   v1::RunsResponse* response) override {
    return gate_.serve(*context, [&] { *response = pause_runs(supervisor_, *request); });
  }

  Status CancelRuns(Context* context, const v1::RunsRequest* request,
                    v1::RunsResponse* response) override {
    return gate_.serve(*context, [&] {
      *response = cancel_runs(supervisor_, *request);
      for (v1::Run& run : *response->mutable_runs()) {
        run = once_cancelled(run.id());
        run.clear_job();
      }
    });
  }

  Status DeleteRuns(Context* context, const v1::RunsRequest* request,
                    v1::RunsResponse* response) override {
    return gate_.serve(*context,
                       [&] { deleting([&] { *response = delete_runs(supervisor_, *request); }); });
  }

  Status StartSweep(Context* context, const v1::StartSweepRequest* request,
                    v1::Sweep* sweep) override {
    return gate_.serve(*context,
                       [&] { *sweep = rank_sweep(intake_.sweep(*request), supervisor_); });
  }

  Status GetSweep(Context* context, const v1::GetSweepRequest* request, v1::Sweep* sweep) override {
    return gate_.serve_reader(*context,
                              [&] { *sweep = rank_sweep(request->sweep(), supervisor_); });
  }

  Status GetRun(Context* context, const v1::RunRequest* request, v1::Run* run) override {
    return gate_.serve_reader(*context, [&] { *run = in_full(supervisor_.get(request->run())); });
  }

  Status ListRuns(Context* context, const v1::ListRunsRequest* request,
                  v1::ListRunsResponse* page) override {
    return gate_.serve_reader(*context, [&] { *page = list_runs(supervisor_, *request); });
  }

  Status WatchRun(Context* context, const v1::RunRequest* request,
                  ServerWriter<v1::Run>* out) override {
    return gate_.serve_reader(*context, [&] {
      v1::StoredRun record = supervisor_.get(request->run());
      for (v1::Run sent; is_live(record.run().state()); record = supervisor_.get(sent.id())) {
        v1::Run& run = *record.mutable_run();
        run.clear_job();
        if (!google::protobuf::util::MessageDifferencer::Equals(run, sent)) out->Write(sent = run);
        Caller::sleep(100ms);
      }
      out->Write(in_full(record));
    });
  }

  Status ReadMetrics(Context* context, const v1::ReadMetricsRequest* request,
                     ServerWriter<v1::MetricsPage>* out) override {
    return gate_.serve_reader(*context, [&] {
      std::int64_t after = request->after_step();
      std::int64_t left = request->limit() > 0 ? request->limit() : INT64_MAX;
      std::set<std::string> reported;
      const v1::Run run = follow(request->run(), request->follow(), [&](const RunFolder& folder) {
        while (left > 0) {
          v1::MetricsPage page;
          const auto report = [&](const std::string& line) {
            if (reported.size() < kMostDamageReports && reported.insert(line).second)
              page.add_damaged(line);
          };
          for (auto& row :
               read_metrics(folder.metrics(), after, std::min(left, kRowsPerPage), report)) {
            after = row.step();
            *page.add_rows() = std::move(row);
          }
          if (page.ByteSizeLong() == 0 || !out->Write(page)) break;
          left -= page.rows_size();
        }
        return left > 0;
      });
      // Only a run that has ended with a save is sure to have stored a row for each step.
      const bool has_all = run.state() == v1::Run::succeeded || run.state() == v1::Run::paused;
      after = std::max(after, run.forked_from().step());
      if (!has_all || left <= 0 || after >= run.step() || !reported.empty()) return;
      v1::MetricsPage page;
      page.add_damaged(fmt::format("{} ends at step {}, and the run at step {}",
                                   RunFolder(run.run_dir()).metrics().string(), after, run.step()));
      out->Write(page);
    });
  }

  Status ReadParameterStats(Context* context, const v1::ReadMetricsRequest* request,
                            ServerWriter<v1::ParameterStats>* out) override {
    return gate_.serve_reader(*context, [&] {
      send_rows(RunFolder(get(request->run()).run_dir()).parameter_stats(), *request, *out);
    });
  }

  Status ReadSamples(Context* context, const v1::ReadMetricsRequest* request,
                     ServerWriter<v1::TextSamples>* out) override {
    return gate_.serve_reader(*context, [&] {
      send_rows(RunFolder(get(request->run()).run_dir()).samples(), *request, *out);
    });
  }

  Status ReadLog(Context* context, const v1::ReadLogRequest* request,
                 ServerWriter<v1::FileChunk>* out) override {
    return gate_.serve_reader(*context, [&] {
      std::int64_t offset = std::max<std::int64_t>(0, request->offset());
      follow(request->run(), request->follow(), [&](const RunFolder& folder) {
        offset = send_file(folder.log(), folder.log().filename(), offset, *out);
        return true;
      });
    });
  }

  Status CheckpointRun(Context* context, const v1::RunRequest* request,
                       v1::Checkpoint* checkpoint) override {
    return gate_.serve(*context, [&] { *checkpoint = save(request->run()); });
  }

  Status VerifyRun(Context* context, const v1::RunRequest* request,
                   v1::VerifyRunResponse* response) override {
    return gate_.serve_reader(*context, [&] {
      const v1::Run run = get(request->run());
      for (const auto& checkpoint : list_checkpoints(RunFolder(run.run_dir()), run.job(), true)) {
        *response->add_checkpoints() = checkpoint;
      }
    });
  }

  Status ExportRun(Context* context, const v1::ExportRunRequest* request,
                   ServerWriter<v1::FileChunk>* out) override {
    return gate_.serve(*context, [&] {
      v1::Run run = get(request->run());
      check_export_target(home_, *request, supervisor_.all());
      const ScratchFolder scratch(home_);
      std::vector<std::string> notes;
      const v1::Manifest manifest =
          borrow_checkpoint(RunFolder(run.run_dir()),
                            request->has_step() ? std::optional(request->step()) : std::nullopt,
                            scratch / "checkpoint", notes);
      v1::ExportOptions options = request->options();
      v1::Job& job = *run.mutable_job();
      if (options.base().empty()) options.set_base(job.model().from());
      if (!options.base().empty()) move_model(job, job.model().from(), options.base());
      helper_.export_model(scratch / "checkpoint", scratch / "model", options, job.model());
      add_tokenizer(job, RunFolder(run.run_dir()), scratch, scratch / "model", notes);
      for (const fs::path& path : fs::recursive_directory_iterator(scratch / "model")) {
        if (!fs::is_directory(path))
          send_file(path, path.lexically_relative(scratch / "model"), 0, *out);
      }
      notes.push_back(fmt::format("exported step {}", manifest.step()));
      v1::FileChunk last;
      last.mutable_notes()->Assign(notes.begin(), notes.end());
      out->Write(last);
    });
  }

  Status EvaluateRun(Context* context, const v1::EvaluateRunRequest* request,
                     v1::Evaluation* found) override {
    return gate_.serve(*context, [&] {
      *found = evaluate_run(*request, get(request->run()), supervisor_.status().slots(), home_,
                            admission_, helper_);
    });
  }

  Status ExplainRun(Context* context, const v1::ExplainRunRequest* request,
                    ServerWriter<v1::Explanation>* out) override {
    const auto answer = [&] {
      const auto send = [&](const v1::Explanation& found) { out->Write(found); };
      send(explainer_.explain(*request, send));
    };
    return request->recompute() ? gate_.serve(*context, answer)
                                : gate_.serve_reader(*context, answer);
  }

  Status GetStatus(Context* context, const v1::GetStatusRequest* request,
                   v1::DaemonStatus* status) override {
    return gate_.serve_reader(*context, [&] {
      *status = supervisor_.status();
      status->set_dashboard_url(dashboard_url_);
      status->set_auto_device(admission_.gpus() > 0 ? "cuda" : "cpu");
      status->set_gpus_are_simulated(simulated_gpu_library() != nullptr);
      for (const std::string& line : Caller::progress(request->caller()))
        status->add_preparing(line);
    });
  }

  Status CheckInstallation(Context* context, const v1::CheckInstallationRequest* /*request*/,
                           v1::Installation* found) override {
    return gate_.serve(*context, [&] {
      *found = check_installation(home_, admission_, helper_, supervisor_.status());
    });
  }

  Status Backup(Context* context, const v1::BackupRequest* request,
                v1::BackupResponse* response) override {
    return gate_.serve(*context, [&] { *response = backups_.back_up(*request); });
  }

  Status Restore(Context* context, const v1::RestoreRequest* request,
                 v1::RestoreResponse* response) override {
    return gate_.serve(*context,
                       [&] { *response = restore(*request, home_, backups_, supervisor_); });
  }

  Status ReportRun(Context* context, const v1::ReportRunRequest* request, v1::Run* run) override {
    return gate_.serve(*context, [&] { *run = trackers_.report(*request, supervisor_); });
  }

  Status Shutdown(Context* context, const v1::ShutdownRequest* /*request*/,
                  v1::DaemonStatus* status) override {
    return gate_.serve(*context, [&] {
      *status = supervisor_.status();
      gate_.close();
    });
  }

 private:
  [[nodiscard]] v1::Run get(const std::string& run) const { return supervisor_.get(run).run(); }

  [[nodiscard]] v1::Run once_cancelled(const std::string& id) const {
    v1::StoredRun record = supervisor_.get(id);
    for (; record.launch().stop() == v1::Launch::STOP_CANCEL; record = supervisor_.get(id))
      Caller::sleep(20ms);
    return record.run();
  }

  void deleting(const std::function<void()>& remove_runs) const {
    std::vector<v1::Job> jobs;
    for (const v1::StoredRun& record : supervisor_.all()) {
      const v1::Data& data = record.run().job().data();
      if (!data.tokenized().empty() || !data.downloads().empty())
        jobs.push_back(record.run().job());
    }
    trackers_.wait_for_endings();
    remove_runs();
    remove_unused_tokens(home_, supervisor_.all(), jobs);
  }

  // Calls `send` once, or with `to_the_end` until the run has stopped or `send` returns false.
  v1::Run follow(const std::string& prefix, bool to_the_end,
                 const std::function<bool(const RunFolder&)>& send) const {
    // The state is read before the files, so that the last call sees all of them.
    v1::Run run = get(prefix);
    while (send(RunFolder(run.run_dir())) && to_the_end && is_live(run.state())) {
      Caller::sleep(200ms);
      run = get(run.id());
    }
    return run;
  }

  v1::Checkpoint save(const std::string& prefix) {
    v1::StoredRun record = supervisor_.get(prefix);
    const std::string id = record.run().id();
    for (Supervisor::SaveTicket ticket;
         record.has_launch() && record.run().state() != v1::Run::queued;
         record = supervisor_.get(id)) {
      if (std::optional<v1::Checkpoint> saved = supervisor_.save(id, ticket)) return *saved;
      Caller::sleep(20ms);
    }
    const v1::Run run = with_checkpoints(record.run());
    const auto saved = std::ranges::find(run.checkpoints(), run.step(), &v1::Checkpoint::step);
    if (saved != run.checkpoints().end() && saved->problem().empty()) return *saved;
    fail(ErrorKind::kRefused, "run {} is {}, so it has no worker that could save{}", id,
         v1::Run::State_Name(run.state()), run.error().empty() ? "" : ": " + run.error());
  }

  const DaemonHome& home_;
  Gate& gate_;
  Supervisor& supervisor_;
  Intake& intake_;
  const Admission& admission_;
  const ModelHelper& helper_;
  const Explainer& explainer_;
  Backups& backups_;
  const Trackers& trackers_;
  std::string dashboard_url_;
};

class WorkerLinkService final : public v1::WorkerLink::Service {
 public:
  explicit WorkerLinkService(Supervisor& supervisor) : supervisor_(supervisor) {}

  Status Report(Context* context, const v1::RankReport* report, v1::Orders* orders) override {
    const std::optional<v1::Orders> answer = supervisor_.hear(*report, bearer_token(*context));
    if (!answer)
      return {grpc::UNAUTHENTICATED, "the token is not that of the run's present attempt"};
    *orders = *answer;
    return Status::OK;
  }

 private:
  Supervisor& supervisor_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_coordinator_service(const Backend& backend) {
  return std::make_unique<CoordinatorService>(backend);
}

std::unique_ptr<grpc::Service> make_worker_link_service(Supervisor& supervisor) {
  return std::make_unique<WorkerLinkService>(supervisor);
}

}  // namespace muond
