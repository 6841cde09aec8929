"""QLoRA."""

from typing import Any

from tunefork._devices import Device


def quantise(model: Any, device: Device) -> None:
    raise NotImplementedError
