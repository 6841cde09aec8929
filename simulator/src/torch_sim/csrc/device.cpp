// Devices, streams and events. Operators finish before they return, so a stream is only a name.
#include "sim.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>

#include <chrono>
#include <cstring>
#include <thread>

namespace sim {
namespace {

using Clock = std::chrono::steady_clock;

thread_local c10::DeviceIndex current_index = 0;
thread_local c10::StreamId current_streams[kMaxDevices] = {};
std::atomic<c10::StreamId> last_stream = 0;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return sim_device_count; }
  c10::Device getDevice() const override { return {kType, current_index}; }
  void setDevice(c10::Device device) const override { current_index = resolve(device).index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_index = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_index, resolve(device).index())};
  }
  void synchronizeDevice(c10::DeviceIndex) const override { ++sim_synchronizations; }

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, resolve(device), id);
  }
  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_streams[resolve(device).index()]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override { return stream(device, ++last_stream); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[resolve(next.device()).index()], next.id()));
  }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override { ++sim_synchronizations; }

  // An event is the moment at which it was recorded.
  static Clock::time_point* moment(void* event) { return static_cast<Clock::time_point*>(event); }
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    TORCH_CHECK(!sim_lacks_events, "Backend doesn't support events.");
    delete moment(std::exchange(*event, new Clock::time_point(Clock::now())));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete moment(event); }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { ++sim_synchronizations; }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    while (sim_event_hang) {
      std::this_thread::sleep_for(std::chrono::seconds(1));
    }
    return std::chrono::duration<double, std::milli>(*moment(end) - *moment(start)).count();
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return sim_device_count > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return sim_device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_index; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(resolve({kType, index}));
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(resolve({kType, index}));
  }
  // FSDP frees and restores parameters by resizing their storage.
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    c10::DeviceGuard guard(storage.device());
    auto resized = storage.allocator()->allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) {
      std::memcpy(resized.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(bytes);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
const bool hooks_registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

} // namespace

c10::Device resolve(c10::Device device) {
  c10::Device resolved(kType, device.has_index() ? device.index() : current_index);
  TORCH_CHECK(
      resolved.index() < sim_device_count, "Invalid device ordinal: ", resolved, ", with ", sim_device_count, " visible.");
  return resolved;
}

} // namespace sim
