#include "models/decoder/expert_exchange.h"

#include <torch/csrc/autograd/custom_function.h>

#include <numeric>

#include "core/comm/exchange.h"

namespace muond {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::Function;
using Tensors = std::vector<at::Tensor>;

void keep(AutogradContext* context, ExpertExchange* exchange) {
  context->saved_data["exchange"] =
      c10::IValue::make_capsule(c10::intrusive_ptr<ExpertExchange>::reclaim_copy(exchange));
}

const ExpertExchange& kept(AutogradContext* context) {
  return static_cast<const ExpertExchange&>(*context->saved_data["exchange"].toCapsule());
}

}  // namespace

struct ExpertExchange::Out : Function<Out> {
  static Tensors forward(AutogradContext* context, const at::Tensor& rows,
                         const at::Tensor& /*anchor*/, ExpertExchange* exchange) {
    keep(context, exchange);
    return exchange->scatter(rows);
  }
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    return {kept(context).gather(gradients), {}, {}};
  }
};

struct ExpertExchange::Back : Function<Back> {
  static at::Tensor forward(AutogradContext* context, at::TensorList results,
                            ExpertExchange* exchange) {
    keep(context, exchange);
    return exchange->gather(results.vec());
  }
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    Tensors parts = kept(context).scatter(gradients[0]);
    parts.emplace_back();
    return parts;
  }
};

struct ExpertExchange::Watch : Function<Watch> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows, int place,
                            ExpertExchange* exchange) {
    keep(context, exchange);
    context->saved_data["place"] = place;
    return rows.variable_data();
  }
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    kept(context).group_.finish_sums(static_cast<int>(context->saved_data["place"].toInt()));
    return {gradients[0], {}, {}};
  }
};

ExpertExchange::ExpertExchange(ExpertGroup& group, const at::Tensor& counts)
    : group_(group),
      place_(group.comm().rank()),
      places_(group.comm().world_size()),
      counts_(counts.repeat({places_, 1})) {
  Exchange exchange;
  for (int hop = 1; hop < places_; ++hop) {
    const int peer = (place_ + hop) % places_;
    exchange.send(peer, counts_[place_]);
    exchange.receive(peer, counts_[peer]);
  }
  exchange.begin(group.comm());
  exchange.finish(group.comm());
  host_counts_ = counts_.cpu();
}

Tensors ExpertExchange::send_out(const at::Tensor& rows, const at::Tensor& anchor) {
  return Out::apply(rows, anchor, this);
}

at::Tensor ExpertExchange::bring_back(const Tensors& results) {
  return Back::apply(at::TensorList(results), this);
}

at::Tensor ExpertExchange::watched(const at::Tensor& rows, int place) {
  return Watch::apply(rows, place, this);
}

bool ExpertExchange::has_tokens(int place) const { return host_counts_[place].any().item<bool>(); }

at::Tensor ExpertExchange::own_part(const at::Tensor& counts) const {
  return counts.slice(0, group_.places().first_at(place_), group_.places().first_at(place_ + 1));
}

at::Tensor ExpertExchange::counts_on_device(int place) const { return own_part(counts_[place]); }

at::Tensor ExpertExchange::counts_on_host(int place) const { return own_part(host_counts_[place]); }

std::pair<std::int64_t, std::int64_t> ExpertExchange::rows_between(int from, int to) const {
  const std::int64_t* counts =
      host_counts_.const_data_ptr<std::int64_t>() + from * host_counts_.size(1);
  const std::int64_t* first = counts + group_.places().first_at(to);
  return {std::reduce(counts, first),
          std::reduce(first, counts + group_.places().first_at(to + 1))};
}

Tensors ExpertExchange::scatter(const at::Tensor& given) const {
  // A library's matmul may round by its factors' alignment, so rows keep the one that they had.
  constexpr std::int64_t kAlignedRows = 64;
  const at::Tensor rows = given.contiguous();
  Tensors parts(places_);
  Exchange exchange;
  for (int hop = 0; hop < places_; ++hop) {
    const int peer = (place_ + hop) % places_;
    const auto [first, count] = rows_between(place_, peer);
    if (hop == 0) {
      parts[peer] = rows.narrow(0, first, count).variable_data();
      continue;
    }
    if (count > 0) exchange.send(peer, rows.narrow(0, first, count));
    const auto [their_first, coming] = rows_between(peer, place_);
    const std::int64_t skipped = their_first % kAlignedRows;
    parts[peer] =
        rows.new_empty({skipped + coming, rows.size(1)}).narrow(0, skipped, coming).variable_data();
    if (coming > 0) exchange.receive(peer, parts[peer]);
  }
  exchange.begin(group_.comm());
  exchange.finish(group_.comm());
  return parts;
}

at::Tensor ExpertExchange::gather(const Tensors& parts) const {
  const auto [last_first, last_count] = rows_between(place_, places_ - 1);
  at::Tensor rows = parts[place_].new_empty({last_first + last_count, parts[place_].size(1)});
  Exchange exchange;
  for (int hop = 0; hop < places_; ++hop) {
    const int peer = (place_ + hop) % places_;
    const auto [first, count] = rows_between(place_, peer);
    if (hop == 0) {
      rows.narrow(0, first, count).copy_(parts[peer]);
      continue;
    }
    if (parts[peer].size(0) > 0) exchange.send(peer, parts[peer].contiguous());
    if (count > 0) exchange.receive(peer, rows.narrow(0, first, count));
  }
  exchange.begin(group_.comm());
  exchange.finish(group_.comm());
  return rows;
}

}  // namespace muond
