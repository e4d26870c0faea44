#include <fcntl.h>

#include <iostream>

#include "client/fine_tuning_job.h"
#include "client/requests.h"
#include "client/text.h"
#include "core/base/fail.h"

namespace muond::commands {
namespace {

constexpr std::pair<std::string_view, std::string_view> kStarter[]{
#include "starter_job.inc"
};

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

}  // namespace

int init(const Arguments& arguments) {
  const fs::path job = arguments.path.empty() ? "job.yaml" : arguments.path;
  if (fs::exists(job)) {
    fail(ErrorKind::kRefused, "{} exists; give another name, as in `muonctl init other.yaml`",
         job.string());
  }
  if (arguments.from.empty() && (arguments.full || !arguments.tokenizer.empty()))
    fail(ErrorKind::kInvalid, "--full and --tokenizer go with --from");
  std::string text = arguments.from.empty() ? std::string(kStarter[0].second)
                                            : fine_tuning_job(kStarter[1].second, job, arguments);
  if (!arguments.data.empty())
    replace(text, "train: input.txt", "train: " + seen_from(job, arguments.data, "--data"));
  if (daemon_has_gpus())
    replace(text, "fp32           # or bf16",
            "bf16           # or fp32, which is much slower on a GPU");
  File(job, O_WRONLY | O_CREAT | O_EXCL).write(text);
  const std::string& data = arguments.data;
  if (!data.empty() && data.find_first_of("*?[~") == std::string::npos && !fs::exists(data) &&
      !fs::exists(data + ".idx"))
    std::cerr << printable("warning: there is no file or folder " + data) << "\n";
  std::cerr << printable(fmt::format(
                   "wrote {0}; {1}`muonctl submit {0} --wait` checks and trains it", job.string(),
                   arguments.data.empty() ? "set its data.train, and " : ""))
            << "\n";
  return 0;
}

}  // namespace muond::commands
