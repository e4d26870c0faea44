#include "server/job/resolve_python.h"

#include <filesystem>

namespace muond {
namespace {

void resolve_task(v1::Job& job, const Origins& origins) {
  const std::string name = std::filesystem::path(job.model().entry()).filename();
  const std::size_t colon = name.rfind(':');
  if (colon == std::string::npos || colon == 0 || colon + 1 == name.size())
    origins.refuse("model.entry", "must name a function too, as in \"train.py:build\"");
  if (job.model().has_from())
    origins.refuse("model.from",
                   "a `python` model loads what it needs itself; pass the path in model.args");
  v1::Data others = job.data();
  others.clear_workers();
  others.clear_skip_steps();
  others.clear_skipped_samples();
  others.clear_validation_fraction();
  others.clear_validation_split();
  if (others.ByteSizeLong() > 0) {
    origins.refuse("data",
                   "a `python` model brings its own data, and takes only `workers`, `skip_steps`, "
                   "`validation_fraction` and `validation_split` here; pass paths in model.args");
  }
  job.mutable_data()->set_workers(job.data().workers());
  if (job.training().activation_checkpointing()) {
    origins.refuse("training.activation_checkpointing",
                   "is not for a `python` model, whose own code can call torch.utils.checkpoint");
  }
}

void resolve_transformers(v1::Model& model, const Origins& origins) {
  if (!model.has_from() && model.config().fields().count("model_type") == 0) {
    origins.refuse("model",
                   "needs `from`, a Hugging Face folder, or a `config` with a `model_type`");
  }
  if (model.has_lora() && !model.lora().has_alpha())
    model.mutable_lora()->set_alpha(model.lora().rank());
}

}  // namespace

void resolve_python(v1::Job& job, const Origins& origins) {
  if (!job.model().has_python())
    origins.refuse("model.python", "is missing, and there is no `python` on the submitter's PATH");
  job.model().type() == "python" ? resolve_task(job, origins)
                                 : resolve_transformers(*job.mutable_model(), origins);
}

}  // namespace muond
