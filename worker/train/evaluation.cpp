#include "worker/train/evaluation.h"

#include "core/base/fail.h"
#include "core/base/parts.h"
#include "worker/job/job_routes.h"
#include "worker/train/engine.h"
#include "worker/train/environment.h"
#include "worker/train/kernel_check.h"
#include "worker/train/world.h"

namespace muond {

v1::Evaluation evaluate_job(v1::Job job, const fs::path& code,
                            const std::optional<fs::path>& checkpoint, bool uses_average) {
  v1::Training& training = *job.mutable_training();
  training.clear_optimizer_cpu_offload();
  training.clear_routes();
  v1::Route& all = *training.add_routes();
  all.set_match("*");
  all.set_to("frozen");
  job.mutable_resources()->set_weights("replicated");

  World world(attempt_alone(job), 0);
  prepare_process(job, world.device());
  const std::unique_ptr<Workload> workload = make_workload(job, code, Purpose::kTrain);
  if (workload->validation_batches() == 0)
    refuse_key("data.validation",
               "is missing; name the files to score with --set data.validation=");
  workload->load_code(world.device());

  StartingPoint start{.is_origin = true};
  if (checkpoint) start.checkpoint.emplace(*checkpoint);
  if (start.checkpoint && uses_average) start.checkpoint->use_average();
  std::vector<std::string> warnings;
  const v1::Environment environment =
      settle_environment(job, world.host(), world.device(), nullptr, warnings);
  check_fused_kernels(job, *workload, world.device(), environment, nullptr, world.host());
  Engine engine(job, *workload, routes_of(job, *workload).parameters, environment, world.device(),
                world.host(), world.on_device());
  engine.start_from(start);
  workload->drop_initial_values();
  v1::Evaluation found = engine.evaluate([] { return false; }).value_or(v1::Evaluation());
  for (const std::string& warning : workload->warnings()) found.add_notes(warning);
  if (world.device().is_cuda() && simulated_gpu_library() != nullptr)
    found.add_notes(kSimulatorWarning);
  return found;
}

}  // namespace muond
