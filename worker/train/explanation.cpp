#include "worker/train/explanation.h"

#include "common/formats/experiment.h"
#include "common/formats/model_kind.h"
#include "core/base/fail.h"
#include "core/base/stopwatch.h"
#include "core/base/wording.h"
#include "worker/job/job_inputs.h"
#include "worker/job/job_routes.h"
#include "worker/report/sample_list.h"
#include "worker/train/engine.h"
#include "worker/train/environment.h"
#include "worker/train/world.h"

namespace muond {
namespace {

using Request = v1::HelperRequest::Explain;
using Tell = std::function<void(const std::string&)>;

constexpr int kMostSamples = 8192;
constexpr int kLargestShown = 8;
constexpr std::string_view kRemedy = "put it back";

// One of the two may be null.
void list_samples(const Request& request, const Workload* workload, const TokenDataset* tokens,
                  v1::Explanation& found) {
  const v1::Job& job = request.job();
  const std::int64_t first = request.first_sample() / job.training().micro_batch_size();
  std::vector<std::pair<int, Sample>> all;
  int number = 0;
  for (; number < lanes_of(job).micro_batches && all.size() < kMostSamples; ++number) {
    for (Sample& sample :
         tokens != nullptr ? tokens->samples(first + number) : workload->samples(first + number))
      all.emplace_back(number, std::move(sample));
  }
  if (number < lanes_of(job).micro_batches || all.size() > kMostSamples) {
    all.resize(kMostSamples);
    found.add_notes(fmt::format("these are the step's first {} samples", kMostSamples));
  }
  SampleList list(job, tokens, RunFolder(request.run_dir()).tokenizer());
  for (const auto& [micro_batch, sample] : all)
    list.add(sample, std::ssize(all), found).set_micro_batch(micro_batch);
}

void score_samples(const Request& request, Engine& engine, const Tell& tell,
                   v1::Explanation& found) {
  const std::int64_t first = request.first_sample() / request.job().training().micro_batch_size();
  std::map<int, std::int64_t> counts;
  for (int done = 0; v1::Explanation::Sample& sample : *found.mutable_samples()) {
    tell(fmt::format("scoring the step's samples: {} of {}", ++done, found.samples_size()));
    const PassResult alone =
        engine.score_sample(first + sample.micro_batch(), counts[sample.micro_batch()]++);
    sample.set_targets(alone.targets);
    if (const double loss = alone.loss.item<double>() / alone.targets; std::isfinite(loss))
      sample.set_loss(loss);
  }
}

void note_gap_of_samples(v1::Explanation& found) {
  double total = 0;
  double targets = 0;
  for (const v1::Explanation::Sample& sample : found.samples()) {
    total += sample.loss() * sample.targets();
    targets += sample.targets();
  }
  const double loss = found.recomputed().loss();
  if (!found.recomputed().has_loss() || std::abs(total / targets - loss) <= std::abs(loss) / 100)
    return;
  found.add_notes(
      fmt::format("each sample was scored alone, in evaluation mode. Their mean is {:.4g}, so "
                  "dropout, noise or "
                  "the other samples have a part in the step's loss",
                  total / targets));
}

void add_largest(std::vector<v1::ParameterStats> all, double (v1::ParameterStats::*size)() const,
                 google::protobuf::RepeatedPtrField<v1::ParameterStats>& largest) {
  std::ranges::stable_sort(all, std::greater(), size);
  largest.Assign(all.begin(), all.begin() + std::min<std::int64_t>(kLargestShown, std::ssize(all)));
}

void recompute(const Request& request, const Workload& workload, World& world, const Tell& tell,
               v1::Explanation& found) {
  const v1::Job& job = request.job();
  StartingPoint start{.is_origin = request.is_origin()};
  if (!request.checkpoint().empty()) start.checkpoint.emplace(request.checkpoint());
  const bool is_own = start.checkpoint && !start.is_origin;
  std::vector<std::string> changes;
  const v1::Environment environment =
      settle_environment(job, world.host(), world.device(), &request.environment(), changes);
  for (const std::string& change : changes) found.add_notes(change.substr(0, change.rfind(':')));
  const JobRoutes routes =
      is_own ? saved_routes_of(job, workload, saved_parameters(start.checkpoint->manifest()))
             : routes_of(job, workload);
  Engine engine(job, workload, routes.parameters, environment, world.device(), world.host(),
                world.on_device());
  engine.start_from(start);
  workload.drop_initial_values();

  const Stopwatch elapsed;
  for (const std::int64_t first = engine.step(); engine.step() + 1 < request.step();) {
    engine.train_step();
    const double pace = elapsed.seconds() / static_cast<double>(engine.step() - first);
    tell(fmt::format("recomputing: step {} of {}, {:.0f} s left", engine.step(), request.step(),
                     pace * static_cast<double>(request.step() - engine.step() + 1)));
  }
  list_samples(request, &workload, workload.tokens(), found);
  score_samples(request, engine, tell, found);
  const Engine::Step step = engine.train_step(/*measures=*/true);
  v1::Explanation::Recomputed& again = *found.mutable_recomputed();
  if (step.metrics.has_loss()) again.set_loss(step.metrics.loss());
  add_largest(step.parameters, &v1::ParameterStats::gradient_rms,
              *again.mutable_largest_gradients());
  add_largest(step.parameters, &v1::ParameterStats::update_ratio, *again.mutable_largest_updates());
  if (!step.non_finite.empty())
    found.add_notes("the gradient of " + first_few(step.non_finite, kLargestShown) +
                    " is not finite");
  note_gap_of_samples(found);
}

}  // namespace

bool needs_model(const Request& request) {
  return request.recomputes() || !kind_of(request.job().model()).is_language_model;
}

v1::Explanation explain_step(const Request& request, const Tell& tell) {
  const v1::Job& job = request.job();
  const RunFolder folder(request.run_dir());
  const v1::Inputs recorded = read_inputs(folder.inputs());
  v1::Explanation found;
  if (!needs_model(request)) {
    TokenDataSpec data = token_spec(job);
    if (data.vocab_size == 0) data.vocab_size = INT32_MAX;
    const TokenDataset tokens(data, batching_of(job.training()));
    check_opened_inputs(recorded, nullptr, kRemedy);
    list_samples(request, nullptr, &tokens, found);
    return found;
  }

  World world(attempt_alone(job), 0);
  prepare_process(job, world.device());
  const std::unique_ptr<Workload> workload = make_workload(job, folder.code(), Purpose::kTrain);
  check_opened_inputs(recorded, workload.get(), kRemedy);
  if (request.recomputes()) {
    workload->load_code(world.device());
    recompute(request, *workload, world, tell, found);
    return found;
  }
  if (!request.checkpoint().empty())
    load_streams(CheckpointReader(request.checkpoint()), job, *workload);
  list_samples(request, workload.get(), nullptr, found);
  return found;
}

}  // namespace muond
