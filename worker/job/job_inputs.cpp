#include "worker/job/job_inputs.h"

#include "common/formats/experiment.h"
#include "core/base/fail.h"
#include "models/data/input_file.h"

namespace muond {

v1::Inputs bind_job_inputs(const v1::Inputs& known) {
  std::vector<InputRecord> records;
  for (const v1::Inputs::File& file : known.files())
    records.push_back({file.key(), file.path(), file.digest(), file.sampled(), file.stamp()});
  v1::Inputs inputs;
  for (const InputRecord& record : bind_inputs(records)) {
    v1::Inputs::File& file = *inputs.add_files();
    file.set_key(record.key);
    file.set_path(record.path);
    file.set_digest(record.digest);
    file.set_sampled(record.sampled);
    file.set_stamp(record.stamp);
  }
  return inputs;
}

v1::Inputs examine_job_inputs(const v1::Inputs& known, const Workload& workload) {
  v1::Inputs inputs = bind_job_inputs(known);
  if (const auto samples = workload.digest_samples(known.samples().count())) {
    inputs.mutable_samples()->set_count(samples->count);
    inputs.mutable_samples()->set_digest(samples->digest);
  }
  const Workload::TaskData data = workload.task_data().value_or(Workload::TaskData{
      {known.task_data().begin(), known.task_data().end()},
      {known.task_reads_elsewhere().begin(), known.task_reads_elsewhere().end()}});
  inputs.mutable_task_data()->Assign(data.own.begin(), data.own.end());
  inputs.mutable_task_reads_elsewhere()->Assign(data.elsewhere.begin(), data.elsewhere.end());
  return inputs;
}

void check_opened_inputs(const v1::Inputs& recorded, const Workload* workload,
                         std::string_view remedy) {
  const v1::Inputs now = workload != nullptr && recorded.samples().count() > 0
                             ? examine_job_inputs(recorded, *workload)
                             : bind_job_inputs(recorded);
  const auto is_in_both = [&](const std::string& key) {
    const auto has = [&](const v1::Inputs& inputs) {
      return std::ranges::count(inputs.files(), key, &v1::Inputs::File::key) > 0;
    };
    return key == "model.entry" || (has(recorded) && has(now));
  };
  const auto change =
      changed_input(inputs_under(recorded, is_in_both), inputs_under(now, is_in_both));
  if (!change) return;
  fail(ErrorKind::kInvalid, "what the run reads has changed since it was submitted: {}; {}",
       *change, remedy);
}

}  // namespace muond
