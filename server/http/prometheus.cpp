#include "server/http/prometheus.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include "common/formats/metrics_file.h"

namespace muond {
namespace {

// Adds series that share some labels.
class Series {
 public:
  Series(prometheus::Registry& registry, prometheus::Labels labels)
      : registry_(registry), labels_(std::move(labels)) {}

  [[nodiscard]] Series with(const std::string& name, const std::string& value) const {
    Series more = *this;
    more.labels_[name] = value;
    return more;
  }
  void gauge(const std::string& name, const std::string& help, double value) const {
    prometheus::BuildGauge()
        .Name("muond_" + name)
        .Help(help)
        .Register(registry_)
        .Add(labels_)
        .Set(value);
  }
  void counter(const std::string& name, const std::string& help, double value) const {
    prometheus::BuildCounter()
        .Name("muond_" + name)
        .Help(help)
        .Register(registry_)
        .Add(labels_)
        .Increment(value);
  }

 private:
  prometheus::Registry& registry_;
  prometheus::Labels labels_;
};

void add_step(const Series& run, const v1::StepMetrics& row) {
  if (row.has_loss()) run.gauge("run_loss", "The last step's training loss.", row.loss());
  if (row.has_grad_norm()) run.gauge("run_gradient_norm", "Before clipping.", row.grad_norm());
  if (row.has_tokens_per_second())
    run.gauge("run_tokens_per_second", "In the last step.", row.tokens_per_second());
  if (row.has_mfu()) run.gauge("run_model_flops_utilization", "In the last step.", row.mfu());
  const auto rate = [&](const char* group, double value) {
    run.with("group", group).gauge("run_learning_rate", "The last step's rate.", value);
  };
  if (row.has_lr_muon()) rate("muon", row.lr_muon());
  rate("adamw", row.lr_adamw());
  run.gauge("run_step_duration_seconds", "Of the last step.", row.step_ms() / 1000);
  const auto phase = [&](const char* name, double milliseconds) {
    run.with("phase", name)
        .gauge("run_phase_duration_seconds", "Of the last step, on rank 0. Phases overlap.",
               milliseconds / 1000);
  };
  phase("data", row.data_ms());
  phase("optimizer", row.optimizer_ms());
  phase("saving", row.checkpoint_ms());
  if (row.has_forward_backward_ms()) phase("forward_backward", row.forward_backward_ms());
  if (row.has_communication_ms()) phase("communication", row.communication_ms());
  if (row.has_newton_schulz_ms()) phase("newton_schulz", row.newton_schulz_ms());
}

void add_run(const Series& series, const v1::Run& run) {
  series.gauge("run_step", "The last finished step.", static_cast<double>(run.step()));
  series.gauge("run_planned_steps", "The job's training.steps.", static_cast<double>(run.steps()));
  for (const auto& [name, value] : run.scalars())
    series.with("scalar", name).gauge("run_scalar", "The newest value that a task logged.", value);
  series.gauge("run_warnings", "How many warnings `muonctl inspect` shows.", run.warnings_size());
  series.counter("run_restarts_total", "Restarts after a failure.", run.restarts());
  series.counter("run_skipped_steps_total", "Steps whose gradient was not finite.",
                 static_cast<double>(run.skipped_steps()));
  if (run.has_val_loss())
    series.gauge("run_validation_loss", "The newest validation loss.", run.val_loss());
  for (const v1::StepMetrics& row :
       read_metrics(RunFolder(run.run_dir()).metrics(), run.step() - 1, 1))
    add_step(series, row);

  std::int64_t state = 0;
  std::int64_t memory = 0;
  std::int64_t gpu_memory = 0;
  for (const v1::Worker& worker : run.workers()) {
    state = std::max(state, worker.state_bytes());
    memory = std::max(memory, worker.peak_memory_bytes());
    gpu_memory = std::max(gpu_memory, worker.peak_gpu_memory_bytes());
  }
  if (gpu_memory > 0)
    series.gauge("run_rank_peak_gpu_memory_bytes", "Peak GPU memory of the fullest rank.",
                 static_cast<double>(gpu_memory));
  series.gauge("run_rank_state_bytes", "Masters and optimizer state of the fullest rank.",
               static_cast<double>(state));
  series.gauge("run_rank_peak_memory_bytes", "Peak resident memory of the fullest rank.",
               static_cast<double>(memory));
}

}  // namespace

std::string prometheus_text(const Supervisor& supervisor) {
  prometheus::Registry registry;
  const Series daemon(registry, {});
  const v1::DaemonStatus status = supervisor.status();
  daemon.with("version", status.version()).gauge("build_info", "Always 1.", 1);
  daemon.gauge("queued_runs", "Runs that wait for slots.",
               static_cast<double>(supervisor.queue_length()));
  daemon.gauge("live_runs", "Runs that have workers.", status.live_runs_size());
  for (const v1::HostStatus& host : status.hosts()) {
    const Series of_host = daemon.with("host", host.name());
    of_host.gauge("host_up", "Whether the host answers.", host.reachable() ? 1 : 0);
    const auto slots = [&](const char* kind, int all, int used) {
      of_host.with("kind", kind).gauge("slots", "Slots that the config gives.", all);
      of_host.with("kind", kind).gauge("used_slots", "Slots that live runs hold.", used);
    };
    slots("cpu", host.slots().cpus(), host.slots().cpus_in_use());
    slots("gpu", host.slots().gpus(), host.slots().gpus_in_use());
  }
  for (const v1::Run& run : status.live_runs())
    add_run(daemon.with("run", run.id()).with("name", run.name()), run);
  return prometheus::TextSerializer().Serialize(registry.Collect());
}

}  // namespace muond
