// Makes `cuda` a device of a LibTorch that was built without it, as the library is loaded. Under a
// device of another name, the product's `is_cuda()` branches would not run.
#include "tests/simulated_gpu/backend.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <chrono>

#include "tests/simulated_gpu/allocators.h"
#include "tests/simulated_gpu/counts.h"
#include "tests/simulated_gpu/faults.h"
#include "tests/simulated_gpu/timeline.h"

namespace simulated_gpu {
namespace {

struct Event {
  Clock position{};
  std::chrono::steady_clock::time_point time;
};

c10::Device device_at(int index) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)}; }
int index_of(c10::DeviceIndex given) { return given < 0 ? current_device() : given; }

c10::Stream wrap(Stream stream) {
  return c10::Stream(c10::Stream::UNSAFE, device_at(stream.device), stream.id);
}
Stream unwrap(const c10::Stream& stream) {
  return {stream.device_index(), static_cast<int>(stream.id())};
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return c10::kCUDA; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  [[nodiscard]] c10::Device getDevice() const override { return device_at(current_device()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device() = index_of(device.index());
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "the simulator has no ", device);
    uncheckedSetDevice(device);
  }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    return wrap(current_stream(index_of(device.index())));
  }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override {
    return wrap({index_of(device.index()), 0});
  }
  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return wrap(stream_from_pool(index_of(device.index())));
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device device,
                                                    bool /*is_urgent*/) const override {
    return getNewStream(device, 0);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream given) const override {
    const Stream stream = unwrap(given);
    return wrap({stream.device, std::exchange(current_stream_id(stream.device), stream.id)});
  }
  [[nodiscard]] bool queryStream(const c10::Stream& stream) const override {
    return host_has_waited_for(position_of(unwrap(stream)));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    host_waits_for(position_of(unwrap(stream)), "stream");
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    for (int id = 0; id < kStreamsPerDevice; ++id)
      host_waits_for(position_of({index_of(device), id}), "device");
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    device_allocator().recordStream(memory, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Event;
    *static_cast<Event*>(*event) = {position_of(unwrap(stream)), std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) stream_waits_for(unwrap(stream), static_cast<Event*>(event)->position);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || host_has_waited_for(static_cast<Event*>(event)->position);
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) host_waits_for(static_cast<Event*>(event)->position, "event");
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    if (!queryEvent(start) || !queryEvent(end))
      fault("the host read the time of an event that it had not waited for");
    return std::chrono::duration<double, std::milli>(static_cast<Event*>(end)->time -
                                                     static_cast<Event*>(start)->time)
        .count();
  }
};

class Hooks final : public at::CUDAHooksInterface {
 public:
  void init() const override {}
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasCUDA() const override { return true; }
  [[nodiscard]] long versionCUDART() const override { return 0; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const override { return kDevices; }
  [[nodiscard]] int getNumGPUs() const override { return kDevices; }
  [[nodiscard]] c10::DeviceIndex getCurrentDevice() const override {
    return static_cast<c10::DeviceIndex>(simulated_gpu::current_device());
  }
  bool isPinnedPtr(const void* address) const override { return region_of(address) == kPinned; }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    return &pinned_allocator();
  }
  [[nodiscard]] c10::Allocator* getCUDADeviceAllocator() const override {
    return &device_allocator();
  }
  [[nodiscard]] const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return generator_of(index_of(device));
  }
};

[[gnu::constructor]] void register_backend() {
  c10::SetAllocator(c10::kCUDA, &device_allocator());
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", [](at::CUDAHooksArgs /*none*/) { return std::make_unique<Hooks>(); });
  start_counting();
}

TORCH_LIBRARY_FRAGMENT(simulated_gpu, library) {
  library.def("generator", [] { return generator_of(current_device()); });
}

}  // namespace

const at::Generator& generator_of(int device) {
  static const auto* const all = [] {
    auto* made = new std::array<at::Generator, kDevices>;
    // Each has another seed, so that a rank that forgets to seed its own gets other bits.
    for (int index = 0; index < kDevices; ++index)
      made->at(index) = at::detail::createCPUGenerator(index);
    return made;
  }();
  return all->at(device);
}

}  // namespace simulated_gpu
