#include "server/runs/tools/export_target.h"

#include <algorithm>

#include "common/formats/experiment.h"
#include "common/formats/run_folder.h"
#include "core/base/fail.h"
#include "server/job/job_paths.h"

namespace muond {
namespace {

// A path that is out of reach from here is not the same place as any other.
bool is_same_place(const fs::path& a, const fs::path& b) {
  std::error_code unknown;
  return fs::equivalent(a, b, unknown);
}

std::vector<std::string> paths_read_by(v1::Job job, const RunFolder& folder) {
  std::vector<std::string> paths;
  for (const std::vector<JobPath>& given : {model_paths(job), data_paths(job)}) {
    for (const JobPath& one : given) paths.push_back(*one.path);
  }
  if (!fs::exists(folder.tokenizer())) paths.push_back(job.data().tokenizer());
  try {
    // The run's inputs show where the links in a model's folder lead.
    const v1::Inputs inputs = read_inputs(folder.inputs());
    for (const v1::Inputs::File& file : inputs.files()) paths.push_back(file.path());
  } catch (const std::runtime_error&) {
    return paths;  // One run's trouble does not stop another's export.
  }
  return paths;
}

}  // namespace

void refuse_inside_home(const DaemonHome& home, const fs::path& folder) {
  std::error_code unknown;
  const fs::path place = fs::weakly_canonical(folder, unknown);
  if (std::ranges::mismatch(home.root(), place).in1 != home.root().end()) return;
  fail(ErrorKind::kRefused, "{} is inside the daemon's state folder; choose another",
       folder.string());
}

void check_export_target(const DaemonHome& home, const v1::ExportRunRequest& request,
                         const std::vector<v1::StoredRun>& records) {
  const fs::path folder = request.folder();
  if (folder.empty()) return;
  if (is_same_place(request.options().base(), folder))
    fail(ErrorKind::kRefused, "{} is the run's base; choose another folder", folder.string());
  refuse_inside_home(home, folder);
  for (const v1::StoredRun& record : records) {
    const v1::Run& run = record.run();
    for (const std::string& path : paths_read_by(run.job(), RunFolder(home.runs() / run.id()))) {
      std::error_code unknown;
      const bool holds_weights = fs::path(path).extension() == ".safetensors" &&
                                 is_same_place(fs::canonical(path, unknown).parent_path(), folder);
      if (!is_same_place(path, folder) && !holds_weights) continue;
      fail(ErrorKind::kRefused,
           "run {} reads {}, which this export would change; choose another folder, or delete that "
           "run",
           run.id(), path);
    }
  }
}

}  // namespace muond
