#include "worker/train/hidden_state.h"

#include <google/protobuf/util/message_differencer.h>

#include <bit>
#include <cmath>

#include "common/formats/experiment.h"
#include "core/base/fail.h"

namespace muond {
namespace {

// Another host's libraries, or a newer version of a package, may round in another way.
constexpr double kRounding = 1e-5;

constexpr std::uint64_t kFirstEarlyStep = 8;

// A loss that is not finite is the step's to deal with.
bool differ(double a, double b, double tolerance) {
  return std::isfinite(a) && std::isfinite(b) && std::abs(a - b) > tolerance * std::abs(a);
}

}  // namespace

HiddenStateCheck::HiddenStateCheck(const v1::Job& job, const Workload& workload, Engine& engine,
                                   Communicator& comm, const v1::Environment& environment,
                                   Journal* journal)
    : workload_(workload),
      engine_(engine),
      comm_(comm),
      environment_(environment),
      journal_(journal),
      applies_(workload.runs_users_code() &&
               (environment.device() == "cpu" || job.training().deterministic())),
      refuses_(job.model().has_entry() && job.training().deterministic() &&
               !has_rules_of_0_2(job)) {}

void HiddenStateCheck::report(const std::string& finding) const {
  const std::string message =
      finding +
      ". So the loss is not a pure function of its seed and batch, and a restart or another rank "
      "count gives other results. Keep what changes in the module's buffers, take the step from "
      "`muond.step()`, and draw from the generators of torch, NumPy or `random`";
  if (refuses_) {
    refuse_key("model.entry",
               "{}. With `training.deterministic: false`, a job or a fork trains all the same",
               message);
  }
  if (journal_ != nullptr) journal_->warn("purity", message);
}

double HiddenStateCheck::rehearse_twice() {
  if (last_ && last_->first == engine_.step()) return last_->second;
  const double first = engine_.rehearse();
  const std::string changed = workload_.disturb_outside_state(true);
  const double second = engine_.rehearse();
  std::ignore = workload_.disturb_outside_state(false);
  if (differ(first, second, 0)) {
    report(changed.empty()
               ? "one micro-batch gave two losses when it was run twice"
               : fmt::format(
                     "the loss reads and changes {}, which is no parameter or buffer of its module",
                     changed));
  }
  last_ = {engine_.step(), first};
  return first;
}

void HiddenStateCheck::at_start(const v1::Manifest* own) {
  if (!applies_) return;
  const double loss = rehearse_twice();
  const double on_rank_0 = std::stod(all_gather(comm_, fmt::format("{}", loss)).front());
  const bool has_one_processor = environment_.processor().find(" and ") == std::string::npos;
  if (has_one_processor && differ(on_rank_0, loss, kRounding)) {
    report(
        fmt::format("one micro-batch gave the loss {:.6g} on rank 0 and {:.6g} on rank {}; other "
                    "hosts get only "
                    "some variables, and those in the daemon's rank_variables",
                    on_rank_0, loss, comm_.rank()));
  }
  if (own == nullptr || !own->has_rehearsed_loss() ||
      !google::protobuf::util::MessageDifferencer::Equals(own->environment(), environment_))
    return;
  const std::string finding = fmt::format(
      "one micro-batch gave the loss {} before the save of step {}, and gives {} now; a file that "
      "it reads may have changed",
      own->rehearsed_loss(), own->step(), loss);
  if (differ(own->rehearsed_loss(), loss, kRounding)) {
    report(finding);
  } else if (differ(own->rehearsed_loss(), loss, 0) && journal_ != nullptr) {
    journal_->warn("purity", finding + ", so the run's bits differ from an unbroken run's");
  }
}

void HiddenStateCheck::after_step() {
  const auto step = static_cast<std::uint64_t>(engine_.step());
  if (applies_ && refuses_ && step >= kFirstEarlyStep && std::has_single_bit(step))
    rehearse_twice();
}

std::optional<double> HiddenStateCheck::at_save() {
  if (!applies_) return std::nullopt;
  const double loss = rehearse_twice();
  return std::isfinite(loss) ? std::optional(loss) : std::nullopt;
}

}  // namespace muond
