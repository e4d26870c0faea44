#pragma once

#include <torch/custom_class.h>

#include "models/workload.h"

namespace muond {

// One layer's way of the rows, sorted by expert, to the ranks that hold those experts and back.
// Every rank of the group makes the same calls, and autograd makes them in reverse. Its backward
// pass has to run on the thread that uses the communicator.
class ExpertExchange : public torch::CustomClassHolder {
 public:
  // `counts` has this rank's rows for each expert, on the device. It waits for the device, to learn
  // every rank's. The group outlives the backward pass.
  ExpertExchange(ExpertGroup& group, const at::Tensor& counts);

  // By place: the rows that this rank's experts get from there. Autograd must be asked for the
  // gradient of `anchor`, so that it comes here on every rank, whichever experts train.
  [[nodiscard]] std::vector<at::Tensor> send_out(const at::Tensor& rows, const at::Tensor& anchor);
  // Takes the experts' results by place, and gives those for this rank's rows.
  [[nodiscard]] at::Tensor bring_back(const std::vector<at::Tensor>& results);
  // The same rows. When autograd has come back to them, the group learns that their sums are whole.
  [[nodiscard]] at::Tensor watched(const at::Tensor& rows, int place);

  // Whether the rank at `place` runs a batch.
  [[nodiscard]] bool has_tokens(int place) const;
  // The counts of its rows for this rank's experts.
  [[nodiscard]] at::Tensor counts_on_device(int place) const;
  [[nodiscard]] at::Tensor counts_on_host(int place) const;

 private:
  struct Out;
  struct Back;
  struct Watch;

  // The first of the rows that go from one place to another, and their count.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> rows_between(int from, int to) const;
  [[nodiscard]] std::vector<at::Tensor> scatter(const at::Tensor& rows) const;
  [[nodiscard]] at::Tensor gather(const std::vector<at::Tensor>& parts) const;
  [[nodiscard]] at::Tensor own_part(const at::Tensor& counts) const;

  ExpertGroup& group_;
  int place_;
  int places_;
  // [places, experts]
  at::Tensor counts_;
  at::Tensor host_counts_;
};

}  // namespace muond
