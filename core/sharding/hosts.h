#pragma once

#include <cstdint>
#include <vector>

namespace muond {

// Which ranks share a host. Each host has consecutive ranks.
class Hosts {
 public:
  // Each host's rank count.
  explicit Hosts(const std::vector<int>& sizes) {
    for (const int size : sizes) {
      host_of_.insert(host_of_.end(), size, count());
      firsts_.push_back(firsts_.back() + size);
    }
  }

  [[nodiscard]] int count() const { return static_cast<int>(firsts_.size()) - 1; }
  [[nodiscard]] int ranks() const { return firsts_.back(); }
  [[nodiscard]] int of(int rank) const { return host_of_[rank]; }
  [[nodiscard]] int first(int host) const { return firsts_[host]; }
  [[nodiscard]] int end(int host) const { return firsts_[host + 1]; }

  // The rank through which all of a host's traffic with the rows of `owner` goes.
  [[nodiscard]] int gateway(int host, int owner) const {
    return of(owner) == host ? owner : first(host) + owner % (end(host) - first(host));
  }

 private:
  std::vector<int> host_of_;
  std::vector<int> firsts_{0};
};

// The bytes that each rank moves.
struct Traffic {
  explicit Traffic(const Hosts& all)
      : hosts(all), sent(all.ranks()), sent_away(all.ranks()), received_from_away(all.ranks()) {}

  void add(int from, int to, std::int64_t bytes) {
    if (from != to) sent[from] += bytes;
    if (hosts.of(from) == hosts.of(to)) return;
    sent_away[from] += bytes;
    received_from_away[to] += bytes;
  }

  const Hosts& hosts;
  // By rank. "Away" is on another host.
  std::vector<std::int64_t> sent;
  std::vector<std::int64_t> sent_away;
  std::vector<std::int64_t> received_from_away;
};

}  // namespace muond
