#include "server/job/written_job.h"

#include "core/base/fail.h"
#include "server/job/resolve_python.h"
#include "server/schema/binder.h"

namespace muond {

WrittenJob WrittenJob::read(const v1::JobSource& source) {
  const std::filesystem::path path = source.path();
  WrittenJob written{{}, Origins(path.empty() ? "job" : source.path())};
  read_yaml(source.yaml(), path.parent_path(), written.job, written.origins);
  if (written.job.ByteSizeLong() == 0 && source.overrides().set().empty()) {
    fail(ErrorKind::kInvalid, "{} is empty; a job needs `model`, `data` and `training`",
         written.origins.source());
  }
  written.apply(source.overrides());
  if (runs_in_python(written.job.model()) && !written.job.model().has_python() &&
      !source.python().empty())
    written.job.mutable_model()->set_python(source.python());
  if (!written.job.has_name()) written.job.set_name(path.empty() ? "job" : path.stem().string());
  return written;
}

void WrittenJob::apply(const v1::Overrides& overrides) {
  for (const std::string& assignment : overrides.set()) {
    apply_override(assignment, overrides.directory(), job, origins);
  }
}

}  // namespace muond
