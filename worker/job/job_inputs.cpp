#include "worker/job/job_inputs.h"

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
  return inputs;
}

}  // namespace muond
