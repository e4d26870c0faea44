#pragma once

#include <cstdint>
#include <string>

namespace muond {

enum class HostHealth : std::uint8_t { kUp, kUnknown, kDown };

struct HostSlots {
  std::string name;
  int cpus = 0;
  int gpus = 0;
  bool remote = false;
  HostHealth health = HostHealth::kUp;
};

}  // namespace muond
