// What the parts of the backend share. Python reads and writes the `sim_` names through ctypes.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>

#include <atomic>

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 64;

extern "C" {
extern int64_t sim_device_count, sim_memory_cap;
extern bool sim_lacks_bf16, sim_lacks_float64, sim_lacks_free_memory, sim_lacks_events;
extern bool sim_saturate, sim_event_hang;
extern std::atomic<int64_t> sim_operator_calls, sim_float64_operations, sim_synchronizations;
}

// Fills in the current device where the index is missing, and refuses one that does not exist.
c10::Device resolve(c10::Device device);

// Turns host memory into memory of `device`, without a copy. It counts against the cap until it is freed.
c10::DataPtr adopt(c10::DataPtr host, size_t bytes, c10::Device device);
c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

at::Generator new_generator(c10::Device device);
const at::Generator& default_generator(c10::Device device);
// The CPU generator that makes the draws of a device's generator.
at::Generator host_generator(const at::Generator& generator);

} // namespace sim
