"""Putting a model that does not train on a device, for `eval`, `predict` and `chat`."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tunefork._commands.common.hardware import choose_device_with_advice, explaining_out_of_memory
from tunefork._commands.common.settings import InferenceSettings
from tunefork._commands.doctor.preflight import run_preflight
from tunefork._core.terminal import say
from tunefork._devices import Device, Precision, choose_precision
from tunefork._distributed.ranks import ALONE, Ranks
from tunefork._models.adapters.building import load_frozen_model, policy_of
from tunefork._models.fast.check import choose_fast_paths, say_which_are_off
from tunefork._models.loading import quiet_transformers
from tunefork._models.moving import move_to
from tunefork._models.policy import Policy
from tunefork._models.source import ModelSource


@contextmanager
def take_device(
    settings: InferenceSettings, source: ModelSource, index: int | None = None
) -> Iterator[tuple[Device, Precision]]:
    device = choose_device_with_advice(settings.device, index).value
    with device.in_use(), quiet_transformers():
        precision = choose_precision(settings.precision, device).value
        say(f"device: {device} in {precision}")
        run_preflight(device, precision, settings.plain, config=source.config, quantize=source.quantize)
        half = "--precision bf16, or " if precision.name == "fp32" else ""
        too_large = f"{device} has too little memory for the model. Try {half}another --device."
        with explaining_out_of_memory(device, too_large):
            yield device, precision


def frozen_policy(
    source: ModelSource, device: Device, precision: Precision, text: np.ndarray, plain: bool, ranks: Ranks = ALONE
) -> Policy:
    """On the fast paths that pass their check on the tokens of `text`."""
    policy = policy_of(load_frozen_model(source, device, precision), device, precision)
    policy.take_images(source)
    move_to(policy, device)
    paths = choose_fast_paths(policy, text, plain, ranks)
    if not plain:
        say_which_are_off(paths.items())
    return policy
