#include <fcntl.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "client/requests.h"
#include "client/text.h"
#include "core/base/fail.h"

namespace muond::commands {
namespace {

constexpr std::pair<std::string_view, std::string_view> kStarter[]{
#include "starter_job.inc"
};

// The data's path as the job file must give it, since a job's relative paths start at that file.
std::string seen_from(const fs::path& job, const std::string& data) {
  const fs::path path = data;
  if (path.is_absolute() || data.starts_with("~/") || !job.has_parent_path()) return data;
  return fs::absolute(path).lexically_normal();
}

// A job can be written where no daemon starts, so a failure to ask counts as no GPU.
bool daemon_has_gpus() {
  try {
    return Connection().call(&Stub::GetStatus, v1::GetStatusRequest()).auto_device() == "cuda";
  } catch (const Error&) {
    return false;
  }
}

void replace(std::string& text, std::string_view before, std::string_view after) {
  text.replace(text.find(before), before.size(), after);
}

// A JSON string is a YAML string too.
std::string quoted_text(const std::string& text, std::string_view flag) {
  return nlohmann::json(checked(text, flag)).dump();
}

// Asks the daemon what kind of model it is, which also downloads one from the Hub.
std::string fine_tuning_job(const fs::path& job, const Arguments& arguments) {
  constexpr int kUsualLength = 1024;
  v1::JobSource trial;
  trial.set_yaml("{data: {train: none, sequence_length: 1}, training: {steps: 1, batch_size: 1}}");
  trial.set_path(checked(fs::absolute(job), "the path"));
  *trial.mutable_overrides() =
      overrides_of({.set = {"model.from=" + quoted_text(arguments.from, "--from")}});

  std::string text(kStarter[1].second);
  int length = kUsualLength;
  try {
    Connection daemon;
    const v1::Job found = call_showing_progress(daemon, &Stub::ResolveJob, trial);
    length = std::min(length, found.model().max_position_embeddings());
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("`model.type: transformers`") == std::string::npos)
      throw;
    replace(text, "  from:", "  type: transformers\n  from:");
  }
  const std::string model = quoted_text(
      fs::exists(arguments.from) ? seen_from(job, arguments.from) : arguments.from, "--from");
  replace(text, "LENGTH", std::to_string(length));
  replace(text, "tokenizer: MODEL", "tokenizer: " + model);
  replace(text, "from: MODEL", "from: " + model);
  return text;
}

}  // namespace

int init(const Arguments& arguments) {
  const fs::path job = arguments.path.empty() ? "job.yaml" : arguments.path;
  if (fs::exists(job)) {
    fail(ErrorKind::kRefused, "{} exists; give another name, as in `muonctl init other.yaml`",
         job.string());
  }
  std::string text =
      arguments.from.empty() ? std::string(kStarter[0].second) : fine_tuning_job(job, arguments);
  if (!arguments.data.empty())
    replace(text, "train: input.txt",
            "train: " + quoted_text(seen_from(job, arguments.data), "--data"));
  if (daemon_has_gpus())
    replace(text, "fp32           # or bf16",
            "bf16           # or fp32, which is much slower on a GPU");
  File(job, O_WRONLY | O_CREAT | O_EXCL).write(text);
  const std::string& data = arguments.data;
  if (!data.empty() && data.find_first_of("*?[~") == std::string::npos && !fs::exists(data) &&
      !fs::exists(data + ".idx"))
    std::cerr << printable("warning: there is no file or folder " + data) << "\n";
  std::cerr << printable(fmt::format("wrote {0}; {1}`muonctl submit {0} --wait` trains it",
                                     job.string(),
                                     arguments.data.empty() ? "set its data.train, and " : ""))
            << "\n";
  return 0;
}

}  // namespace muond::commands
