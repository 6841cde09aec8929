"""Putting a model that does not train on a device."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tunefork._adapters.building import load_frozen_model
from tunefork._adapters.cpt import policy_of
from tunefork._devices import Device, Precision, choose_device, choose_precision, unusable_accelerators
from tunefork._doctor.gate import vet
from tunefork._errors import RunFailedError
from tunefork._jobs.using.settings import FrozenSettings
from tunefork._models.loading import move_to, quiet_transformers
from tunefork._models.policy import Policy
from tunefork._models.source import ModelSource
from tunefork._models.startup_check import choose_fast_paths
from tunefork._terminal import say, warn


@contextmanager
def take_device(settings: FrozenSettings, source: ModelSource) -> Iterator[tuple[Device, Precision]]:
    device = choose_device(settings.device, None).value
    if settings.device == "auto":
        for advice in unusable_accelerators():
            warn(advice)
    with device.in_use(), quiet_transformers():
        precision = choose_precision(settings.precision, device).value
        say(f"device: {device} in {precision}")
        vet(device, precision, settings.plain, config=source.config, quantize=source.quantize)
        try:
            yield device, precision
        except (RuntimeError, MemoryError) as error:
            if not device.is_out_of_memory(error):
                raise
            half = "--precision bf16, or " if precision.name == "fp32" else ""
            raise RunFailedError(
                f"{device} has too little memory for the model. Try {half}another --device."
            ) from error


def frozen_policy(source: ModelSource, device: Device, precision: Precision, text: np.ndarray, plain: bool) -> Policy:
    """On the fast paths that pass their check on the tokens of `text`."""
    policy = policy_of(load_frozen_model(source, device, precision), device, precision)
    move_to(policy, device)
    for path, choice in choose_fast_paths(policy, text, plain).items():
        if not choice.value and not plain:
            say(f"{path.replace('_', ' ')} is off: {choice.reason}")
    return policy
