"""Moving a model's weights between the host, a device and the ranks, with tied weights staying tied."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tunefork._core.errors import RunFailedError
from tunefork._devices import Cpu, Device
from tunefork._distributed.ranks import Ranks


def move_to(model: nn.Module, device: Device) -> None:
    """Like `model.to`, which on a plug-in's device would untie the embedding from the head."""
    replace_weights(model, lambda weight: weight.detach().to(device.torch))
    replace_buffers(model, lambda buffer: buffer.to(device.torch))


def is_placeholder(weight: Tensor) -> bool:
    """A weight that is still to be read is one zero, repeated. `ModelFiles` fills that very object."""
    return weight.numel() > 1 and not any(weight.stride())


@contextmanager
def temporarily_on(device: Device, layer: nn.Module) -> Iterator[None]:
    """The layer comes back with whatever it gained meanwhile. It must share no weight with another."""
    if device.is_host or any(weight.is_meta or is_placeholder(weight) for weight in layer.parameters()):
        yield
        return
    try:
        move_to(layer, device)
        yield
    finally:
        move_to(layer, Cpu())


def receive_from_first_rank(module: nn.Module, device: Device, ranks: Ranks, arrived: set[nn.Module]) -> None:
    """Put rank 0's weights and buffers on every rank's device, but for those of the modules that have `arrived`."""
    new = [each for each in module.modules() if each not in arrived]
    arrived.update(new)
    # Buffers too: no state dict holds some of them, such as the rotary frequencies.
    tensors = list(dict.fromkeys(tensor for each in new for tensor in (*each.parameters(False), *each.buffers(False))))
    shapes = [tensor.shape for tensor in tensors]
    first_shapes, dtypes = ranks.broadcast_object((shapes, [tensor.dtype for tensor in tensors]))
    if shapes != first_shapes:
        raise RunFailedError("The model's files hold other weights than its config describes. Use --parallel ddp.")
    received = {
        tensor: ranks.broadcast(
            tensor.detach().to(device.torch).contiguous()
            if ranks.is_first
            else torch.empty(tensor.shape, dtype=dtype, device=device.torch)
        )
        for tensor, dtype in zip(tensors, dtypes, strict=True)
    }
    replace_weights(module, received.get)
    replace_buffers(module, received.get)


def replace_weights(model: nn.Module, replacement: Callable[[Tensor], Tensor | None]) -> None:
    """Tied weights stay tied. A weight whose replacement is None stays as it is."""
    replaced: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in replaced:
                values = replacement(weight)
                replaced[weight] = weight if values is None else nn.Parameter(values, weight.requires_grad)
            setattr(module, name, replaced[weight])


def replace_buffers(model: nn.Module, replacement: Callable[[Tensor], Tensor | None]) -> None:
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if (values := replacement(buffer)) is not None:
                setattr(module, name, values)
