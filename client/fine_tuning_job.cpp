#include "client/fine_tuning_job.h"

#include <fmt/format.h>

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "client/requests.h"
#include "client/text.h"
#include "core/base/error.h"

namespace muond::commands {
namespace {

constexpr std::int64_t kUsualLength = 1024;
constexpr std::int64_t kLongestLength = 32768;
constexpr std::int64_t kShortestLength = 128;
constexpr std::int64_t kMostBatch = 16;
constexpr std::int64_t kStepsPerEpoch = 16;
constexpr std::int64_t kUsualEpochs = 3;
constexpr std::int64_t kMostEpochs = 10;
constexpr std::int64_t kLeastSteps = 80;
// Fewer samples cannot spare enough for a steady score.
constexpr std::int64_t kLeastToValidate = 200;
constexpr double kMostValidationSamples = 500;

constexpr std::string_view kAdapters =
    "  # LoRA under Muon learns as well as under AdamW or better, and leaves the model's weights "
    "as\n"
    "  # they are. `muonctl init --full` writes a job that trains all of them.\n"
    "  lora: {rank: 8, alpha: 16}\n";
constexpr std::string_view kMuon =
    "  optimizer: muon\n"
    "  muon:\n"
    "    lr: 2e-3\n"
    "    adjust_lr_fn: match_rms_adamw   # with this scale, Muon takes the rate that AdamW would\n"
    "    weight_decay: 0\n"
    "    schedule: &schedule {type: linear, warmup_ratio: 0.1}\n"
    "  adamw: {lr: 1e-3, weight_decay: 0, schedule: *schedule}\n";
constexpr std::string_view kAdamw =
    "  # All weights of a model that was pretrained with AdamW fine-tune better with AdamW than "
    "with\n"
    "  # Muon. A model of billions of parameters wants about a tenth of this rate.\n"
    "  optimizer: adamw\n"
    "  adamw: {lr: 2e-4, weight_decay: 0, schedule: {type: linear, warmup_ratio: 0.1}}\n";

// A JSON string is a YAML string too.
std::string quoted_text(const std::string& text, std::string_view flag) {
  return nlohmann::json(checked(text, flag)).dump();
}

std::int64_t divided_up(std::int64_t count, std::int64_t by) { return (count + by - 1) / by; }

// Asks the daemon about jobs with the user's model.
class Trial {
 public:
  Trial(const fs::path& job, const Arguments& arguments)
      : set_{"model.from=" + quoted_text(arguments.from, "--from")} {
    source_.set_yaml(
        "{data: {train: none, sequence_length: 1}, training: {steps: 1, batch_size: 1}}");
    source_.set_path(checked(fs::absolute(job), "the path"));
    try {
      model_ = ask(&Stub::ResolveJob).model();
    } catch (const Error& error) {
      if (std::string_view(error.what()).find("`model.type: transformers`") == std::string::npos)
        throw;
      set_.emplace_back("model.type=transformers");
      model_ = ask(&Stub::ResolveJob).model();
    }
  }

  [[nodiscard]] const v1::Model& model() const { return model_; }

  [[nodiscard]] v1::Plan plan(const Arguments& arguments, const std::string& tokenizer,
                              std::int64_t length) {
    set_.push_back("data.train=" + quoted_text(arguments.data, "--data"));
    set_.push_back("data.tokenizer=" + quoted_text(tokenizer, "--tokenizer"));
    set_.push_back(fmt::format("data.sequence_length={}", length));
    return ask(&Stub::PlanJob);
  }

 private:
  template <typename Response>
  Response ask(Connection::Method<v1::JobSource, Response> method) {
    *source_.mutable_overrides() = overrides_of({.set = set_});
    source_.set_python(source_.overrides().python());
    return call_showing_progress(daemon_, method, source_);
  }

