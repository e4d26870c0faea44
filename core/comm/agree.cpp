#include "core/comm/agree.h"

#include <filesystem>

#include "core/base/error.h"

namespace muond {

std::vector<std::string> agree(Communicator& comm, const std::function<std::string()>& work) {
  // The first byte tells a result from each kind of error.
  constexpr char kSuccess = '+';
  std::string own;
  try {
    own = kSuccess + work();
  } catch (const Error& error) {
    own = static_cast<char>(error.kind()) + std::string(error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    own = static_cast<char>(ErrorKind::kStorage) + std::string(error.what());
  }
  std::vector<std::string> results = all_gather(comm, own);
  for (std::string& result : results) {
    if (result.front() != kSuccess)
      throw Error(static_cast<ErrorKind>(result.front()), result.substr(1));
    result.erase(0, 1);
  }
  return results;
}

}  // namespace muond
