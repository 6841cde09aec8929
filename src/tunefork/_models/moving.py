"""Moving a model's weights between the host and a device, with tied weights staying tied."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from tunefork._devices import Cpu, Device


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
