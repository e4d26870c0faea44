#include "server/rpc/gate.h"

#include <spdlog/spdlog.h>

#include "common/formats/text_file.h"
#include "common/process/channel.h"
#include "common/process/secrets.h"
#include "core/base/error.h"
#include "server/launch/caller.h"

namespace muond {
namespace {

grpc::StatusCode code_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kInvalid:
      return grpc::INVALID_ARGUMENT;
    case ErrorKind::kNotFound:
      return grpc::NOT_FOUND;
    case ErrorKind::kRefused:
      return grpc::FAILED_PRECONDITION;
    case ErrorKind::kDamaged:
      return grpc::DATA_LOSS;
    case ErrorKind::kOutOfMemory:
      return grpc::RESOURCE_EXHAUSTED;
    case ErrorKind::kAbsent:
    case ErrorKind::kUnreachable:
    case ErrorKind::kTransient:
      break;
  }
  return grpc::INTERNAL;
}

// A status travels in a header, which a client cuts off at 8 KiB after escaping.
grpc::Status status_of(grpc::StatusCode code, std::string_view message) {
  if (code == grpc::INTERNAL) spdlog::error("a request failed: {}", message);
  return {code, as_utf8(message.substr(0, 2000))};
}

grpc::Status run(const std::function<void()>& handler) {
  try {
    handler();
    return grpc::Status::OK;
  } catch (const CallerGone&) {
    return {grpc::ABORTED, "the daemon is shutting down; live runs go on without it"};
  } catch (const Error& error) {
    return status_of(code_of(error.kind()), error.what());
  } catch (const std::exception& error) {
    return status_of(grpc::INTERNAL, error.what());
  }
}

std::string header_of(const grpc::ServerContext& context, const char* name) {
  const auto header = context.client_metadata().find(name);
  if (header == context.client_metadata().end()) return {};
  return {header->second.data(), header->second.size()};
}

}  // namespace

std::string bearer_token(const grpc::ServerContext& context) {
  constexpr std::string_view kScheme = "Bearer ";
  const std::string value = header_of(context, "authorization");
  return value.starts_with(kScheme) ? value.substr(kScheme.size()) : "";
}

bool Gate::is_owner(const grpc::ServerContext& context) const {
  // The socket's mode has already checked a local caller.
  return context.peer().starts_with("unix") || is_same_secret(bearer_token(context), token_);
}

grpc::Status Gate::serve(const grpc::ServerContext& context, const std::function<void()>& handler) {
  if (!is_owner(context) && is_same_secret(bearer_token(context), reader_token_))
    return {grpc::PERMISSION_DENIED, "this token only reads; the one in tcp.token_file does more"};
  return serve_reader(context, handler);
}

grpc::Status Gate::serve_reader(const grpc::ServerContext& context,
                                const std::function<void()>& handler) {
  if (!is_owner(context) && !is_same_secret(bearer_token(context), reader_token_)) {
    return {grpc::UNAUTHENTICATED,
            "the token is missing or wrong; set MUOND_TOKEN or MUOND_TOKEN_FILE"};
  }
  ++calls_;
  const Caller caller(header_of(context, kCallerHeader),
                      [&] { return closing_ || context.IsCancelled(); });
  grpc::Status status = run(handler);
  touch();
  --calls_;
  return status;
}

std::chrono::duration<double> Gate::unused_for() const {
  return calls_ > 0 ? Clock::duration() : Clock::now() - last_call_.load();
}

}  // namespace muond
