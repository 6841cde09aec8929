// One operator call on the CPU's kernels: device tensors are relabelled as host tensors, and the results back.
#pragma once

#include "sim.h"

#include <ATen/core/Tensor.h>

namespace sim {

inline void copy_geometry(const at::Tensor& from, const at::Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

inline at::Tensor relabel(const at::Tensor& tensor, c10::Storage storage, c10::DispatchKey key) {
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), tensor.dtype());
  copy_geometry(tensor, result);
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

// A host pointer to a storage's bytes, which keeps that storage alive.
inline c10::DataPtr borrow(const c10::Storage& storage) {
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  return {storage.mutable_data(), new c10::Storage(storage), release, c10::kCPU};
}

inline c10::Storage host_storage(const c10::Storage& storage) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), borrow(storage), c10::GetAllocator(c10::kCPU), true};
}

inline at::Tensor host_view(const at::Tensor& tensor) {
  return tensor.is_privateuseone() ? relabel(tensor, host_storage(tensor.storage()), c10::DispatchKey::CPU) : tensor;
}

class HostCall {
 public:
  at::Tensor to_host(const at::Tensor& tensor, bool written) {
    // FSDP leaves such tensors behind. Reading one would end the process.
    TORCH_CHECK(tensor.numel() == 0 || tensor.storage().data(), "Illegal memory access: a tensor's storage was freed.");
    c10::Storage storage;
    // Kernels detect overlapping arguments by the identity of their tensors and storages.
    for (const auto& known : arguments_) {
      if (known.device.is_same(tensor)) {
        return arguments_.emplace_back(Argument{tensor, known.host, written}).host;
      }
      if (known.device.storage().is_alias_of(tensor.storage())) {
        storage = known.host.storage();
      }
    }
    auto host = relabel(tensor, storage ? storage : host_storage(tensor.storage()), c10::DispatchKey::CPU);
    return arguments_.emplace_back(Argument{tensor, host, written}).host;
  }

  // A kernel may have resized the arguments that it wrote.
  void write_back() {
    for (const auto& [device, host, written] : arguments_) {
      if (!written) {
        continue;
      }
      saturate(host);
      const auto& storage = host.storage();
      if (storage.data() != device.storage().data()) {
        device.storage().set_data_ptr_noswap(adopt(borrow(storage), storage.nbytes(), device.device()));
        device.storage().set_nbytes(storage.nbytes());
      }
      if (host.sizes() != device.sizes() || host.strides() != device.strides()) {
        copy_geometry(host, device);
      }
    }
  }

  at::Tensor to_device(const at::Tensor& result, c10::Device device) {
    if (!result.defined()) {
      return result;
    }
    for (const auto& known : arguments_) {
      if (known.host.is_same(result)) {
        return known.device;
      }
    }
    for (const auto& known : arguments_) {
      if (known.host.storage().is_alias_of(result.storage())) {
        return relabel(result, known.device.storage(), c10::DispatchKey::PrivateUse1);
      }
    }
    saturate(result);
    size_t bytes = result.storage().nbytes();
    auto data = adopt(borrow(result.storage()), bytes, device);
    c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, std::move(data), c10::GetAllocator(kType), true);
    return relabel(result, std::move(storage), c10::DispatchKey::PrivateUse1);
  }

  static void saturate(const at::Tensor& host) {
    if (sim_saturate && host.scalar_type() == at::kHalf) {
      host.nan_to_num_();
    }
  }

 private:
  struct Argument {
    at::Tensor device, host;
    bool written;
  };

  std::vector<Argument> arguments_;
};

} // namespace sim
