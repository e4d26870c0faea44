#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

namespace simulated_gpu {

// One rank's sockets to all ranks, itself included. As in NCCL, a send ends only once its receive
// has been posted, so two ranks that wait for each other hang here too.
class Links {
 public:
  // Collective. All ranks are processes or threads of one host, and give the same new `name`.
  Links(const std::string& name, int rank, int ranks);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links();

  [[nodiscard]] int ranks() const { return static_cast<int>(to_.size()); }

  // The memory must last until `advance` has returned kIdle.
  void send(int peer, std::span<char> bytes);
  void receive(int peer, std::span<char> bytes);

  enum class State : std::uint8_t { kIdle, kBusy, kBroken };
  // Moves what it can, and waits a millisecond at most.
  [[nodiscard]] State advance();

 private:
  // A receiver first sends the size that it expects, and the sender answers with the bytes.
  struct Transfer {
    std::span<char> bytes;
    std::size_t announced = 0;
    std::size_t moved = 0;
  };
  // One direction between two ranks.
  struct Link {
    int socket = -1;
    std::deque<Transfer> transfers;
  };

  // Both return false if the peer has gone.
  static bool advance_sends(Link& link);
  static bool advance_receives(Link& link);

  // By peer.
  std::vector<Link> to_;
  std::vector<Link> from_;
};

}  // namespace simulated_gpu
