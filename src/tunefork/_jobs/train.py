"""A training run, from its settings to its finished folder."""

import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from tunefork._choices import Choice
from tunefork._config import TrainSettings
from tunefork._data import Dataset
from tunefork._devices import (
    Device,
    Precision,
    choose_device,
    choose_peak_flops,
    choose_precision,
    unusable_accelerators,
)
from tunefork._doctor.gate import vet
from tunefork._errors import RunFailedError, first_line
from tunefork._jobs.inputs import Inputs
from tunefork._loop import Loop, Metrics
from tunefork._meter import Meter
from tunefork._models.adapters import inherited_settings, load_trainable_model
from tunefork._models.loading import move_to, quiet_transformers
from tunefork._models.memory import plan_memory
from tunefork._models.policy import Policy
from tunefork._models.saving import save_model
from tunefork._models.startup_check import choose_fast_paths
from tunefork._objectives.base import Objective
from tunefork._optimizer import LossScale, Optimizer
from tunefork._profiling import profiling
from tunefork._progress import ProgressDisplay
from tunefork._run_folder import TRACE, Run, RunWriter, choose_folder
from tunefork._schedule import Schedule
from tunefork._terminal import say, warn

Choices = dict[str, Choice[Any]]


def train(method: str, objective: Objective, settings: TrainSettings, inputs: Inputs) -> Run:
    device_choice = choose_device(settings.device)
    device = device_choice.value
    if settings.device == "auto":
        for advice in unusable_accelerators():
            warn(advice)
    with device.in_use(), quiet_transformers(), _explaining_out_of_memory(device):
        precision = choose_precision(settings.precision, device)
        settings, choices = _fill_in_defaults(settings, inputs)
        say(f"device: {device} in {precision.value}")
        choices |= vet(device, precision.value, settings.plain)
        policy = _load_policy(settings, inputs, device, precision.value)
        choices |= {"device": device_choice, "precision": precision, **_tune(policy, settings, inputs)}
        choices["peak_flops"] = choose_peak_flops(device, precision.value)

        # Only now, with nothing left to refuse, is a run that --overwrite gave up removed.
        folder = choose_folder(settings)
        info = _describe(method, device, precision.value, inputs, choices)
        writer = RunWriter(folder, settings.model_copy(update={"out": folder}), info)
        schedule = Schedule(settings, len(inputs.dataset))
        with _recording_status(writer):
            optimizer = Optimizer(policy.trainable().values(), settings, device)
            trace = folder / TRACE if settings.profile else None
            with ProgressDisplay(schedule.steps) as progress, profiling(trace, schedule.steps) as end_step:
                Loop(
                    policy=policy,
                    objective=objective,
                    optimizer=optimizer,
                    loss_scale=LossScale(precision.value),
                    schedule=schedule,
                    data=inputs.dataset,
                    eval_data=inputs.eval_dataset,
                    micro_tokens=choices["micro_tokens"].value,
                    meter=Meter(policy, choices["peak_flops"].value),
                    log=partial(_log, writer, progress, end_step),
                ).run()
            writer.update(update_norm=optimizer.update_norm())
            policy.use([])
            writer.save_model(partial(save_model, policy.model, inputs.source, inputs.dataset.stop_ids))
    return writer.run


def _fill_in_defaults(settings: TrainSettings, inputs: Inputs) -> tuple[TrainSettings, Choices]:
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


def _load_policy(settings: TrainSettings, inputs: Inputs, device: Device, precision: Precision) -> Policy:
    model = load_trainable_model(inputs.source, settings, device, precision)
    move_to(model, device)
    return Policy(model, device, precision)


def _tune(policy: Policy, settings: TrainSettings, inputs: Inputs) -> Choices:
    """Pick what changes the speed and never the result."""
    data = inputs.dataset
    sample = [data[row].sequences[0] for row in range(0, len(data), max(1, len(data) // 8))]
    policy.recompute_activations(bool(settings.recompute))
    paths = choose_fast_paths(policy, np.concatenate([sequence.ids[-40:] for sequence in sample]), settings.plain)
    for path, choice in paths.items():
        if not choice.value and not settings.plain:
            say(f"{path.replace('_', ' ')} is off: {choice.reason}")
    plan = plan_memory(policy, settings, data.longest, sample)
    return {**{path.value: choice for path, choice in paths.items()}, **vars(plan)}


def _describe(method: str, device: Device, precision: Precision, inputs: Inputs, choices: Choices) -> dict[str, Any]:
    libraries = ("tunefork", "torch", "transformers", "peft", "tokenizers")
    return {
        "method": method,
        "device": {"type": device.type, "vendor": device.vendor, "name": device.name, "count": 1},
        "precision": precision.name,
        "versions": {"python": platform.python_version(), **{library: version(library) for library in libraries}},
        "data": _describe_data(inputs.dataset),
        "eval_data": None if inputs.eval_dataset is None else _describe_data(inputs.eval_dataset),
        "choices": {name: _describe_choice(choice) for name, choice in choices.items()},
    }


def _describe_data(dataset: Dataset) -> Mapping[str, Any]:
    return {"fingerprint": dataset.fingerprint, **asdict(dataset.counts)}


def _describe_choice(choice: Choice[Any]) -> Mapping[str, Any]:
    is_plain = choice.value is None or isinstance(choice.value, int | float)
    return {"value": choice.value if is_plain else str(choice.value), "reason": choice.reason}


def _log(writer: RunWriter, progress: ProgressDisplay, end_step: Callable[[], None], metrics: Metrics) -> None:
    writer.log(metrics)
    progress.show(metrics)
    if metrics["split"] == "train":
        end_step()


@contextmanager
def _recording_status(writer: RunWriter) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        writer.update(status="stopped" if isinstance(error, KeyboardInterrupt) else "failed", error=first_line(error))
        raise
    writer.update(status="finished")


@contextmanager
def _explaining_out_of_memory(device: Device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not device.is_out_of_memory(error):
            raise
        raise RunFailedError(
            f"{device} ran out of memory. Try --recompute, a lower --micro-tokens or a lower --max-length."
        ) from error
