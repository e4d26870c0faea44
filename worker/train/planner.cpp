#include "worker/train/planner.h"

#include <ATen/ops/empty.h>
#include <google/protobuf/util/message_differencer.h>

#include "common/formats/model_kind.h"
#include "core/base/fail.h"
#include "worker/checkpoint/checkpoint_reader.h"
#include "worker/checkpoint/snapshot.h"
#include "worker/checkpoint/upgrade.h"
#include "worker/job/fork_rates.h"
#include "worker/job/job_inputs.h"
#include "worker/job/job_routes.h"
#include "worker/job/job_settings.h"
#include "worker/job/job_workload.h"
#include "worker/report/rate_notes.h"
#include "worker/train/generation.h"
#include "worker/train/rank_plans.h"

namespace muond {
namespace {

v1::ParameterPlan describe(const Parameter& parameter, const OptimizerSettings& settings,
                           NsHardware hardware) {
  v1::ParameterPlan plan;
  plan.set_name(parameter.spec.name);
  plan.mutable_shape()->Assign(parameter.spec.shape.begin(), parameter.spec.shape.end());
  plan.mutable_aliases()->Assign(parameter.spec.aliases.begin(), parameter.spec.aliases.end());
  plan.set_route(word_of(parameter.route));
  plan.set_reason(parameter.reason);
  if (parameter.route != Route::kFrozen) {
    plan.set_lr_scale(parameter.lr_scale);
    plan.set_weight_decay(weight_decay_of(parameter, settings));
  }
  v1::MatrixPlan* run = nullptr;
  for (const std::int64_t rows : parameter.matrix_rows) {
    if (run == nullptr || run->rows() != rows) {
      run = plan.add_matrices();
      run->set_rows(rows);
      run->set_cols(parameter.cols);
      run->set_scale(update_scale(settings.muon, parameter, rows));
      const Shape taken = orthogonalized_shape(settings.muon, rows, parameter.cols);
      const bool is_whole = taken.rows == rows && taken.cols == parameter.cols;
      run->set_method(choose_ns_method(settings, hardware, taken.rows, taken.cols).describe() +
                      (is_whole ? "" : fmt::format(" on {}x{}", taken.rows, taken.cols)));
    }
    run->set_count(run->count() + 1);
  }
  return plan;
}

v1::ConversationsPlan describe(const ConversationCounts& counts) {
  v1::ConversationsPlan plan;
  plan.set_source(counts.key);
  plan.set_conversations(counts.conversations);
  plan.set_sequences(counts.sequences);
  plan.set_tokens(counts.tokens);
  plan.set_targets(counts.targets);
  plan.set_cut(counts.cut);
  plan.set_cut_tokens(counts.cut_tokens);
  plan.set_dropped(counts.dropped);
  plan.set_longest(counts.longest);
  plan.set_unused(counts.unused);
  for (const auto& [text, is_target] : counts.sample) {
    v1::ConversationsPlan::Part& part = *plan.add_sample();
    part.set_text(text);
    part.set_is_target(is_target);
  }
  return plan;
}

// A micro-batch's matmuls. Where the model cannot count them, every token meets every matrix.
double pass_flops(const v1::Job& job, const Workload& workload,
                  const std::vector<Parameter>& parameters) {
  std::vector<at::Tensor> weights;
  double per_token = 0;
  for (const Parameter& p : parameters) {
    const bool trains = p.route != Route::kFrozen;
    weights.push_back(at::empty(p.spec.shape, at::kMeta).set_requires_grad(trains));
    const bool is_looked_up = p.spec.role == Role::kEmbedding && p.spec.aliases.empty();
    if (!is_looked_up) per_token += static_cast<double>(p.rows * p.cols * (trains ? 6 : 4));
  }
  const double counted = workload.flops(weights);
  return counted > 0 ? counted
                     : per_token * job.training().micro_batch_size() * job.data().sequence_length();
}

void add_newton_schulz_share(v1::Plan& plan, double micro_batch_flops) {
  const v1::Job& job = plan.job();
  double iterations = 0;
  double passes = 0;
  for (const v1::RankPlan& rank : plan.ranks()) {
    iterations = std::max(iterations, rank.newton_schulz_flops());
    passes = std::max(passes, micro_batch_flops * static_cast<double>(rank.lanes()) *
                                  lanes_of(job).micro_batches / lanes_of(job).count);
  }
  if (passes > 0 && iterations > 0)
    plan.set_newton_schulz_share(iterations / (iterations + passes));
}

JobRoutes routes_for(const v1::HelperRequest::PlanJob& request, const v1::Job& job,
                     const Workload& workload) {
  if (!request.has_resumes()) return routes_of(job, workload);
  std::vector<SavedParameter> saved;
  try {
    saved = saved_parameters(read_upgraded_manifest(request.resumes()));
  } catch (const Error&) {
    // The run itself waits for a checkpoint that is out of reach, or passes over a damaged one.
    return routes_of(job, workload);
  }
  return saved_routes_of(job, workload, saved);
}

// A job's model, and what its files hold.
struct Examined {
  explicit Examined(const v1::HelperRequest::PlanJob& request)
      : workload(make_workload(request.job(), request.code(),
                               request.has_inputs() ? Purpose::kAdmit : Purpose::kPlan)),
        inputs(request.has_inputs() ? examine_job_inputs(request.inputs(), *workload)
                                    : v1::Inputs()),
        data_digest(workload->data_digest()) {}

