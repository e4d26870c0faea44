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

}  // namespace

int init(const Arguments& arguments) {
  const fs::path job = arguments.path.empty() ? "job.yaml" : arguments.path;
  if (fs::exists(job)) {
    fail(ErrorKind::kRefused, "{} exists; give another name, as in `muonctl init other.yaml`",
         job.string());
  }
  std::string text(kStarter[0].second);
  if (!arguments.data.empty()) {
    // A JSON string is a YAML string too.
    const nlohmann::json quoted = checked(seen_from(job, arguments.data), "--data");
    replace(text, "input.txt", quoted.dump());
  }
  if (daemon_has_gpus())
    replace(text, "fp32           # or bf16",
            "bf16           # or fp32, which is much slower on a GPU");
  File(job, O_WRONLY | O_CREAT | O_EXCL).write(text);
  std::cerr << printable(fmt::format("wrote {0}; {1}`muonctl submit {0} --wait` trains it",
                                     job.string(),
                                     arguments.data.empty() ? "set its data.train, and " : ""))
            << "\n";
  return 0;
}

}  // namespace muond::commands
