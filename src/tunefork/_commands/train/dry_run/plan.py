"""The plan of a run, worked out without its weights."""

from dataclasses import asdict
from typing import Any

from tunefork._commands.common.hardware import refuse_impossible_sharding
from tunefork._commands.common.inputs import read_inputs_and_rewards
from tunefork._commands.train.defaults import fill_in_defaults
from tunefork._commands.train.dry_run.advice import Adviser
from tunefork._commands.train.dry_run.forecast import Forecaster, ranks_on_host
from tunefork._config import TrainSettings
from tunefork._core.terminal import printable, stdout
from tunefork._devices import Device, choose_device, choose_precision
from tunefork._devices.planned import PlannedCard
from tunefork._objectives.methods import METHODS

_VERDICTS = {True: "It fits.", False: "It does not fit.", None: "Whether it fits is not known."}


def plan_run(method: str, settings: TrainSettings) -> dict[str, Any]:
    inputs, _ = read_inputs_and_rewards(settings, METHODS[method].takes_under(settings))
    device: Device
    if settings.memory:
        device = PlannedCard(settings.memory)
    else:  # The first of --devices stands for all of them.
        device = choose_device(settings.device, settings.devices[0] if settings.devices else None).value
    refuse_impossible_sharding(settings, device, ranks_on_host(settings) * settings.nodes)
    settings, _ = fill_in_defaults(method, settings, inputs)
    with device.in_use():
        precision = choose_precision(settings.precision, device).value
        forecaster = Forecaster(METHODS[method], settings, inputs, device)
        forecast = forecaster(settings, precision)
        adviser = Adviser(forecaster, settings, precision, device, inputs.dataset)
        advice = adviser.options() if forecast.fits is False else []
    choices = asdict(forecast.plan) if forecast.plan else {"micro_tokens": None, "recompute": None}
    return {
        "device": {
            "type": "accelerator" if settings.memory else device.type,
            "vendor": device.vendor,
            "name": device.name,
        },
        "precision": precision.name,
        "ranks": forecast.ranks,
        "parallel": settings.parallel if forecast.ranks > 1 or settings.offload else None,
        "steps": forecaster.steps,
        "tokens": forecaster.tokens,
        "trained_tokens": forecaster.trained_tokens,
        "tokens_are_upper_bounds": bool(settings.new_tokens),
        "images": len(inputs.dataset.images),
        "tower_weights": forecaster.tower_weights(settings) if inputs.source.needs_tower else 0,
        **choices,
        "largest_pass_tokens": forecast.micro_batch_tokens,
        "memory_bytes": {**asdict(forecast.memory), "total": forecast.memory.total},
        "why_no_activations": forecast.problem,
        "offloaded_bytes": forecast.offloaded,
        "free_memory_bytes": forecast.free,
        "fits": forecast.fits,
        "advice": advice,
    }


def print_plan(plan: dict[str, Any]) -> None:
    for line in (*_work_lines(plan), "", *_memory_lines(plan), "", *_verdict_lines(plan)):
        stdout.print(printable(line))


def _work_lines(plan: dict[str, Any]) -> list[str]:
    ranks = f"{plan['ranks']} under {plan['parallel'].upper()}" if plan["parallel"] else "1"
    bound = "at most " if plan["tokens_are_upper_bounds"] else ""
    rows = {
        "device": f"{plan['device']['type']} ({plan['device']['name']}) in {plan['precision']}",
        "ranks": ranks,
        "steps": f"{plan['steps']:,}",
        "tokens": f"{bound}{plan['tokens']:,}, of which {bound}{plan['trained_tokens']:,} are trained",
    }
    if plan["images"]:
        rows["images"] = f"{plan['images']:,}, through a tower of {plan['tower_weights']:,} weights"
    if budget := plan["micro_tokens"]:
        rows["token budget"] = f"{budget['value']:,} ({budget['reason']})"
        rows["recompute"] = f"{'yes' if plan['recompute']['value'] else 'no'} ({plan['recompute']['reason']})"
        rows["micro-batch"] = f"at most {plan['largest_pass_tokens']:,} tokens"
    return [f"{name:<14}{text}" for name, text in rows.items()]


def _memory_lines(plan: dict[str, Any]) -> list[str]:
    rows = {**plan["memory_bytes"], "free": plan["free_memory_bytes"]}
    lines = ["Memory of each rank at its peak:", *(f"  {name:<12}{_size(size):>10}" for name, size in rows.items())]
    if plan["offloaded_bytes"]:
        lines.append(f"Each rank also keeps {_size(plan['offloaded_bytes'])} in host memory.")
    if problem := plan["why_no_activations"]:
        lines.append(f"Activations are left out, since this model cannot run without values: {problem}")
    return lines


def _verdict_lines(plan: dict[str, Any]) -> list[str]:
    lines = [_VERDICTS[plan["fits"]]]
    if plan["advice"]:
        lines[0] += " It would with any one of these:"
        lines += [f"  {option['flags']}  ({_size(option['total_bytes'])})" for option in plan["advice"]]
    elif plan["fits"] is False:
        lines[0] += " No flag is known to be enough: use a smaller model, or more memory or hosts."
    return lines


def _size(size: int | None) -> str:
    if size is None:
        return "unknown"
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
