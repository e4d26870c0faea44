#include "worker/train/planner.h"

#include "common/checkpoint_folder.h"
#include "core/base/fail.h"
#include "models/lane_runner.h"
#include "worker/checkpoint/restore.h"
#include "worker/job/job_settings.h"

namespace muond {
namespace {

constexpr std::int64_t kFloatBytes = sizeof(float);

v1::ParameterPlan describe(const Parameter& parameter, const OptimizerSettings& settings,
                           NsHardware hardware) {
  v1::ParameterPlan plan;
  plan.set_name(parameter.spec.name);
  plan.mutable_shape()->Assign(parameter.spec.shape.begin(), parameter.spec.shape.end());
  plan.mutable_aliases()->Assign(parameter.spec.aliases.begin(), parameter.spec.aliases.end());
  plan.set_route(std::string(route_name(parameter.route)));
  plan.set_reason(parameter.reason);
  v1::MatrixPlan* run = nullptr;
  for (const std::int64_t rows : parameter.matrix_rows) {
    if (run == nullptr || run->rows() != rows) {
      run = plan.add_matrices();
      run->set_rows(rows);
      run->set_cols(parameter.cols);
      run->set_scale(update_scale(settings.muon, rows, parameter.cols));
      run->set_method(choose_ns_method(settings, hardware, rows, parameter.cols).describe());
    }
    run->set_count(run->count() + 1);
  }
  return plan;
}

// What every rank holds of whole tensors at its peak: weights, and with a lane also gradients and
// activations.
struct WholeTensors {
  std::int64_t weights = 0;
  std::int64_t lane = 0;
};

WholeTensors whole_tensors(const v1::Job& job, const Workload& workload,
                           const std::vector<Parameter>& parameters) {
  const std::int64_t weight_bytes = job.training().precision() == "bf16" ? 2 : kFloatBytes;
  const auto elements = [&](const Parameter& p) { return p.rows * p.cols; };
  const auto trained = [&](const Parameter& p) {
    return p.route == Route::kFrozen ? 0 : elements(p);
  };
  std::int64_t weights = 0;
  std::int64_t gradients = 0;
  std::int64_t stage_gradients = 0;
  for (std::int64_t before = 0; const std::vector<int>& stage : workload.stages()) {
    std::int64_t own = 0;
    std::int64_t own_trained = 0;
    for (const int index : stage) {
      own += elements(parameters[index]);
      own_trained += trained(parameters[index]);
    }
    weights = std::max(weights, std::exchange(before, own) + own);
    stage_gradients = std::max(stage_gradients, own_trained);
  }
  const bool sharded = residence_of(job).sharded_weights;
  if (!sharded) weights = 0;
  for (const Parameter& parameter : parameters) {
    if (!sharded) weights += elements(parameter);
    // A tied tensor's gradient waits from the head to the embedding.
    if (!sharded || !parameter.spec.aliases.empty()) gradients += trained(parameter);
  }
  return {weights * weight_bytes,
          (gradients + stage_gradients) * kFloatBytes + workload.activation_bytes()};
}

void add_ranks(v1::Plan& plan, const ShardPlan& shards, const std::vector<Parameter>& parameters,
               const OptimizerSettings& settings, NsHardware hardware, const Workload& workload) {
  struct Share {
    std::int64_t masters = 0, state = 0, gradients = 0, published = 0, sent = 0, matrices = 0;
    // The directions that pass through the rank's buffer, and the workspace of its largest batch.
    std::int64_t directions = 0, workspace = 0;
    double flops = 0;
  };
  const v1::Job& job = plan.job();
  const int lanes = lanes_of(job.training(), job.has_data());
  std::vector<Share> shares(shards.world_size);
  std::vector<std::int64_t> direction_bytes;
  for (const Batch& batch : shards.batches) {
    const Matrix& first = shards.matrices[batch.matrices.front()];
    const NsMethod method = choose_ns_method(settings, hardware, first.rows, first.cols);
    direction_bytes.push_back(static_cast<std::int64_t>(c10::elementSize(method.input)));
    shares[batch.rank].matrices += std::ssize(batch.matrices);
    shares[batch.rank].flops += batch.cost;
    const std::int64_t each = std::ssize(batch.matrices) * direction_bytes.back();
    const std::int64_t side = std::min(first.rows, first.cols);
    shares[batch.rank].directions += each * first.rows * first.cols;
    shares[batch.rank].workspace =
        std::max(shares[batch.rank].workspace, each * (first.rows * first.cols + 4 * side * side));
  }

  const std::int64_t weight_bytes = plan.job().training().precision() == "bf16" ? 2 : kFloatBytes;
  std::int64_t all_gradients = 0;
  for (const Piece& piece : shards.pieces) {
    const std::int64_t elements = shards.elements(piece);
    Share& owner = shares[piece.rank];
    owner.state += elements * shards.tensors[piece.tensor].state_floats * kFloatBytes;
    owner.masters += elements;
    if (!shards.tensors[piece.tensor].trainable) continue;
    all_gradients += elements * kFloatBytes;
    owner.gradients += elements * kFloatBytes;
    owner.published += elements;
    if (piece.matrix < 0) continue;
    if (settings.muon.normuon_beta2)
      owner.state += elements / neuron_size(parameters[piece.tensor]) * kFloatBytes;
    if (shards.orthogonalizer(piece) == piece.rank) continue;
    const std::int64_t trip = elements * direction_bytes[shards.matrices[piece.matrix].batch];
    owner.sent += trip;
    shares[shards.orthogonalizer(piece)].sent += trip;
  }

  const Residence residence = residence_of(job);
  const WholeTensors whole = whole_tensors(job, workload, parameters);
  const std::int64_t peers = shards.world_size - 1;
  const std::int64_t rounds = (lanes + peers) / shards.world_size;
  for (int rank = 0; const Share& share : shares) {
    v1::RankPlan& row = *plan.add_ranks();
    row.set_rank(rank);
    row.set_lanes((lanes + shards.world_size - 1 - rank) / shards.world_size);
    row.set_state_bytes(share.state);
    row.set_matrices(share.matrices);
    row.set_newton_schulz_flops(share.flops);
    // Sharded weights are gathered for each round's forward pass, and again for its backward pass.
    const std::int64_t weights_sent =
        residence.sharded_weights ? 2 * rounds * share.masters : share.published;
    row.set_sent_bytes(share.sent + weights_sent * weight_bytes * peers +
                       row.lanes() * (all_gradients - share.gradients));

    const std::int64_t buffer = shards.buffer_elements;
    const std::int64_t lasting =
        (residence.state_on_host ? 0 : share.state) + whole.weights +
        (peers > 0 || rounds > 1 ? share.gradients : 0) +
        (residence.sharded_weights && weight_bytes == 2 ? 2 * share.masters : 0) +
        std::min(buffer * kFloatBytes, share.gradients * peers) +
        std::min(buffer * (direction_bytes.empty() ? 0 : direction_bytes.front()),
                 share.directions);
    // A save's snapshot lives beside the next step's pass, and on the host.
    const std::int64_t snapshot = job.resources().device() == "cuda" ? 0 : share.state;
    // A measured step copies the masters.
    const std::int64_t measured =
        job.training().stats_every() > 0 && !residence.state_on_host ? share.gradients : 0;
    row.set_memory_bytes(lasting + snapshot +
                         std::max(row.lanes() > 0 ? whole.lane : 0, share.workspace + measured));
    ++rank;
  }
}

}  // namespace

v1::Plan plan_job(const v1::Job& job, const std::optional<fs::path>& fork_from) {
  const std::unique_ptr<Workload> workload = make_workload(job);
  const OptimizerSettings settings = optimizer_settings(job);
  const std::vector<Parameter> parameters =
      route_parameters(workload->parameters(), routing_settings(job));
  if (std::ranges::all_of(parameters,
                          [](const Parameter& p) { return p.route == Route::kFrozen; })) {
    fail(ErrorKind::kInvalid,
         "training.routes freezes every parameter, so there is nothing to train");
  }
  const NsHardware hardware =
      detect_hardware(job.resources().device() == "cuda" ? at::kCUDA : at::kCPU);
  const int ranks = job.resources().ranks();
  const ShardPlan shards =
      plan_optimizer(parameters, plan_options(settings, hardware, ranks, layout_of(job)));

  v1::Plan plan;
  *plan.mutable_job() = job;
  plan.set_data_digest(workload->data_digest());
  for (const Parameter& parameter : parameters) {
    *plan.add_parameters() = describe(parameter, settings, hardware);
    plan.set_parameter_count(plan.parameter_count() + parameter.rows * parameter.cols);
  }
  add_ranks(plan, shards, parameters, settings, hardware, *workload);

  if (job.training().has_muon() && shards.matrices.empty()) {
    plan.add_notes("training.optimizer is muon, but no parameter takes the Muon route");
  }
  if (job.has_data() && job.training().lanes() < ranks) {
    plan.add_notes(
        fmt::format("only {} of the {} ranks run the model, since each needs a lane; a smaller "
                    "training.micro_batch_size gives more lanes",
                    job.training().lanes(), ranks));
  }
  for (const std::string& doubt : workload->doubts()) plan.add_notes(doubt);
  if (fork_from) {
    const v1::Manifest manifest = read_manifest(*fork_from);
    for (const std::string& line :
         describe_carried(carry_compatible(manifest, parameters, settings), parameters, settings)) {
      plan.add_fork_keeps(line);
    }
  }
  return plan;
}

}  // namespace muond
