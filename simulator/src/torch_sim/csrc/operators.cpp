// The device's operators. Only allocation and copies are its own; the CPU's kernels do the rest.
#include "host_call.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

namespace sim {
namespace {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1), kHostKeys(c10::DispatchKey::CPU);

bool is_float64(at::ScalarType dtype) {
  bool wide = dtype == at::kDouble || dtype == at::kComplexDouble;
  TORCH_CHECK(!(wide && sim_lacks_float64), "This device does not support float64.");
  return wide;
}

at::Tensor empty(
    c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<c10::Layout>,
    std::optional<c10::Device> device, std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  sim_float64_operations += is_float64(c10::dtype_or_default(dtype));
  c10::DeviceGuard guard(resolve(device.value_or(kType)));
  return at::detail::empty_generic(size, c10::GetAllocator(kType), kDeviceKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(
    c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype, std::optional<c10::Layout>,
    std::optional<c10::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  sim_float64_operations += is_float64(c10::dtype_or_default(dtype));
  c10::DeviceGuard guard(resolve(device.value_or(kType)));
  return at::detail::empty_strided_generic(
      size, stride, c10::GetAllocator(kType), kDeviceKeys, c10::dtype_or_default(dtype));
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  ++sim_operator_calls;
  sim_synchronizations += target.is_cpu() && !non_blocking;
  HostCall call;
  auto to = target.is_privateuseone() ? call.to_host(target, true) : target;
  to.copy_(source.is_privateuseone() ? call.to_host(source, false) : source);
  call.write_back();
  return target;
}

at::Tensor& set_empty(at::Tensor& self) {
  return self.set_(self.new_empty({0}));
}

void record_stream(at::Tensor&, c10::Stream) {}

// Replaces each tensor in a value, whether it stands alone or in a list.
void map_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      map_tensors(item, change);
      list.set(i, std::move(item));
    }
    value = std::move(list);
  }
}

c10::Device find_device(c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> found;
  for (c10::IValue argument : arguments) {
    map_tensors(argument, [&](const at::Tensor& tensor) {
      found = !found && tensor.is_privateuseone() ? tensor.device() : found;
      return tensor;
    });
    found = !found && argument.isDevice() ? argument.toDevice() : found;
  }
  return resolve(found.value_or(kType));
}

// Whether the host must wait for the result, because it is a number or its shape depends on the data.
bool synchronizes(const c10::OperatorHandle& op) {
  // Indexing waits only for a boolean mask, and the `nonzero` that it then calls is counted.
  return op.hasTag(at::Tag::data_dependent_output) ||
      (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index");
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  size_t first = stack->size() - schema.arguments().size();
  auto device = find_device(c10::ArrayRef(*stack).slice(first));
  bool float64 = false;
  HostCall call;
  for (size_t i = first; i < stack->size(); ++i) {
    auto& value = (*stack)[i];
    const auto& argument = schema.arguments()[i - first];
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    bool indices = value.isOptionalTensorList();
    map_tensors(value, [&](const at::Tensor& tensor) {
      if (tensor.is_cpu() && (indices || (tensor.dim() == 0 && !written))) {
        return tensor;
      }
      TORCH_CHECK(
          tensor.device() == device, "Expected all tensors to be on the same device, but found at least two devices, ",
          device, " and ", tensor.device(), "! (argument ", argument.name(), " of ", schema.name(), ")");
      TORCH_CHECK(!sim_lacks_bf16 || tensor.scalar_type() != at::kBFloat16, "This device cannot compute in bfloat16.");
      float64 |= is_float64(tensor.scalar_type());
      return call.to_host(tensor, written);
    });
    if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (argument.name() == "generator") {
      value = host_generator(value.isNone() ? default_generator(device) : value.toGenerator());
    }
  }
  ++sim_operator_calls;
  sim_synchronizations += synchronizes(op);
  op.redispatchBoxed(kHostKeys, stack);
  call.write_back();
  for (size_t i = first; i < stack->size(); ++i) {
    map_tensors((*stack)[i], [&](const at::Tensor& tensor) {
      float64 |= is_float64(tensor.scalar_type());
      return call.to_device(tensor, device);
    });
  }
  sim_float64_operations += float64;
}

// For CPU kernels that serve any device as they are.
void run_in_place(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::DeviceGuard guard((*stack)[stack->size() - op.schema().arguments().size()].toTensor().device());
  op.redispatchBoxed(kHostKeys, stack);
}

// Without a choice of its own, a device gets the attention whose memory is quadratic.
int64_t choose_attention(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const std::optional<at::Tensor>& mask,
    double dropout, bool causal, std::optional<double> scale, bool grouped) {
  auto host_mask = mask;
  if (mask && mask->is_privateuseone()) {
    host_mask = host_view(*mask).set_requires_grad(mask->requires_grad());
  }
  return at::_fused_sdp_choice(
      host_view(query), host_view(key), host_view(value), host_mask, dropout, causal, scale, grouped);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("set_", set_empty);
  m.impl("record_stream", record_stream);
  for (const char* name :
       {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_", "is_set_to",
        "set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset", "native_dropout"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<run_in_place>());
  }
  // torch would decompose these, with other rounding than the CPU's, or ask for a vendor's kernel.
  for (const char* name :
       {"silu_backward", "mish_backward", "native_layer_norm", "native_group_norm", "convolution",
        "convolution_backward"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY(torch_sim, m) {
  m.def("host_view(Tensor tensor) -> Tensor", host_view);
  m.def("default_generator(int index) -> Generator?", [](int64_t index) -> std::optional<at::Generator> {
    return default_generator(resolve({kType, static_cast<c10::DeviceIndex>(index)}));
  });
}

} // namespace sim

namespace at::native {
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &sim::choose_attention)
}
