"""Taking the hardware for a job: the device, the precision and the other ranks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from tunefork._checks.preflight import run_preflight
from tunefork._config import TrainSettings
from tunefork._config.inference import InferenceSettings
from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.terminal import say, warn
from tunefork._devices import (
    Capability,
    Device,
    Precision,
    choose_device,
    choose_precision,
    stop_keeping_large_blocks,
    unusable_accelerators,
)
from tunefork._distributed.mesh import Mesh
from tunefork._distributed.ranks import ALONE, Ranks, join_ranks, local_rank, patience_under, world_size
from tunefork._models.loading import quiet_transformers
from tunefork._models.source import ModelSource

# Smaller blocks are mostly activations, and handing those back too made a small model's steps 1.7 times as slow.
_UNPACKED_WEIGHT_BYTES = 2**22


@dataclass(frozen=True)
class Hardware:
    # Without the capabilities that failed the preflight.
    device: Device
    precision: Precision
    ranks: Ranks
    # --plain: no fast path is used.
    is_plain: bool
    # The device, the precision, the preflight's findings and a run's mesh, with their reasons.
    choices: Mapping[str, Choice[Any]]


@contextmanager
def take_hardware(
    settings: TrainSettings | InferenceSettings, source: ModelSource, alone: bool = False
) -> Iterator[Hardware]:
    """The preflight probes the device at the shapes of `source`. A job that runs `alone` joins no other ranks."""
    chosen = choose_device(settings.device, None if alone else local_rank())
    for advice in unusable_accelerators() if settings.device == "auto" else ():
        warn(advice)
    device, training = chosen.value, settings if isinstance(settings, TrainSettings) and not alone else None
    if training:
        refuse_impossible_sharding(training, device, world_size())
    even_alone = bool(training and training.offload)
    joining = nullcontext(ALONE) if alone else join_ranks(device, even_alone, patience_under(settings))
    with device.in_use(), quiet_transformers(), joining as ranks:
        if device.is_host and source.quantize == "nf4":
            # Each unpacked weight would leave a hole in the heap, and together those outgrow the model.
            stop_keeping_large_blocks(_UNPACKED_WEIGHT_BYTES)
        precision = ranks.broadcast_object(choose_precision(settings.precision, device))
        say(f"device: {device} in {precision.value}")
        half = "--precision bf16, or " if precision.value.name == "fp32" else ""
        way_out = "Add --dry-run to see what would fit." if training else f"Try {half}another --device."
        with _explaining_out_of_memory(device, f"{device} ran out of memory. {way_out}"):
            found = run_preflight(
                device, precision.value, settings.plain, config=source.config, quantize=source.quantize
            )
            choices = {
                "device": Choice(str(device), chosen.reason),
                "precision": Choice(precision.value.name, precision.reason),
            }
            yield Hardware(
                found.applied_to(device, precision.value),
                precision.value,
                ranks,
                settings.plain,
                {**choices, **found.choices},
            )


def refuse_impossible_sharding(settings: TrainSettings, device: Device, ranks: int) -> None:
    if settings.offload and device.is_host:
        raise RefusedError("--offload moves weights from an accelerator to the host, and this run is on the CPU.")
    if Mesh.of(settings, ranks).is_sharded and (reason := device.lacks(Capability.FSDP)):
        raise RefusedError(f"{device} cannot run FSDP: {reason}. Use --parallel ddp.")


@contextmanager
def _explaining_out_of_memory(device: Device, message: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not device.is_out_of_memory(error):
            raise
        raise RunFailedError(message) from error
