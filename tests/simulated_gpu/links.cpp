#include "tests/simulated_gpu/links.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <thread>

#include "tests/simulated_gpu/faults.h"

namespace simulated_gpu {
namespace {

constexpr std::size_t kSizeBytes = sizeof(std::size_t);
constexpr int kPatienceMs = 120'000;

// An abstract address, which leaves no file behind.
struct Address {
  Address(const std::string& name, int rank) {
    c10::str(name, "/", rank).copy(local.sun_path + 1, sizeof local.sun_path - 1);
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&local); }

  sockaddr_un local{AF_UNIX};
};

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

// Adds the result of `send` or `recv` to `moved`. Returns false if the peer has gone.
bool note(ssize_t result, std::size_t& moved) {
  if (result > 0) moved += result;
  return result > 0 || (result < 0 && (errno == EAGAIN || errno == EINTR));
}

}  // namespace

Links::Links(const std::string& name, int rank, int ranks) : to_(ranks), from_(ranks) {
  const int listener = new_socket();
  TORCH_CHECK(bind(listener, Address(name, rank).get(), sizeof(sockaddr_un)) == 0 &&
              listen(listener, ranks) == 0);
  for (int peer = 0; peer < ranks; ++peer) {
    const int link = to_[peer].socket = new_socket();
    for (int ms = 0; connect(link, Address(name, peer).get(), sizeof(sockaddr_un)) != 0; ++ms) {
      TORCH_CHECK(ms < kPatienceMs, "rank ", peer, " did not join");
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    TORCH_CHECK(::send(link, &rank, sizeof rank, MSG_NOSIGNAL) == sizeof rank);
  }
  for (int joined = 0; joined < ranks; ++joined) {
    pollfd waiting{listener, POLLIN};
    TORCH_CHECK(TEMP_FAILURE_RETRY(poll(&waiting, 1, kPatienceMs)) == 1, "a rank did not join");
    const int link = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    int peer = 0;
    TORCH_CHECK(recv(link, &peer, sizeof peer, MSG_WAITALL) == sizeof peer);
    from_.at(peer).socket = link;
  }
  close(listener);
}

Links::~Links() {
  for (const Link& link : to_) close(link.socket);
  for (const Link& link : from_) close(link.socket);
}

void Links::send(int peer, std::span<char> bytes) { to_.at(peer).transfers.push_back({bytes}); }

void Links::receive(int peer, std::span<char> bytes) {
  from_.at(peer).transfers.push_back({bytes});
}

bool Links::advance_sends(Link& link) {
  for (; !link.transfers.empty(); link.transfers.pop_front()) {
    auto& [bytes, announced, moved] = link.transfers.front();
    if (announced == 0) {
      std::size_t expected = 0;
      const bool is_open = note(recv(link.socket, &expected, kSizeBytes, MSG_DONTWAIT), announced);
      if (announced == 0) return is_open;
      if (expected != bytes.size())
        fault("a send of ", bytes.size(), " bytes met a receive of ", expected);
    }
    if (moved < bytes.size() && !note(::send(link.socket, bytes.data() + moved,
                                             bytes.size() - moved, MSG_DONTWAIT | MSG_NOSIGNAL),
                                      moved))
      return false;
    if (moved < bytes.size()) break;
  }
  return true;
}

bool Links::advance_receives(Link& link) {
  for (; !link.transfers.empty(); link.transfers.pop_front()) {
    auto& [bytes, announced, moved] = link.transfers.front();
    if (const std::size_t expected = bytes.size(); announced == 0) {
      const bool is_open =
          note(::send(link.socket, &expected, kSizeBytes, MSG_DONTWAIT | MSG_NOSIGNAL), announced);
      if (announced == 0) return is_open;
    }
    if (moved < bytes.size() &&
        !note(recv(link.socket, bytes.data() + moved, bytes.size() - moved, MSG_DONTWAIT), moved))
      return false;
    if (moved < bytes.size()) break;
  }
  return true;
}

Links::State Links::advance() {
  if (!std::ranges::all_of(from_, advance_receives) || !std::ranges::all_of(to_, advance_sends))
    return State::kBroken;
  std::vector<pollfd> waiting;
  for (const Link& link : from_) {
    if (!link.transfers.empty()) waiting.push_back({link.socket, POLLIN});
  }
  for (const Link& link : to_) {
    if (link.transfers.empty()) continue;
    const bool is_asked_for = link.transfers.front().announced > 0;
    waiting.push_back({link.socket, static_cast<short>(is_asked_for ? POLLOUT : POLLIN)});
  }
  if (waiting.empty()) return State::kIdle;
  poll(waiting.data(), waiting.size(), 1);
  return State::kBusy;
}

}  // namespace simulated_gpu
