#pragma once

#include <filesystem>
#include <string>
#include <utility>

namespace muond {

// The names in one run's folder. None is made from a user's text.
class RunFolder {
 public:
  explicit RunFolder(std::filesystem::path root) : root_(std::move(root)) {}

  [[nodiscard]] const std::filesystem::path& root() const { return root_; }

  // Written by the daemon.
  [[nodiscard]] std::filesystem::path job() const { return root_ / "job.json"; }
  [[nodiscard]] std::filesystem::path plan() const { return root_ / "plan.json"; }
  [[nodiscard]] std::filesystem::path record() const { return root_ / "record.json"; }
  [[nodiscard]] std::filesystem::path inputs() const { return root_ / "inputs.pb"; }
  [[nodiscard]] std::filesystem::path attempt() const { return root_ / "attempt.json"; }
  [[nodiscard]] std::filesystem::path batch_script() const { return root_ / "batch.sh"; }
  // A language model's tokenizer as it was loaded, and its generation and processor configs.
  [[nodiscard]] std::filesystem::path tokenizer() const { return root_ / "tokenizer"; }
  [[nodiscard]] std::filesystem::path model_configs() const { return root_ / "model-configs"; }
  // Release 0.2.0 kept only this of them.
  [[nodiscard]] std::filesystem::path chat_template() const {
    return root_ / "chat_template.jinja";
  }
  // The copy of a Python task's own modules.
  [[nodiscard]] std::filesystem::path code() const { return root_ / "code"; }
  // The checkpoint that a fork starts from. Retention leaves it alone.
  [[nodiscard]] std::filesystem::path origin() const { return root_ / "origin"; }

  // What the run reads from elsewhere, and which backups have it. backup.proto describes these.
  [[nodiscard]] std::filesystem::path files() const { return root_ / "files.pb"; }
  [[nodiscard]] std::filesystem::path backups() const { return root_ / "backups.json"; }
  // Only in a backup.
  [[nodiscard]] std::filesystem::path copy() const { return root_ / "copy.json"; }

  // Written by the helper that sends the run to this one of the job's `report_to`.
  [[nodiscard]] std::filesystem::path tracker(const std::string& name) const {
    return root_ / (name + ".json");
  }

  // What mpirun and the ranks print.
  [[nodiscard]] std::filesystem::path log() const { return root_ / "worker.log"; }

  // Written by each rank.
  [[nodiscard]] std::filesystem::path profiles() const { return root_ / "profiles"; }

  // Written by the rank 0 that holds `writer_lock`.
  [[nodiscard]] std::filesystem::path writer_lock() const { return root_ / "writer.lock"; }
  [[nodiscard]] std::filesystem::path metrics() const { return root_ / "metrics.jsonl"; }
  [[nodiscard]] std::filesystem::path parameter_stats() const { return root_ / "parameters.jsonl"; }
  [[nodiscard]] std::filesystem::path samples() const { return root_ / "samples.jsonl"; }
  [[nodiscard]] std::filesystem::path series() const { return root_ / "series.bin"; }
  [[nodiscard]] std::filesystem::path scalar_series() const { return root_ / "scalars.bin"; }
  [[nodiscard]] std::filesystem::path tensorboard() const { return root_ / "tensorboard"; }
  [[nodiscard]] std::filesystem::path checkpoints() const { return root_ / "checkpoints"; }
  [[nodiscard]] std::filesystem::path set_aside() const { return root_ / "set-aside"; }
  [[nodiscard]] std::filesystem::path outcome() const { return root_ / "outcome.json"; }

 private:
  std::filesystem::path root_;
};

}  // namespace muond