  Connection daemon_;
  v1::JobSource source_;
  std::vector<std::string> set_;
  v1::Model model_;
};

std::int64_t longest_sequence_of(const v1::Model& model) {
  std::int64_t longest = model.max_position_embeddings();
  if (const fs::path path = fs::path(model.from()) / "config.json";
      longest == 0 && fs::exists(path)) {
    const auto config = nlohmann::json::parse(read_file(path), nullptr, /*allow_exceptions=*/false);
    const auto text = config.contains("text_config") ? config["text_config"] : config;
    if (text.contains("max_position_embeddings") && text["max_position_embeddings"].is_number())
      longest = text["max_position_embeddings"];
  }
  return longest > 0 ? std::min(longest, kLongestLength) : kLongestLength;
}

struct Size {
  std::int64_t length = 0;
  // Both are 0 if the data could not be read.
  std::int64_t samples = 0;
  std::int64_t sequences = 0;
};

// The length is one at which no conversation is cut, if the model allows that.
Size measure(Trial& trial, const Arguments& arguments, const std::string& tokenizer) {
  const std::int64_t limit = longest_sequence_of(trial.model());
  Size size{std::min(kUsualLength, limit)};
  if (arguments.data.empty()) return size;
  try {
    const v1::Plan plan = trial.plan(arguments, tokenizer, size.length);
    size.samples = size.sequences = plan.epoch_samples();
    if (plan.conversations().empty()) return size;
    const v1::ConversationsPlan& all = plan.conversations(0);
    size.length = std::min(limit, kShortestLength * divided_up(all.longest(), kShortestLength));
    size.samples = all.conversations();
    size.sequences = divided_up(all.tokens() + all.cut_tokens(), size.length);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalid) throw;
    std::string cause = error.what();
    // The place that the daemon names is that of the trial's keys.
    if (cause.starts_with("--set: ")) cause.erase(0, cause.find(' ') + 1);
    std::cerr << "warning: a submit will be refused, and the job's sizes are guesses: " +
                     printable(cause) + "\n";
  }
  return size;
}

}  // namespace

std::string seen_from(const fs::path& job, const std::string& path, std::string_view flag) {
  const bool stands =
      fs::path(path).is_absolute() || path.starts_with("~/") || !job.has_parent_path();
  return quoted_text(stands ? path : fs::absolute(path).lexically_normal().string(), flag);
}

std::string fine_tuning_job(std::string_view form, const fs::path& job,
                            const Arguments& arguments) {
  const auto place = [&](const std::string& name, std::string_view flag) {
    return fs::exists(name) ? seen_from(job, name, flag) : quoted_text(name, flag);
  };
  const std::string& tokenizer = arguments.tokenizer.empty() ? arguments.from : arguments.tokenizer;
  Trial trial(job, arguments);
  const bool has_adapter = trial.model().lora().has_from();
  if (has_adapter && arguments.full)
    throw Error(ErrorKind::kInvalid, "--full needs a whole model, and --from names an adapter");
  const Size size = measure(trial, arguments, tokenizer);
  const bool is_known = size.sequences > 0;
  const std::int64_t batch =
      is_known ? std::clamp<std::int64_t>(size.sequences / kStepsPerEpoch, 1, kMostBatch) : 4;
  const std::int64_t steps_per_epoch = is_known ? divided_up(size.sequences, batch) : kLeastSteps;
  const std::int64_t epochs =
      std::clamp(divided_up(kLeastSteps, steps_per_epoch), kUsualEpochs, kMostEpochs);

  std::string model = trial.model().type() == "transformers" ? "  type: transformers\n" : "";
  model += fmt::format("  from: {}\n{}", place(arguments.from, "--from"),
                       arguments.full || has_adapter ? "" : kAdapters);
  std::string data = fmt::format("  sequence_length: {}\n", size.length);
  std::string training = fmt::format(
      "  epochs: {}\n  batch_size: {:<13} # sequences per step, over all ranks\n", epochs, batch);
  const bool validates = size.samples >= kLeastToValidate;
  if (validates) {
    const double fraction =
        std::min(0.05, kMostValidationSamples / static_cast<double>(size.samples));
    data += fmt::format("  validation_fraction: {:.2g}\n", fraction);
    training += fmt::format("  eval_every: {}\n", divided_up(epochs * steps_per_epoch, 10));
  } else if (size.samples != 1) {
    data += "  validation_fraction: 0.02 # too few to choose a checkpoint by\n";
  }
  return fmt::format(
      fmt::runtime(form), fmt::arg("model", model),
      fmt::arg("tokenizer", place(tokenizer, "--tokenizer")), fmt::arg("data", data),
      fmt::arg("training", training), fmt::arg("optimizer", arguments.full ? kAdamw : kMuon),
      fmt::arg("keep_best",
               validates ? "  keep_best: 1              # for `muonctl export --best`\n" : ""));
}

}  // namespace muond::commands
