#include "server/job/deepmd_blocks.h"

#include <algorithm>

#include "server/schema/binder.h"
#include "server/schema/keys.h"

namespace muond {
namespace {

// Records the pasted key's line for the native key too, so that later errors point at what the user
// wrote. Refuses a setting that is given under both.
void claim(Origins& origins, const std::string& pasted, const std::string& native, bool is_taken) {
  if (is_taken) {
    origins.refuse(pasted, "is the same setting as {} ({}); keep one", native,
                   origins.place_of(native));
  }
  origins.record(native, origins.place_of(pasted));
}

// With the defaults that DeePMD-kit gives PyTorch's optimizers of these names.
void translate_adam(const v1::DeepmdOptimizer& from, v1::Training& training, Origins& origins) {
  std::vector<const google::protobuf::FieldDescriptor*> given;
  v1::DeepmdOptimizer::GetReflection()->ListFields(from, &given);
  for (const auto* field : given) {
    const std::string key(field->name());
    if (key != "type" && key != "lr" && key != "weight_decay" && !key.starts_with("adam_"))
      origins.refuse("optimizer." + key, "is a key of HybridMuon, and the type is {}", from.type());
  }
  if (from.type() == "Adam" && from.weight_decay() > 0) {
    origins.refuse("optimizer.weight_decay",
                   "Adam would add it to the gradient, which muond does not do; write `type: "
                   "AdamW`, which decays the weights");
  }
  v1::AdamW& adamw = *training.mutable_adamw();
  claim(origins, "optimizer.type", "training.optimizer", training.has_optimizer());
  claim(origins, "optimizer.type", "training.adamw.betas", !adamw.betas().empty());
  claim(origins, "optimizer.type", "training.adamw.weight_decay", adamw.has_weight_decay());
  training.set_optimizer("adamw");
  adamw.add_betas(from.has_adam_beta1() ? from.adam_beta1() : 0.9);
  adamw.add_betas(from.has_adam_beta2() ? from.adam_beta2() : 0.999);
  adamw.set_weight_decay(std::max(0.0, from.weight_decay()));
  if (!from.has_lr()) return;
  claim(origins, "optimizer.lr", "training.adamw.lr", adamw.has_lr());
  adamw.set_lr(from.lr());
}

void copy_value(const v1::DeepmdOptimizer& from, const Field* pasted, v1::Muon& to,
                const Field* native) {
  const auto& get = *v1::DeepmdOptimizer::GetReflection();
  const auto& set = *v1::Muon::GetReflection();
  if (pasted->cpp_type() == Field::CPPTYPE_BOOL) {
    set.SetBool(&to, native, get.GetBool(from, pasted));
  } else if (pasted->cpp_type() == Field::CPPTYPE_DOUBLE) {
    set.SetDouble(&to, native, get.GetDouble(from, pasted));
  } else {
    set.SetString(&to, native, get.GetString(from, pasted));
  }
}

void translate_optimizer(const v1::DeepmdOptimizer& from, v1::Training& training,
                         Origins& origins) {
  if (from.type() != "HybridMuon") return translate_adam(from, training, origins);
  v1::Muon& muon = *training.mutable_muon();
  claim(origins, "optimizer.type", "training.optimizer", training.has_optimizer());
  claim(origins, "optimizer.type", "training.muon.preset", muon.has_preset());
  training.set_optimizer("muon");
  muon.set_preset("deepmd");

  std::vector<const Field*> given;
  v1::DeepmdOptimizer::GetReflection()->ListFields(from, &given);
  for (const Field* pasted : given) {
    const Field* native = find_key(*v1::Muon::descriptor(), key_of(*pasted).same_as());
    if (native == nullptr) continue;
    claim(origins, fmt::format("optimizer.{}", pasted->name()),
          fmt::format("training.muon.{}", native->name()),
          v1::Muon::GetReflection()->HasField(muon, native));
    copy_value(from, pasted, muon, native);
  }
  if (muon.weight_decay() < 0) muon.set_weight_decay(0);

  if (!from.has_adam_beta1() && !from.has_adam_beta2()) return;
  claim(origins, from.has_adam_beta1() ? "optimizer.adam_beta1" : "optimizer.adam_beta2",
        "training.adamw.betas", !training.adamw().betas().empty());
  v1::AdamW defaults;
  fill_defaults(defaults, "training.adamw", muon.preset(), origins);
  training.mutable_adamw()->add_betas(from.has_adam_beta1() ? from.adam_beta1()
                                                            : defaults.betas(0));
  training.mutable_adamw()->add_betas(from.has_adam_beta2() ? from.adam_beta2()
                                                            : defaults.betas(1));
}

v1::Schedule to_schedule(const v1::DeepmdLearningRate& from, const Origins& origins) {
  constexpr double kUsualStopRate = 5e-8;
  if (from.has_stop_lr() && from.has_stop_lr_ratio())
    origins.refuse("learning_rate", "give exactly one of stop_lr and stop_lr_ratio");
  v1::Schedule to;
  to.set_type(from.has_type() ? from.type() : "exp");
  to.set_count_from(0);
  to.set_final_lr(from.has_stop_lr() ? from.stop_lr() : kUsualStopRate);
  if (from.has_stop_lr_ratio()) to.set_final_lr(from.stop_lr_ratio() * from.start_lr());
  if (from.has_warmup_steps()) to.set_warmup_steps(from.warmup_steps());
  if (from.has_warmup_ratio()) to.set_warmup_ratio(from.warmup_ratio());
  if (from.has_warmup_start_factor()) to.set_warmup_start_factor(from.warmup_start_factor());
  if (from.has_decay_steps()) to.set_decay_steps(from.decay_steps());
  if (from.has_decay_rate()) to.set_decay_rate(from.decay_rate());
  if (from.has_smooth()) to.set_smooth(from.smooth());
  if (from.has_decay_phase_ratio()) to.set_decay_phase_ratio(from.decay_phase_ratio());
  if (from.has_decay_type()) to.set_decay_type(from.decay_type());
  return to;
}

// The block sets the rate and the schedule of both groups.
void translate_learning_rate(const v1::DeepmdLearningRate& from, v1::Training& training,
                             Origins& origins) {
  const v1::Schedule schedule = to_schedule(from, origins);
  const auto set = [&](auto& group, const std::string& key) {
    claim(origins, "learning_rate.start_lr", key + ".lr", group.has_lr());
    claim(origins, "learning_rate", key + ".schedule", group.has_schedule());
    group.set_lr(from.start_lr());
    *group.mutable_schedule() = schedule;
  };
  if (training.optimizer() == "muon") set(*training.mutable_muon(), "training.muon");
  set(*training.mutable_adamw(), "training.adamw");
}

}  // namespace

void translate_deepmd_blocks(WrittenJob& written) {
  v1::Job& job = written.job;
  Origins& origins = written.origins;
  if (job.has_optimizer()) {
    fill_defaults(*job.mutable_optimizer(), "optimizer", "", origins);
    translate_optimizer(job.optimizer(), *job.mutable_training(), origins);
  }
  if (job.has_learning_rate()) {
    fill_defaults(*job.mutable_learning_rate(), "learning_rate", "", origins);
    if (job.optimizer().has_lr()) {
      origins.refuse("optimizer.lr", "is the same setting as learning_rate.start_lr; keep one");
    }
    translate_learning_rate(job.learning_rate(), *job.mutable_training(), origins);
  }
  job.clear_optimizer();
  job.clear_learning_rate();
}

}  // namespace muond
