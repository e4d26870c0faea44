#include "server/job/resolve_evaluation.h"

#include "common/formats/model_kind.h"

namespace muond {
namespace {

void resolve_best(v1::Job& job, const Origins& origins) {
  v1::Best& best = *job.mutable_training()->mutable_best();
  const std::string& metric = best.metric();
  if (!metric.starts_with("val_")) {
    origins.refuse("training.best.metric",
                   "is a result of the validation, whose names start with val_, as in val_{}",
                   metric);
  }
  const bool is_of_average = metric.ends_with("_ema");
  const std::string plain = is_of_average ? metric.substr(0, metric.rfind('_')) : metric;
  const bool is_own = plain == "val_loss";
  const bool is_of_source = plain.ends_with("/loss") && !job.data().mixture().empty();
  // A task's own scalar may end in _ema.
  if (is_of_average && (is_own || is_of_source) && !job.training().has_ema())
    origins.refuse("training.best.metric", "needs training.ema");
  if (!is_own && !is_of_source && !job.model().has_entry()) {
    origins.refuse("training.best.metric",
                   "only a task logs {}; this model has val_loss, and in a mixture val_NAME/loss",
                   metric);
  }
  if (best.has_goal()) return;
  if (!plain.ends_with("loss"))
    origins.refuse("training.best.goal", "is missing; is the best {} the min or the max?", metric);
  best.set_goal("min");
}

void check_samples(const v1::Job& job, const Origins& origins) {
  constexpr int kMostPrompts = 64;
  if (!kind_of(job.model()).is_language_model) {
    origins.refuse("training.samples",
                   "is for a language model; a task's `evaluate` can return texts");
  }
  const auto& prompts = job.training().samples().prompts();
  if (prompts.size() > kMostPrompts || std::ranges::count(prompts, "") > 0) {
    origins.refuse("training.samples.prompts", "takes up to {} texts, none of them empty",
                   kMostPrompts);
  }
}

}  // namespace

void resolve_evaluation(v1::Job& job, const Origins& origins) {
  const v1::Training& training = job.training();
  if (training.has_best()) resolve_best(job, origins);
  if (training.has_samples()) check_samples(job, origins);
  if (training.has_stop_after_evaluations() && training.eval_every() == 0)
    origins.refuse("training.stop_after_evaluations", "needs training.eval_every");
}

}  // namespace muond
