#include "core/sharding/gradient_reducer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <numeric>

namespace muond {

GradientReducer::GradientReducer(const ShardPlan& plan, const Reduction& reduction,
                                 Communicator& comm, at::Device device)
    : plan_(plan),
      reduction_(reduction),
      comm_(comm),
      options_(at::device(device).dtype(reduction.type)),
      own_(plan.tensors.size()),
      host_sums_(plan.pieces.size()),
      sums_(plan.pieces.size()),
      rounds_(plan.tensors.size()) {}

std::vector<GradientReducer::Bytes> GradientReducer::costs(const ShardPlan& plan,
                                                           const Reduction& reduction,
                                                           Traffic& traffic) {
  const Hosts& hosts = plan.hosts;
  const LaneSchedule& schedule = reduction.schedule;
  const auto width = static_cast<std::int64_t>(at::elementSize(reduction.type));
  const ByRank owned =
      plan.by_rank([&](const Piece& piece) { return plan.trained_elements(piece); });
  ByRank host_sums(plan.world_size);
  ByRank arriving(plan.world_size);
  for (int host = 0; host < hosts.count(); ++host) {
    std::int64_t from_host = 0;
    ByRank from_rank(plan.world_size);
    for (int round = 0; round < schedule.rounds(); ++round) {
      from_host += std::ssize(reduction.from_host(hosts, host, round));
      for (int rank = hosts.first(host); rank < hosts.end(host); ++rank)
        from_rank[rank] += std::ssize(reduction.from_rank(rank, round));
    }
    const auto move = [&](int from, int to, std::int64_t elements) {
      traffic.add(from, to, elements * width);
      if (from != to) arriving[to] += elements;
    };
    for (int owner = 0; owner < plan.world_size; ++owner) {
      host_sums[hosts.gateway(host, owner)] += owned[owner];
      move(hosts.gateway(host, owner), owner, from_host * owned[owner]);
    }
    for (int gateway = hosts.first(host); gateway < hosts.end(host); ++gateway) {
      for (int rank = hosts.first(host); rank < hosts.end(host); ++rank)
        move(rank, gateway, from_rank[rank] * host_sums[gateway]);
    }
  }

  const std::int64_t all = std::reduce(owned.begin(), owned.end());
  const std::int64_t most_arriving = reduction.window * (hosts.count() > 1 ? 2 : 1);
  std::vector<Bytes> costs;
  for (int rank = 0; rank < plan.world_size; ++rank) {
    const auto [share, first, end] =
        reduction.keeper() == SumScope::kRank ? std::tuple(all, rank, rank + 1)
        : reduction.keeper() == SumScope::kHost
            ? std::tuple(host_sums[rank], hosts.first(hosts.of(rank)), hosts.end(hosts.of(rank)))
            : std::tuple(owned[rank], 0, plan.world_size);
    const int kept = schedule.most_kept({first * reduction.width, end * reduction.width});
    costs.push_back({share * kept * width, std::min(most_arriving, arriving[rank]) * width,
                     owned[rank] * kFloatBytes});
  }
  return costs;
}

void GradientReducer::reset() {
  std::ranges::fill(rounds_, 0);
  std::ranges::fill(sums_, at::Tensor());
}

void GradientReducer::end_round(std::span<const int> tensors) {
  if (tensors.empty()) return;
  const int round = rounds_[tensors.front()];
  const int rounds = reduction_.schedule.rounds();
  TORCH_CHECK(round < rounds, "a step has more rounds than its lanes fill");
  for (const int tensor : tensors) ++rounds_[tensor];
  if (reduction_.keeper() == SumScope::kRank && round + 1 < rounds) return;

  // What the last call sent within the host has had a stage's time to arrive.
  const bool has_hosts = plan_.hosts.count() > 1;
  while (has_hosts && !within_host_.empty()) send_to_owners();
  std::map<int, std::vector<Term>> own_terms;
  for (const int tensor : tensors) own_terms[tensor] = own_[tensor].take();
  for (Wave& wave : cut_into_waves(tensors, round)) {
    send_within_host(std::move(wave), own_terms);
    const bool is_alone_on_host = plan_.hosts.count() == plan_.world_size;
    while (is_alone_on_host ? !within_host_.empty() : is_crowded(within_host_)) send_to_owners();
  }
}

void GradientReducer::add_lane(std::span<const int> tensors, std::span<const at::Tensor> gradients,
                               int lane, bool gives_up) {
  Additions additions;
  for (std::size_t place = 0; const int tensor : tensors) {
    const std::int64_t elements = plan_.tensors[tensor].rows * plan_.tensors[tensor].cols;
    const at::Tensor& given = gradients[place++];
    TORCH_CHECK(!given.defined() || given.scalar_type() == at::kFloat, "lanes accumulate in FP32");
    // An absent gradient is zeros, so that what is sent and added depends on the plan alone.
    const at::Tensor values = given.defined() ? given.to(options_).contiguous().view({elements})
                                              : at::zeros({elements}, options_);
    const bool is_own = gives_up || !given.defined() || !values.is_alias_of(given);
    own_[tensor].add({{{lane, lane + 1}, values, is_own}}, reduction_.schedule.lanes(), additions);
  }
  additions.run();
}

std::vector<GradientReducer::Wave> GradientReducer::cut_into_waves(std::span<const int> tensors,
                                                                   int round) const {
  std::int64_t nodes = 0;
  for (int rank = 0; rank < plan_.world_size; ++rank)
    nodes += std::ssize(reduction_.from_rank(rank, round));
  WaveDealer dealer(plan_.world_size, plan_.buffer_elements / 2);
  std::vector<Wave> waves;
  for (const int tensor : tensors) {
    for (const int index : plan_.pieces_of(tensor)) {
      const Piece& piece = plan_.pieces[index];
      const std::size_t number =
          dealer.deal(piece.rank, plan_.elements(piece) * std::max<std::int64_t>(1, nodes - 1));
      if (number == waves.size()) waves.push_back({round});
      waves[number].pieces.push_back(index);
      waves[number].size = std::max(waves[number].size, dealer.filled(piece.rank));
    }
  }
  return waves;
}

void GradientReducer::expect(Wave& wave, int peer, std::span<const LaneRange> nodes,
                             int piece) const {
  for (const LaneRange node : nodes) {
    const at::Tensor values = at::empty({plan_.elements(plan_.pieces[piece])}, options_);
    wave.terms.back().push_back({node, values, true});
    wave.exchange.receive(peer, values);
  }
}

void GradientReducer::send_within_host(Wave wave,
                                       const std::map<int, std::vector<Term>>& own_terms) {
  const int me = comm_.rank();
  const int host = plan_.hosts.of(me);
  for (const int index : wave.pieces) {
    const Piece& piece = plan_.pieces[index];
    const int gateway = plan_.hosts.gateway(host, piece.rank);
    wave.terms.emplace_back();
    for (const Term& term : own_terms.at(piece.tensor)) {
      const at::Tensor rows = term.values.narrow(
          0, piece.first_row * plan_.tensors[piece.tensor].cols, plan_.elements(piece));
      gateway == me ? wave.terms.back().push_back({term.lanes, rows})
                    : wave.exchange.send(gateway, rows);
    }
    for (int peer = plan_.hosts.first(host); gateway == me && peer < plan_.hosts.end(host);
         ++peer) {
      if (peer != me) expect(wave, peer, reduction_.from_rank(peer, wave.round), index);
    }
  }
  wave.exchange.begin(comm_);
  within_host_.push_back(std::move(wave));
}

void GradientReducer::send_to_owners() {
  Wave wave = std::move(within_host_.front());
  within_host_.pop_front();
  add_arrivals(wave);
  const Hosts& hosts = plan_.hosts;
  const int me = comm_.rank();
  const bool leaves = !reduction_.from_host(hosts, hosts.of(me), wave.round).empty();
  for (const int index : wave.pieces) {
    const int owner = plan_.pieces[index].rank;
    wave.terms.emplace_back();
    if (owner != me && leaves) {
      for (const Term& term : host_sums_[index].take()) wave.exchange.send(owner, term.values);
    }
    for (int host = 0; owner == me && host < hosts.count(); ++host) {
      if (host != hosts.of(me))
        expect(wave, hosts.gateway(host, me), reduction_.from_host(hosts, host, wave.round), index);
    }
  }
  wave.exchange.begin(comm_);
  const bool has_left = hosts.count() > 1 && !reduction_.from_host(hosts, 0, wave.round).empty();
  between_hosts_.push_back(std::move(wave));
  while (has_left ? is_crowded(between_hosts_) : !between_hosts_.empty()) settle();
}

void GradientReducer::settle() {
  Wave& wave = between_hosts_.front();
  add_arrivals(wave);
  // A lone rank's rows are all of its gradient, so a copy would free nothing.
  for (const int index : plan_.world_size > 1 ? std::span(wave.pieces) : std::span<int>())
    host_sums_[index].detach();
  between_hosts_.pop_front();
}

void GradientReducer::add_arrivals(Wave& wave) {
  wave.exchange.finish(comm_);
  Additions additions;
  for (std::size_t place = 0; std::vector<Term>& terms : std::exchange(wave.terms, {}))
    host_sums_[wave.pieces[place++]].add(std::move(terms), reduction_.schedule.lanes(), additions);
  additions.run();
}

bool GradientReducer::is_crowded(const std::deque<Wave>& waves) const {
  std::int64_t size = 0;
  for (const Wave& wave : waves) size += wave.size;
  return waves.size() > 1 && size > reduction_.window;
}

void GradientReducer::finish() {
  while (!within_host_.empty()) send_to_owners();
  while (!between_hosts_.empty()) settle();
  for (std::size_t index = 0; index < sums_.size(); ++index) {
    const Piece& piece = plan_.pieces[index];
    if (piece.rank != comm_.rank() || !plan_.tensors[piece.tensor].trainable ||
        sums_[index].defined())
      continue;
    const std::vector<Term> root = host_sums_[index].take();
    TORCH_CHECK(root.size() == 1 && rounds_[piece.tensor] == reduction_.schedule.rounds(),
                "a step lacks some of its lanes");
    sums_[index] = root.front().values.to(at::kFloat);
  }
}

}  // namespace muond
