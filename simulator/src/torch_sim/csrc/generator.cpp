// Random generators. As on real hardware, a seed gives other numbers than it does on the CPU.
#include "sim.h"

#include <ATen/CPUGeneratorImpl.h>

namespace sim {
namespace {

constexpr uint64_t kSeedSalt = 0x9e3779b9;

struct DeviceGenerator final : c10::GeneratorImpl {
  DeviceGenerator(c10::Device device, at::Generator host)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), host(std::move(host)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ kSeedSalt); }
  uint64_t current_seed() const override { return host.current_seed() ^ kSeedSalt; }
  uint64_t seed() override { return host.seed() ^ kSeedSalt; }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  DeviceGenerator* clone_impl() const override { return new DeviceGenerator(device(), host.clone()); }
  at::Generator host;
};

} // namespace

at::Generator new_generator(c10::Device device) {
  return at::make_generator<DeviceGenerator>(device, at::detail::createCPUGenerator(c10::default_rng_seed_val ^ kSeedSalt));
}

const at::Generator& default_generator(c10::Device device) {
  static const auto* generators = [] {
    auto* all = new at::Generator[kMaxDevices];
    for (c10::DeviceIndex index = 0; index < kMaxDevices; ++index) {
      all[index] = new_generator({kType, index});
    }
    return all;
  }();
  return generators[device.index()];
}

at::Generator host_generator(const at::Generator& generator) {
  TORCH_CHECK(
      generator.device().type() == kType,
      "Expected a '", kType, "' device type for generator but found '", generator.device().type(), "'");
  return generator.get<DeviceGenerator>()->host;
}

} // namespace sim
