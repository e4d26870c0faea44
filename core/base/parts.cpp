#include "core/base/parts.h"

#include <dlfcn.h>

#include "core/base/error.h"

namespace muond {
namespace {

void* checked(void* found, const std::string& advice) {
  if (found != nullptr) return found;
  throw Error(ErrorKind::kRefused, std::string(::dlerror()) + "; " + advice);
}

}  // namespace

void* load_library(const std::string& path, const std::string& advice) {
  return checked(::dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL), advice);
}

void* load_part(const std::string& name, const std::string& advice) {
  const std::string folder = folder_of_library(reinterpret_cast<const void*>(&checked));
  const char* simulator = name == "mpi" ? nullptr : simulated_gpu_library();
  void* library =
      load_library(simulator != nullptr ? simulator : folder + "libmuond_" + name + ".so", advice);
  return checked(::dlsym(library, ("muond_" + name + "_entry").c_str()), advice);
}

std::string folder_of_library(const void* address) {
  Dl_info found{};
  const std::string path = ::dladdr(address, &found) != 0 ? found.dli_fname : "";
  return path.substr(0, path.rfind('/') + 1);
}

}  // namespace muond
