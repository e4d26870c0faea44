#include "server/job/resolve_job.h"

#include <google/protobuf/util/message_differencer.h>

#include "server/job/deepmd_blocks.h"
#include "server/job/resolve_optimizer.h"
#include "server/schema/binder.h"

namespace muond {
namespace {

constexpr int kUsualMicroBatch = 8;
constexpr int kMostLabels = 64;

void resolve_llama(v1::Model& model, int sequence_length, const Origins& origins) {
  const int heads = model.num_attention_heads();
  if (!model.has_num_key_value_heads()) model.set_num_key_value_heads(heads);
  if (heads % model.num_key_value_heads() != 0) {
    origins.refuse("model.num_key_value_heads", "{} does not divide num_attention_heads ({})",
                   model.num_key_value_heads(), heads);
  }
  if (!model.has_head_dim()) {
    if (model.hidden_size() % heads != 0) {
      origins.refuse("model.num_attention_heads",
                     "{} does not divide hidden_size ({}); change one, or give head_dim", heads,
                     model.hidden_size());
    }
    model.set_head_dim(model.hidden_size() / heads);
  }
  if (model.head_dim() % 2 != 0) {
    origins.refuse("model.head_dim", "is {}, but rotary positions need an even width",
                   model.head_dim());
  }
  if (!model.has_max_position_embeddings()) model.set_max_position_embeddings(sequence_length);
  if (sequence_length > model.max_position_embeddings()) {
    origins.refuse("data.sequence_length", "{} is above model.max_position_embeddings ({})",
                   sequence_length, model.max_position_embeddings());
  }
}

void resolve_batches(v1::Training& training, const Origins& origins) {
  if (!training.has_batch_size()) {
    origins.refuse("training.batch_size", "is missing. Sequences per step, over all ranks.");
  }
  if (!training.has_micro_batch_size()) {
    int size = kUsualMicroBatch;
    while (training.batch_size() % size != 0) --size;
    training.set_micro_batch_size(size);
  }
  if (training.batch_size() % training.micro_batch_size() != 0) {
    origins.refuse("training.micro_batch_size", "{} does not divide batch_size ({})",
                   training.micro_batch_size(), training.batch_size());
  }
  const int micro_batches = training.batch_size() / training.micro_batch_size();
  if (!training.has_lanes()) training.set_lanes(micro_batches);
  if (training.lanes() > micro_batches) {
    origins.refuse("training.lanes", "{} is more than the {} micro-batches of a step",
                   training.lanes(), micro_batches);
  }
}

void resolve_workload(v1::Job& job, const Origins& origins) {
  if (job.model().type() == "replay") {
    if (job.has_data()) origins.refuse("data", "a replay model reads no data; remove this block");
    return;
  }
  if (!job.has_data()) origins.refuse("data", "is missing. It needs `train` and `sequence_length`.");
  if (!job.data().validation().empty() && job.data().validation_fraction() > 0) {
    origins.refuse("data.validation_fraction", "stands beside data.validation; keep one");
  }
  resolve_llama(*job.mutable_model(), job.data().sequence_length(), origins);
  resolve_batches(*job.mutable_training(), origins);
}

void resolve_resources(v1::Resources& resources, bool has_gpus, const Origins& origins) {
  if (resources.device() == "auto") resources.set_device(has_gpus ? "cuda" : "cpu");
  if (resources.min_ranks() > resources.ranks()) {
    origins.refuse("resources.min_ranks", "{} is above resources.ranks ({})", resources.min_ranks(),
                   resources.ranks());
  }
}

std::vector<std::string> notes_on(const v1::Job& job) {
  std::vector<std::string> notes;
  if (job.learning_rate().has_scale_by_worker()) {
    notes.emplace_back(
        "learning_rate.scale_by_worker has no effect: the batch is global, so the rate never "
        "depends on the rank count");
  }
  if (job.training().has_muon() && job.training().optimizer() == "adamw") {
    notes.emplace_back("training.muon has no effect, since training.optimizer is adamw");
  }
  return notes;
}

v1::Job experiment_of(v1::Job job) {
  job.clear_name();
  job.clear_priority();
  job.clear_labels();
  job.clear_checkpoint();
  job.clear_resources();
  job.mutable_training()->clear_eval_every();
  // Files may move. Their digest tells whether they are the same.
  job.mutable_model()->clear_from();
  job.mutable_data()->clear_train();
  job.mutable_data()->clear_validation();
  return job;
}

}  // namespace

ResolvedJob resolve_job(WrittenJob written, bool has_gpus) {
  std::vector<std::string> notes = notes_on(written.job);
  auto& [job, origins] = written;
  if (!job.training().has_steps()) {
    origins.refuse("training.steps", "is missing. Optimizer steps in all.");
  }
  if (job.labels_size() > kMostLabels) origins.refuse("labels", "takes at most {}", kMostLabels);
  translate_deepmd_blocks(written);
  resolve_optimizer(*job.mutable_training(), origins);
  fill_defaults(job, "", std::string(job.training().muon().preset()), origins);
  resolve_workload(job, origins);
  resolve_resources(*job.mutable_resources(), has_gpus, origins);
  return {std::move(job), std::move(origins), std::move(notes)};
}

bool same_experiment(const v1::Job& a, const v1::Job& b) {
  return google::protobuf::util::MessageDifferencer::Equals(experiment_of(a), experiment_of(b));
}

}  // namespace muond
