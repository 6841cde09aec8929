"""Choosing a run's kernels: as pinned, as before it was resumed, or the fastest of those that are right."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tunefork._checks.configs import widths_of
from tunefork._checks.fast_paths import FastPathCheck, ForwardPlan
from tunefork._checks.kernels import Outcome, fastest, operators_of, split_candidates, try_kernels
from tunefork._config import TrainSettings
from tunefork._config.types import read_kernels
from tunefork._core.choices import ASKED_FOR, Choice
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import say, warn
from tunefork._devices import Device, Precision
from tunefork._distributed.parallel import Parallel
from tunefork._kernels.candidates import Candidate, Operator, candidate_named, reference_of
from tunefork._models.policy import Policy
from tunefork._training.workload import Workload

# A run of this many seconds repays timing the kernels, or compiling some, even with an empty cache.
_SECONDS_TO_TIME, _SECONDS_TO_COMPILE = 20, 600


def refuse_absent_kernels(settings: TrainSettings, device: Device, precision: Precision) -> None:
    mode, pins = read_kernels(settings.kernels)
    if settings.plain and (pins or mode == "fastest"):
        raise RefusedError("--plain uses none of the kernels that --kernels asks for. Give one of the two.")
    for operator, name in pins.items():
        if reason := candidate_named(Operator(operator), name).why_not(device, precision.name):
            raise _refusal(operator, name, reason)


def choose_kernels(
    policy: Policy,
    parallel: Parallel,
    workload: Workload,
    check: FastPathCheck,
    plan: ForwardPlan,
    recorded: Mapping[str, str] | None,
) -> ForwardPlan:
    """The `plan` with its kernels. All ranks call it. A resumed run keeps the kernels that it has `recorded`."""
    if workload.settings.plain:
        return plan
    mode, pins = read_kernels(workload.settings.kernels)
    device, precision, widths = policy.device, policy.precision, widths_of(policy.language_model.config)
    references = {operator: reference_of(operator, device).name for operator in operators_of(widths)}
    references = parallel.ranks.broadcast_object(references)
    with plan.applied(policy):
        seconds = workload.rough_seconds(policy) / parallel.ranks.size
    why_not_compile = (
        None if mode == "fastest" or seconds >= _SECONDS_TO_COMPILE else "the run would not repay compiling"
    )
    choices: dict[Operator, Choice[str]] = {}
    to_try: dict[Operator, list[Candidate]] = {}
    out = {}
    for operator, reference in references.items():
        if operator in pins or mode == "reference":
            choices[operator] = Choice(pins.get(operator, reference), ASKED_FOR)
        elif recorded is not None:
            choices[operator] = Choice(recorded.get(operator, reference), "as before the run was resumed")
        elif mode == "auto" and seconds < _SECONDS_TO_TIME:
            choices[operator] = Choice(reference, "the run is too short to repay timing the others")
        else:
            possible, out[operator] = parallel.ranks.broadcast_object(
                split_candidates(operator, device, precision, why_not_compile)
            )
            choices[operator] = Choice(reference, _in_words(out[operator]))
            to_try |= {operator: possible} if len(possible) > 1 else {}
        if choices[operator].value != reference:
            to_try[operator] = [candidate_named(operator, choices[operator].value)]

    by_rank = parallel.ranks.all_gather_object(try_kernels(device, precision, widths, to_try) if to_try else {})
    failures = {}
    for operator in to_try:
        outcomes = [_worst(each) for each in zip(*(own[operator] for own in by_rank), strict=True)]
        if operator in out:
            choices[operator] = Choice(fastest(outcomes) or references[operator], _in_words(outcomes + out[operator]))
        elif outcomes[0].reason:
            failures[operator] = outcomes[0].reason
    wanted: dict[str, str] = {
        operator: candidate_named(operator, choice.value).target
        for operator, choice in choices.items()
        if choice.value != references[operator] and operator not in failures
    }
    failures |= {Operator(name): reason for name, reason in check.failing_kernels(plan, wanted).items()}
    for operator, reason in failures.items():
        name = choices[operator].value
        if operator in pins:
            raise _refusal(operator, name, reason)
        warn(f"The {operator} kernel {name} is out: {reason}. This run uses {references[operator]}.")
        choices[operator] = Choice(references[operator], str(Outcome(name, reason=reason)))
    plan = replace(plan, kernels=choices)
    if plan.kernel_targets(device):
        say("kernels: " + ",".join(f"{operator}={choice.value}" for operator, choice in choices.items()))
    return plan


def _worst(on_each_rank: Sequence[Outcome]) -> Outcome:
    return max(on_each_rank, key=lambda outcome: outcome.seconds or float("inf"))


def _in_words(outcomes: Sequence[Outcome]) -> str:
    return "; ".join(map(str, outcomes))


def _refusal(operator: str, name: str, reason: str) -> RefusedError:
    return RefusedError(f"--kernels {operator}={name} cannot be used here: {reason}. Leave that pin out.")
