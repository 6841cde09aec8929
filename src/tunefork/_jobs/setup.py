"""Taking the hardware, and filling in the settings that were left open."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tunefork._adapters.cpt import refuse_unfit_context
from tunefork._adapters.saved import inherited_settings
from tunefork._choices import Choice
from tunefork._config import TrainSettings
from tunefork._devices import (
    Capability,
    Device,
    Precision,
    choose_device,
    choose_precision,
    unusable_accelerators,
)
from tunefork._errors import RefusedError, RunFailedError
from tunefork._jobs.inputs import Inputs
from tunefork._methods.pairings import refuse_impossible_pairing
from tunefork._models.loading import quiet_transformers
from tunefork._ranks import Ranks, join_ranks, local_rank, world_size
from tunefork._schedule import Schedule
from tunefork._terminal import say, warn

Choices = dict[str, Choice[Any]]


@dataclass(frozen=True)
class Hardware:
    device: Device
    precision: Precision
    ranks: Ranks
    choices: Choices


@contextmanager
def take_hardware(settings: TrainSettings) -> Iterator[Hardware]:
    device_choice = choose_device(settings.device, local_rank())
    device = device_choice.value
    if settings.device == "auto":
        for advice in unusable_accelerators():
            warn(advice)
    refuse_impossible_sharding(settings, device, world_size())
    with (
        device.in_use(),
        quiet_transformers(),
        _explaining_out_of_memory(device),
        join_ranks(device, even_alone=settings.offload) as ranks,
    ):
        precision = ranks.share(choose_precision(settings.precision, device))
        several = f", {ranks.size} ranks under {settings.parallel.upper()}" if ranks.size > 1 else ""
        say(f"device: {device} in {precision.value}{several}")
        yield Hardware(device, precision.value, ranks, {"device": device_choice, "precision": precision})


def refuse_impossible_sharding(settings: TrainSettings, device: Device, ranks: int) -> None:
    if settings.offload and device.is_host:
        raise RefusedError("--offload moves weights from an accelerator to the host, and this run is on the CPU.")
    if is_sharded(settings, ranks) and (reason := device.lacks(Capability.FSDP)):
        raise RefusedError(f"{device} cannot run FSDP: {reason}. Use --parallel ddp.")
    if ranks % (settings.shard_size or 1):
        raise RefusedError(f"--shard-size {settings.shard_size} does not divide the {ranks} ranks.")


def fill_in_defaults(settings: TrainSettings, inputs: Inputs) -> tuple[TrainSettings, Choices]:
    """config.yaml gets the values that decide the result, so that it outlives a change of defaults."""
    schedule = Schedule(settings, len(inputs.dataset))
    defaults: Choices = {
        "lr": Choice(schedule.peak_lr, f"the method's default for --adapter {settings.adapter}"),
        "warmup": Choice(schedule.warmup, f"3% of {schedule.steps:,} steps"),
        "max_length": Choice(inputs.source.context_length, "the model's context length"),
    }
    choices = {name: choice for name, choice in defaults.items() if getattr(settings, name) is None}
    for name, value in inherited_settings(inputs.source, settings).items():
        choices[name] = Choice(value, "that of the adapter which goes on training")
    if settings.adapter != "none" and (new := sorted(set(inputs.dataset.stop_ids) - inputs.source.stop_ids)):
        tokens = ", ".join(inputs.source.tokenizer.convert_ids_to_tokens(new))
        warn(
            f"Replies end with {tokens}. peft loads the base model's stop tokens, so give generate() "
            f"eos_token_id={new}, or the saved generation_config.json."
        )
    if settings.adapter == "cpt":
        refuse_unfit_context(inputs.source, settings, inputs.dataset, inputs.eval_dataset)
    if schedule.warmup >= schedule.steps:
        warn(f"The warm-up of {schedule.warmup:,} steps outlasts the run's {schedule.steps:,}: --lr is never reached.")
    settings = settings.model_copy(update={name: choice.value for name, choice in choices.items()})
    refuse_impossible_pairing("sft", settings)  # For what was inherited. The method has been checked.
    return settings, choices


def is_sharded(settings: TrainSettings, ranks: int) -> bool:
    return settings.parallel == "fsdp" and (ranks > 1 or settings.offload)


@contextmanager
def _explaining_out_of_memory(device: Device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not device.is_out_of_memory(error):
            raise
        raise RunFailedError(f"{device} ran out of memory. Add --dry-run to see what would fit.") from error
