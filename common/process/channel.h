#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <string>

namespace muond {

// Under this header a client names itself, so that it can ask how its own request is doing.
inline constexpr const char* kCallerHeader = "muond-caller";

// A channel to the daemon that finds a restarted one quickly. With `tls`, it trusts `ca_pem`, or
// the system's roots if that is empty.
[[nodiscard]] std::shared_ptr<grpc::Channel> open_channel(const std::string& address,
                                                          bool tls = false,
                                                          const std::string& ca_pem = {});

// By the monotonic clock.
[[nodiscard]] gpr_timespec deadline_in(int seconds);

void present_token(grpc::ClientContext& context, const std::string& token);

// Whether `HOST:PORT` can be reached from this machine only.
[[nodiscard]] bool is_loopback(const std::string& address);

// A token file's contents, without the white space around them.
[[nodiscard]] std::string read_token(const std::string& path);

}  // namespace muond
