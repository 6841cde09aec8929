"""Choosing a run's kernels: as pinned, as before it was resumed, the best known, or the fastest that is right."""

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
from tunefork._kernels.candidates import Candidate, Operator, best_known, candidate_named, reference_of
from tunefork._models.nf4 import nf4_weights
from tunefork._models.policy import Policy
from tunefork._training.workload import Workload

# A run of this many seconds repays timing the kernels, or compiling some, even with an empty cache. Where the device
# has a best known kernel, timing gains less, and waits for the longer run too.
_SECONDS_TO_TIME, _SECONDS_TO_COMPILE = 20, 600


def refuse_absent_kernels(settings: TrainSettings, device: Device, precision: Precision) -> None:
    mode, pins = read_kernels(settings.kernels)
    if settings.plain and (pins or mode == "fastest"):
        raise RefusedError("--plain uses none of the kernels that --kernels asks for. Give one of the two.")
    for operator, name in pins.items():
        if reason := candidate_named(Operator(operator), name).why_not(device, precision.name):
            raise _refusal(operator, name, reason)


def best_known_kernels(policy: Policy, parallel: Parallel, check: FastPathCheck, plan: ForwardPlan) -> ForwardPlan:
    """The `plan` with kernels for a job that times none. All ranks call it."""
    known = {operator: _best_known(operator, policy, parallel, check) for operator in _references(policy, parallel)}
    choices = {operator: choice for operator, choice in known.items() if choice}
    return _checked_in_model(policy, parallel, check, plan, choices, {}, {})


def choose_kernels(
    policy: Policy,
    parallel: Parallel,
    workload: Workload,
    check: FastPathCheck,
    plan: ForwardPlan,
    recorded: Mapping[str, str] | None,
) -> ForwardPlan:
    """The `plan` with a run's kernels. All ranks call it. A resumed run keeps the kernels that it has `recorded`."""
    if workload.settings.plain:
        return plan
    mode, pins = read_kernels(workload.settings.kernels)
    device, precision, widths = policy.device, policy.precision, widths_of(policy.language_model.config)
    with plan.applied(policy):
        seconds = workload.rough_seconds(policy) / parallel.ranks.size
    is_long = mode == "fastest" or seconds >= _SECONDS_TO_COMPILE
    choices: dict[Operator, Choice[str]] = {}
    to_try: dict[Operator, list[Candidate]] = {}
    out, failures = {}, {}
    for operator, reference in _references(policy, parallel).items():
        if operator in pins or mode == "reference":
            choices[operator] = Choice(pins.get(operator, reference), ASKED_FOR)
        elif recorded is not None:
            choices[operator] = Choice(recorded.get(operator, reference), "as before the run was resumed")
        elif not is_long and (known := _best_known(operator, policy, parallel, check)):
            choices[operator] = known
        elif not is_long and seconds < _SECONDS_TO_TIME:
            choices[operator] = Choice(reference, "the run is too short to repay timing the others")
        else:
            possible, out[operator] = parallel.ranks.broadcast_object(
                split_candidates(operator, device, precision, None if is_long else "the run would not repay compiling")
            )
            choices[operator] = Choice(reference, _in_words(out[operator]))
            to_try |= {operator: possible} if len(possible) > 1 else {}
        chosen = candidate_named(operator, choices[operator].value)
        if chosen.name == reference:
            continue
        if chosen not in _known(operator, policy, parallel):
            to_try[operator] = [chosen]
        elif reason := check.why_not_kernel(operator, chosen):
            failures[operator] = reason

    by_rank = parallel.ranks.all_gather_object(try_kernels(device, precision, widths, to_try) if to_try else {})
    for operator in to_try:
        outcomes = [_worst(each) for each in zip(*(own[operator] for own in by_rank), strict=True)]
        if operator in out:
            best = fastest(outcomes) or choices[operator].value
            choices[operator] = Choice(best, _in_words(outcomes + out[operator]))
        elif outcomes[0].reason:
            failures[operator] = outcomes[0].reason
    plan = _checked_in_model(policy, parallel, check, plan, choices, failures, pins)
    if plan.kernel_targets(device):
        say("kernels: " + ",".join(f"{operator}={choice.value}" for operator, choice in plan.kernels.items()))
    return plan


def _references(policy: Policy, parallel: Parallel) -> dict[Operator, str]:
    operators = operators_of(widths_of(policy.language_model.config), is_quantised=bool(nf4_weights(policy)))
    return parallel.ranks.broadcast_object({each: reference_of(each, policy.device).name for each in operators})


def _known(operator: Operator, policy: Policy, parallel: Parallel) -> list[Candidate]:
    return parallel.ranks.broadcast_object(best_known(operator, policy.device, policy.precision.name))


def _best_known(operator: Operator, policy: Policy, parallel: Parallel, check: FastPathCheck) -> Choice[str] | None:
    out: list[Outcome] = []
    for candidate in _known(operator, policy, parallel):
        if not (reason := check.why_not_kernel(operator, candidate)):
            return Choice(candidate.name, "; ".join(["the best known on this device, and checked", *map(str, out)]))
        out.append(Outcome(candidate.name, reason=reason))
    return Choice(_references(policy, parallel)[operator], _in_words(out)) if out else None


def _checked_in_model(
    policy: Policy,
    parallel: Parallel,
    check: FastPathCheck,
    plan: ForwardPlan,
    choices: Mapping[Operator, Choice[str]],
    failures: Mapping[Operator, str],
    pins: Mapping[str, str],
) -> ForwardPlan:
    """A kernel that has failed alone, or that fails in the model, gives way to its reference."""
    references, kernels = _references(policy, parallel), dict(choices)
    wanted: dict[str, str] = {
        operator: candidate_named(operator, choice.value).target
        for operator, choice in choices.items()
        if choice.value != references[operator] and operator not in failures
    }
    in_model = {Operator(name): reason for name, reason in check.failing_kernels(plan, wanted).items()}
    for operator, reason in {**failures, **in_model}.items():
        name = choices[operator].value
        if operator in pins:
            raise _refusal(operator, name, reason)
        warn(f"The {operator} kernel {name} is out: {reason}. This run uses {references[operator]}.")
        kernels[operator] = Choice(references[operator], str(Outcome(name, reason=reason)))
    return replace(plan, kernels=kernels)


def _worst(on_each_rank: Sequence[Outcome]) -> Outcome:
    return max(on_each_rank, key=lambda outcome: outcome.seconds or float("inf"))


def _in_words(outcomes: Sequence[Outcome]) -> str:
    return "; ".join(map(str, outcomes))


def _refusal(operator: str, name: str, reason: str) -> RefusedError:
    return RefusedError(f"--kernels {operator}={name} cannot be used here: {reason}. Leave that pin out.")