  std::unique_ptr<Workload> workload;
  v1::Inputs inputs;
  std::string data_digest;
};

// Jobs that are equal in this share an Examined. The seed changes no shape and no count.
v1::Job examined_part(v1::Job job) {
  job.clear_name();
  job.clear_labels();
  job.clear_optimizer();
  job.clear_learning_rate();
  v1::Training& training = *job.mutable_training();
  const v1::Muon muon = training.muon();
  training.clear_muon();
  if (muon.has_qk_clip()) training.mutable_muon()->set_qk_clip(muon.qk_clip());
  training.clear_adamw();
  training.clear_optimizer();
  training.clear_max_grad_norm();
  training.clear_seed();
  training.clear_steps();
  return job;
}

// Returns whether the loss needs the whole batch at once.
bool choose_micro_batch(v1::Plan& plan, const Workload& workload, bool names_lanes) {
  v1::Training& training = *plan.mutable_job()->mutable_training();
  const std::string why = workload.why_batches_stay_whole();
  plan.set_micro_batch_reason(why.empty() ? "the loss is a mean over independent samples" : why);
  if (why.empty()) return false;
  if (names_lanes && training.lanes() > 1)
    refuse_key("training.lanes", "needs training.micro_batch_size, since {}", why);
  training.set_micro_batch_size(training.batch_size());
  training.set_lanes(1);
  return true;
}

void check_evaluation(const v1::Job& job, const Workload& workload) {
  std::ignore = Generator(job, workload, {});
  const v1::Training& training = job.training();
  const bool is_of_task = training.has_best() && !training.best().metric().starts_with("val_loss");
  if (workload.validation_batches() > 0 || (is_of_task && workload.judges())) return;
  for (const auto& [key, is_set] :
       {std::pair{"checkpoint.keep_best", job.checkpoint().keep_best() > 0},
        std::pair{"training.best", training.has_best()},
        std::pair{"training.stop_after_evaluations", training.has_stop_after_evaluations()}}) {
    if (is_set) refuse_key(key, "goes by the validation loss, and the job has no validation data");
  }
}

// `parent` is empty but for a fork.
void check_streams(const v1::Job& job, const v1::Manifest& parent) {
  const v1::Training& now = job.training();
  const v1::Training& before = parent.job().training();
  if (!parent.has_streams() ||
      (now.batch_size() == before.batch_size() && now.lanes() == before.lanes() &&
       now.micro_batch_size() == before.micro_batch_size()))
    return;
  refuse_key("training.batch_size",
             "each lane has a stream of its own, so a fork keeps its parent's batch_size ({}), "
             "micro_batch_size ({}) and lanes ({})",
             before.batch_size(), before.micro_batch_size(), before.lanes());
}

v1::HelperReply plan_of(const v1::HelperRequest::PlanJob& request, const Examined& examined) {
  v1::HelperReply reply;
  v1::Plan& plan = *reply.mutable_plan();
  const v1::Job& job = *plan.mutable_job() = request.job();
  const Workload* workload = examined.workload.get();
  const bool is_whole =
      request.probes_loss() && choose_micro_batch(plan, *workload, request.names_lanes());
  const v1::Manifest manifest =
      request.has_forks() ? read_upgraded_manifest(request.forks()) : v1::Manifest();
  if (request.has_forks()) join_parents_rates(*plan.mutable_job(), manifest);
  const JobRoutes routes = routes_for(request, job, *workload);
  const NsHardware hardware =
      detect_hardware(job.resources().device() == "cuda" ? at::kCUDA : at::kCPU);
  const int ranks = job.resources().ranks();
  *plan.mutable_placement() = request.placement();
  const SessionPlan session = choose_session(plan, *workload, routes.parameters, hardware);
  const OptimizerSettings& settings = session.settings.optimizer;
  const std::vector<Parameter>& parameters = session.parameters;
  if (std::ranges::all_of(parameters,
                          [](const Parameter& p) { return p.route == Route::kFrozen; })) {
    throw Error(ErrorKind::kInvalid,
                "training.routes freezes every parameter, so there is nothing to train",
                "training.routes");
  }

  if (!request.has_inputs()) plan.set_suggestion(suggest_expert_ranks(plan, *workload, session));
  if (request.has_inputs()) {
    *reply.mutable_inputs() = examined.inputs;
    if (examined.inputs.has_samples() && examined.inputs.samples().count() == 0 &&
        !workload->has_streams()) {
      plan.add_notes(
          "a sample differs when it is loaded again under the same seed, so another rank count or "
          "a restart will give other bits; draw from the generators of torch, NumPy or `random`");
    }
  }
  add_newton_schulz_share(plan, pass_flops(job, *workload, parameters));
  plan.set_data_digest(examined.data_digest);
  for (const Parameter& parameter : parameters) {
    *plan.add_parameters() = describe(parameter, settings, hardware);
    plan.set_parameter_count(plan.parameter_count() + parameter.rows * parameter.cols);
  }
  plan.set_epoch_samples(workload->epoch_samples());
  for (const ConversationCounts& counts : workload->conversations())
    *plan.add_conversations() = describe(counts);
  check_evaluation(job, *workload);
  if (workload->has_streams()) check_streams(job, manifest);
  if (!request.tokenizer().empty()) workload->save_tokenizer(request.tokenizer());
  if (job.training().eval_every() == 0 && job.checkpoint().keep_best() > 0)
    plan.add_notes(
        "checkpoint.keep_best has only the last step to choose from; set training.eval_every");

  if (job.training().has_muon() && session.shards.matrices.empty()) {
    plan.add_notes("training.optimizer is muon, but no parameter takes the Muon route");
  }
  if (job.has_data() && job.training().lanes() < ranks) {
    plan.add_notes(
        fmt::format("only {} of the {} ranks run the model, since each needs a lane; a smaller "
                    "training.micro_batch_size gives more lanes{}",
                    job.training().lanes(), ranks,
                    is_whole ? ", but then the loss sees only that many samples at once" : ""));
    plan.add_placement_notes(*plan.notes().rbegin());
  }
  if (job.resources().expert_ranks() > 1 && session.settings.memory.experts.count() == 0)
    plan.add_notes("resources.expert_ranks has no effect, since no layer has experts");
  for (const std::int64_t step : job.training().profile_steps()) {
    if (step <= job.training().steps()) continue;
    plan.add_notes(
        fmt::format("training.profile_steps has {}, which is after the last step", step));
    break;
  }
  for (const std::string& warning : workload->warnings()) plan.add_notes(warning);
  for (const std::string& note : routes.warnings) plan.add_notes(note);
  for (const std::string& note :
       rate_notes(job, parameters, request.has_forks() ? &manifest : nullptr))
    plan.add_notes(note);
  if (request.has_forks()) {
    if (!manifest.base_digest().empty())
      check_base(manifest, job.model().from(), workload->base_digest());
    const std::vector<SavedParameter> saved = saved_parameters(manifest);
    const std::vector<Inherited> inherited =
        inherit_compatible(saved, optimizer_settings(manifest.job()), parameters, settings);
    for (const std::string& line : describe_inherited(inherited, parameters, settings)) {
      plan.add_fork_keeps(line);
    }
    if (manifest.has_buffers() && kind_of(job.model()).is_built_in)
      plan.add_fork_keeps("kept the routers' biases");
    if (job.training().has_ema()) {
      plan.add_fork_keeps(manifest.job().training().has_ema()
                              ? "kept the average of the weights"
                              : "started the average from the weights");
    }
  }
  return reply;
}

}  // namespace

v1::HelperReply plan_job(const v1::HelperRequest::PlanJob& request) {
  return plan_of(request, Examined(request));
}

v1::HelperReply plan_jobs(const v1::HelperRequest::PlanJobs& request,
                          const std::function<void(const std::string&)>& tell) {
  v1::HelperReply reply;
  std::optional<Examined> examined;
  v1::Job examined_job;
  for (v1::HelperRequest::PlanJob job : request.jobs()) {
    tell(fmt::format("checking the sweep's runs: {} of {}", reply.each_size() + 1,
                     request.jobs_size()));
    const v1::Job part = examined_part(job.job());
    if (!examined || !google::protobuf::util::MessageDifferencer::Equals(part, examined_job)) {
      // Files that have been read in full are not read again.
      if (examined) *job.mutable_inputs() = examined->inputs;
      examined.emplace(job);
      examined_job = part;
    }
    *reply.add_each() = plan_of(job, *examined);
  }
  return reply;
}

}  // namespace muond
