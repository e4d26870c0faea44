#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "common/formats/daemon_home.h"
#include "muond/v1/coordinator.grpc.pb.h"

namespace muond {

// The way to the daemon: $MUOND_ADDRESS, or else the socket in the state folder, where a daemon is
// started if none is running. A failed call throws an Error of the kind that the daemon gave it.
class Connection {
 public:
  using Stub = v1::Coordinator::Stub;

  template <typename Request, typename Response>
  using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);
  template <typename Request, typename Item>
  using StreamMethod = std::unique_ptr<grpc::ClientReader<Item>> (Stub::*)(grpc::ClientContext*,
                                                                           const Request&);

  Connection();

  // Null for a daemon at $MUOND_ADDRESS.
  [[nodiscard]] const DaemonHome* home() const { return home_ ? &*home_ : nullptr; }

  // The call is made again if the daemon goes away meanwhile, so the request must be safe to
  // repeat.
  template <typename Request, typename Response>
  Response call(Method<Request, Response> method, const Request& request) {
    Response response;
    persist([&](Stub& stub, grpc::ClientContext& context) {
      return (stub.*method)(&context, request, &response);
    });
    return response;
  }

  // A streaming call, repeated in the same way. `receive` may change `request`, so that a repeat
  // goes on where the stream broke.
  template <typename Request, typename Item, typename Receiver>
  void stream(
      StreamMethod<Request, Item> method, const Request& request, Receiver receive,
      const std::function<void()>& on_start = [] {}) {
    persist([&](Stub& stub, grpc::ClientContext& context) {
      on_start();
      const auto reader = (stub.*method)(&context, request);
      for (Item item; reader->Read(&item); heard_ = true) receive(item);
      return reader->Finish();
    });
  }

  // The daemon's status, if it answers at once. This starts no daemon, and tries only once.
  [[nodiscard]] std::optional<v1::DaemonStatus> glance();

 private:
  void persist(const std::function<grpc::Status(Stub&, grpc::ClientContext&)>& attempt);
  void connect(bool may_start);
  void start_daemon() const;

  std::optional<DaemonHome> home_;
  std::optional<SocketAddress> socket_;
  std::string address_;
  std::string token_;
  std::string tls_ca_pem_;
  std::unique_ptr<Stub> stub_;
  // A stream has delivered something since the last failure.
  bool heard_ = false;
};

}  // namespace muond
