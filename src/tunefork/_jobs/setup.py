"""From settings to a policy that is ready to train, on every rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tunefork._choices import Choice
from tunefork._config import TrainSettings
from tunefork._devices import (
    Capability,
    Device,
    Precision,
    choose_device,
    choose_peak_flops,
    choose_precision,
    unusable_accelerators,
)
from tunefork._doctor.gate import vet
from tunefork._errors import RefusedError, RunFailedError
from tunefork._jobs.inputs import Inputs
from tunefork._models.adapters import inherited_settings, load_trainable_model
from tunefork._models.loading import move_to, quiet_transformers, receive_from_first_rank
from tunefork._models.memory import plan_memory
from tunefork._models.policy import Policy
from tunefork._models.startup_check import choose_fast_paths
from tunefork._parallel import Ddp, Fsdp, Parallel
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
    if _is_sharded(settings, ranks) and (reason := device.lacks(Capability.FSDP)):
        raise RefusedError(f"{device} cannot run FSDP: {reason}. Use --parallel ddp.")
    if ranks % (settings.shard_size or 1):
        raise RefusedError(f"--shard-size {settings.shard_size} does not divide the {ranks} ranks.")


def fill_in_defaults(settings: TrainSettings, inputs: Inputs) -> tuple[TrainSettings, Choices]:
    """config.yaml gets the values that decide the result, so that it outlives a change of defaults."""
    schedule = Schedule(settings, len(inputs.dataset))
    defaults: Choices = {
        "lr": Choice(schedule.peak_lr, f"the default for --adapter {settings.adapter}"),
        "warmup": Choice(schedule.warmup, f"3% of {schedule.steps:,} steps"),
        "max_length": Choice(inputs.source.context_length, "the model's context length"),
    }
    choices = {name: choice for name, choice in defaults.items() if getattr(settings, name) is None}
    for name, value in inherited_settings(inputs.source, settings).items():
        choices[name] = Choice(value, "that of the adapter which goes on training")
    if settings.adapter != "none" and (new := sorted(set(inputs.dataset.stop_ids) - inputs.source.stop_ids)):
        tokens = ", ".join(inputs.source.tokenizer.convert_ids_to_tokens(new))
        warn(f"Replies end with {tokens}, where the base model does not stop. Give generate() eos_token_id={new}.")
    if schedule.warmup >= schedule.steps:
        warn(f"The warm-up of {schedule.warmup:,} steps outlasts the run's {schedule.steps:,}: --lr is never reached.")
    return settings.model_copy(update={name: choice.value for name, choice in choices.items()}), choices


def build_policy(settings: TrainSettings, inputs: Inputs, hardware: Hardware) -> tuple[Policy, Parallel, Choices]:
    device, precision, ranks = hardware.device, hardware.precision, hardware.ranks
    choices = vet(device, precision, settings.plain, config=inputs.source.config)
    is_sharded = _is_sharded(settings, ranks.size)
    model = load_trainable_model(inputs.source, settings, device, precision, empty=is_sharded and not ranks.is_first)
    policy = Policy(model, device, precision)
    reduce_dtype = Precision(settings.reduce_precision).dtype
    parallel = Parallel(policy, ranks)
    if is_sharded:
        if not policy.layers:
            raise RefusedError("This model marks no layers for FSDP to gather one at a time. Use --parallel ddp.")
        bring = partial(receive_from_first_rank, device=device, ranks=ranks, arrived=set())
        shard_size = settings.shard_size or ranks.size
        parallel = Fsdp(
            policy, ranks, device, policy.layers, bring, shard_size, settings.offload, precision.dtype, reduce_dtype
        )
    else:
        move_to(model, device)
    choices |= _tune(policy, settings, inputs, parallel)
    # Last, since DDP would take the checks' passes for training.
    if ranks.size > 1 and not is_sharded:
        parallel = Ddp(policy, ranks, reduce_dtype)
    return policy, parallel, choices


def _is_sharded(settings: TrainSettings, ranks: int) -> bool:
    return settings.parallel == "fsdp" and (ranks > 1 or settings.offload)


def _tune(policy: Policy, settings: TrainSettings, inputs: Inputs, parallel: Parallel) -> Choices:
    """Pick what changes the speed and never the result."""
    ranks = parallel.ranks
    data = inputs.dataset
    sample = [data[row].sequences[0] for row in range(0, len(data), max(1, len(data) // 8))]
    policy.recompute_activations(bool(settings.recompute))
    text = np.concatenate([sequence.ids[-40:] for sequence in sample])
    paths = choose_fast_paths(policy, text, settings.plain, ranks, parallel.recover)
    for path, choice in paths.items():
        if not choice.value and not settings.plain:
            say(f"{path.replace('_', ' ')} is off: {choice.reason}")
    return {
        **{path.value: choice for path, choice in paths.items()},
        **vars(plan_memory(policy, settings, data.longest, sample, ranks)),
        "peak_flops": choose_peak_flops(policy.device, policy.precision),
    }


@contextmanager
def _explaining_out_of_memory(device: Device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not device.is_out_of_memory(error):
            raise
        raise RunFailedError(f"{device} ran out of memory. Add --dry-run to see what would fit.") from error
