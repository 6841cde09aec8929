// Device memory is host memory that is counted. Nothing is cached or rounded, so the figures are exact.
#include "sim.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <map>
#include <mutex>

namespace sim {
namespace {

std::mutex memory_mutex;
c10::CachingAllocator::Stat usage[kMaxDevices];
// Start to size. Never destroyed, since tensors can outlive static objects.
auto& pinned_blocks = *new std::map<const char*, size_t>;

// Holds its bytes against a device's cap for as long as it lives.
struct Block {
  Block(size_t bytes, c10::Device device) : bytes(bytes), index(device.index()) {
    std::lock_guard lock(memory_mutex);
    int64_t held = usage[index].current;
    TORCH_CHECK_WITH(
        OutOfMemoryError, static_cast<int64_t>(bytes) <= sim_memory_cap - held,
        device, " out of memory. Tried to allocate ", bytes, " bytes; ", held, " of ", sim_memory_cap, " are in use.");
    usage[index].increase(bytes);
  }
  ~Block() {
    std::lock_guard lock(memory_mutex);
    usage[index].decrease(bytes);
  }
  size_t bytes;
  c10::DeviceIndex index;
  c10::DataPtr host;
};

c10::DataPtr pointer_to(std::unique_ptr<Block> block) {
  void* data = block->host.get();
  c10::Device device(kType, block->index);
  return {data, block.release(), [](void* owned) { delete static_cast<Block*>(owned); }, device};
}

template <class Base>
struct Counting : Base {
  c10::DataPtr allocate(size_t bytes) override {
    auto block = std::make_unique<Block>(bytes, resolve(kType));
    block->host = c10::GetCPUAllocator()->allocate(bytes);
    return pointer_to(std::move(block));
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    this->default_copy_data(target, source, bytes);
  }
};

struct Reporting : Counting<c10::DeviceAllocator> {
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    std::lock_guard lock(memory_mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = stats.active_bytes[0] = stats.requested_bytes[0] = of(index);
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override {
    std::lock_guard lock(memory_mutex);
    of(index).reset_accumulated();
  }
  void resetPeakStats(c10::DeviceIndex index) override {
    std::lock_guard lock(memory_mutex);
    of(index).reset_peak();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    TORCH_CHECK(!sim_lacks_free_memory, "This device cannot report its free memory.");
    std::lock_guard lock(memory_mutex);
    return {std::max<int64_t>(sim_memory_cap - of(index).current, 0), sim_memory_cap};
  }
  static c10::CachingAllocator::Stat& of(c10::DeviceIndex index) { return usage[resolve({kType, index}).index()]; }
};

struct Pinned : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    bytes = std::max<size_t>(bytes, 1); // An empty tensor needs an address to be known as pinned.
    void* data = c10::GetCPUAllocator()->raw_allocate(bytes);
    std::lock_guard lock(memory_mutex);
    pinned_blocks[static_cast<const char*>(data)] = bytes;
    return {data, data, release, c10::kCPU};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
  static void release(void* data) {
    std::lock_guard lock(memory_mutex);
    pinned_blocks.erase(static_cast<const char*>(data));
    c10::GetCPUAllocator()->raw_deallocate(data);
  }
};

} // namespace

c10::DataPtr adopt(c10::DataPtr host, size_t bytes, c10::Device device) {
  auto block = std::make_unique<Block>(bytes, device);
  block->host = std::move(host);
  return pointer_to(std::move(block));
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new Pinned;
  return allocator;
}

bool is_pinned(const void* data) {
  auto* address = static_cast<const char*>(data);
  std::lock_guard lock(memory_mutex);
  auto after = pinned_blocks.upper_bound(address);
  return after != pinned_blocks.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

extern "C" {

// The memory calls of torch.accelerator raise unless the allocator is a DeviceAllocator.
void sim_install_allocator(bool reporting) {
  c10::SetAllocator(kType, reporting ? static_cast<c10::Allocator*>(new Reporting) : new Counting<c10::Allocator>);
}

int64_t sim_memory_allocated(int index, bool peak) {
  std::lock_guard lock(memory_mutex);
  return peak ? usage[index].peak : usage[index].current;
}

void sim_reset_peak(int index) {
  std::lock_guard lock(memory_mutex);
  usage[index].reset_peak();
}
}

} // namespace sim
