"""Taking the hardware: the device, the precision and the other ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tunefork._config import TrainSettings
from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.terminal import say, warn
from tunefork._devices import (
    Capability,
    Device,
    Precision,
    choose_device,
    choose_precision,
    unusable_accelerators,
)
from tunefork._distributed.ranks import Ranks, join_ranks, local_rank, world_size
from tunefork._models.loading import quiet_transformers

Choices = dict[str, Choice[Any]]


@dataclass(frozen=True)
class Hardware:
    device: Device
    precision: Precision
    ranks: Ranks
    choices: Choices


@contextmanager
def take_hardware(settings: TrainSettings) -> Iterator[Hardware]:
    device_choice = choose_device_with_advice(settings.device, local_rank())
    device = device_choice.value
    refuse_impossible_sharding(settings, device, world_size())
    with (
        device.in_use(),
        quiet_transformers(),
        explaining_out_of_memory(device, f"{device} ran out of memory. Add --dry-run to see what would fit."),
        join_ranks(device, even_alone=settings.offload) as ranks,
    ):
        precision = ranks.broadcast_object(choose_precision(settings.precision, device))
        several = f", {ranks.size} ranks under {settings.parallel.upper()}" if ranks.size > 1 else ""
        say(f"device: {device} in {precision.value}{several}")
        yield Hardware(device, precision.value, ranks, {"device": device_choice, "precision": precision})


def choose_device_with_advice(request: str, index: int | None = None) -> Choice[Device]:
    """Warns of the accelerators that `auto` had to pass over."""
    choice = choose_device(request, index)
    if request == "auto":
        for advice in unusable_accelerators():
            warn(advice)
    return choice


def refuse_impossible_sharding(settings: TrainSettings, device: Device, ranks: int) -> None:
    if settings.offload and device.is_host:
        raise RefusedError("--offload moves weights from an accelerator to the host, and this run is on the CPU.")
    if is_sharded(settings, ranks) and (reason := device.lacks(Capability.FSDP)):
        raise RefusedError(f"{device} cannot run FSDP: {reason}. Use --parallel ddp.")
    if ranks % (settings.shard_size or 1):
        raise RefusedError(f"--shard-size {settings.shard_size} does not divide the {ranks} ranks.")


def is_sharded(settings: TrainSettings, ranks: int) -> bool:
    return settings.parallel == "fsdp" and (ranks > 1 or settings.offload)


@contextmanager
def explaining_out_of_memory(device: Device, message: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not device.is_out_of_memory(error):
            raise
        raise RunFailedError(message) from error
