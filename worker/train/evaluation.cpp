#include "worker/train/evaluation.h"

#include "common/formats/experiment.h"
#include "core/base/fail.h"
#include "core/base/parts.h"
#include "core/base/stopwatch.h"
#include "worker/job/job_inputs.h"
#include "worker/job/job_routes.h"
#include "worker/train/engine.h"
#include "worker/train/environment.h"
#include "worker/train/generation.h"
#include "worker/train/kernel_check.h"
#include "worker/train/world.h"

namespace muond {

v1::Evaluation evaluate_job(const v1::HelperRequest::Evaluate& request,
                            const std::function<void(const std::string&)>& tell) {
  v1::Job job = request.job();
  v1::Training& training = *job.mutable_training();
  training.clear_optimizer_cpu_offload();
  training.clear_routes();
  v1::Route& all = *training.add_routes();
  all.set_match("*");
  all.set_to("frozen");
  job.mutable_resources()->set_weights("replicated");

  World world(attempt_alone(job), 0);
  prepare_process(job, world.device());
  const std::unique_ptr<Workload> workload = make_workload(job, request.code(), Purpose::kTrain);
  check_opened_inputs(request.inputs(), workload.get(),
                      "put it back, or take it as it is by naming that key in --set");
  if (!is_evaluated(job, *workload))
    refuse_key("data.validation",
               "is missing; name the files to score with --set data.validation=");
  workload->load_code(world.device());

  StartingPoint start{.is_origin = true};
  if (!request.checkpoint().empty()) start.checkpoint.emplace(request.checkpoint());
  if (start.checkpoint && request.ema()) start.checkpoint->use_average();
  std::vector<std::string> warnings;
  const v1::Environment environment =
      settle_environment(job, world.host(), world.device(), nullptr, warnings);
  check_fused_kernels(job, *workload, world.device(), environment, nullptr, world.host());
  Engine engine(job, *workload, routes_of(job, *workload).parameters, environment, world.device(),
                world.host(), world.on_device());
  engine.start_from(start);
  workload->drop_initial_values();
  const Stopwatch elapsed;
  const auto go_on = [&] {
    tell(fmt::format("scoring {} batches: {:.0f} s", workload->validation_batches(),
                     elapsed.seconds()));
    return false;
  };
  v1::Evaluation found = engine.evaluate(go_on).value_or(v1::Evaluation());
  std::ignore = Generator(job, *workload, request.tokenizer())
                    .add_samples(engine, world.host(), go_on, found);
  for (const std::string& warning : workload->warnings()) found.add_notes(warning);
  if (world.device().is_cuda() && simulated_gpu_library() != nullptr)
    found.add_notes(kSimulatorWarning);
  return found;
}

}  // namespace muond
