"""Choosing a run's kernels: as pinned, as before it was resumed, the fastest that is right, or the best known."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tunefork._checks.configs import widths_of
from tunefork._checks.fast_paths import FastPathCheck, ForwardPlan
from tunefork._checks.kernels import Outcome, fastest, operators_of, precision_for_trials, split_candidates, try_kernels
from tunefork._config import TrainSettings
from tunefork._config.types import read_kernels
from tunefork._core.choices import ASKED_FOR, Choice
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import say, warn
from tunefork._devices import Capability, Device, Precision
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import world_size
from tunefork._kernels.candidates import CANDIDATES, Candidate, Operator, best_known, candidate_named, reference_of
from tunefork._models.head_files import is_encoder
from tunefork._models.nf4 import nf4_weights
from tunefork._models.policy import Policy
from tunefork._models.structure import layer_configs
from tunefork._training.workload import Workload

# A run of this many seconds repays timing the kernels, or compiling some, even with an empty cache. Where the device
# has a best known kernel, timing gains less, and waits for the longer run too.
_SECONDS_TO_TIME, _SECONDS_TO_COMPILE = 20, 600

# What one rank's trials found. An operator is absent if none of its kernels was worth a trial.
Trials = Mapping[Operator, Sequence[Outcome]]


def refuse_absent_kernels(settings: TrainSettings, device: Device, precision: Precision) -> None:
    mode, pins = read_kernels(settings.kernels)
    if settings.plain and (pins or mode == "fastest"):
        raise RefusedError("--plain uses none of the kernels that --kernels asks for. Give one of the two.")
    for operator, name in pins.items():
        if reason := candidate_named(Operator(operator), name).why_not(device, precision.name):
            raise _refusal(operator, name, reason)


def run_kernel_trials(workload: Workload, config: Any, device: Device, recorded: Mapping[str, str] | None) -> Trials:
    """Checks the pinned kernels in a child process, and times the candidates if the run repays that.

    Each rank calls it before it takes its device, and it runs nothing on the device itself. So the child has all of
    the memory, and can use a device that serves one process at a time. A run that is resumed on the same device times
    nothing, since it keeps the kernels that it has `recorded`.
    """
    settings = workload.settings
    mode, pins = read_kernels(settings.kernels)
    widths = widths_of(config)
    seconds = workload.rough_flops(widths, len(layer_configs(config))) / device.typical_flops / world_size()
    is_long = mode == "fastest" or seconds >= _SECONDS_TO_COMPILE
    may_time = mode != "reference" and recorded is None and (is_long or seconds >= _SECONDS_TO_TIME)
    kept = {key: name for key, name in (recorded or {}).items() if candidate_named(Operator(key), name).compiles}
    pins = {**kept, **pins}
    if settings.plain or not (pins or may_time) or not (precision := precision_for_trials(settings.precision, device)):
        return {}
    # Finding out would run SDPA. If the device turns out to lack it, `_agree_on_options` drops that candidate.
    device.withdraw(Capability.FUSED_ATTENTION, None)
    refuse_absent_kernels(settings, device, precision)

    to_try: dict[Operator, list[Candidate]] = {}
    untried: dict[Operator, list[Outcome]] = {}
    for operator in _operators_used(config, is_quantised=settings.quantize == "nf4"):
        known = best_known(operator, device, precision.name)
        if operator in pins:
            pinned = candidate_named(operator, pins[operator])
            if pinned not in (CANDIDATES[operator][0], *known) and not pinned.why_not(device, precision.name):
                to_try[operator] = [pinned]
        elif may_time and (is_long or not known):
            why_not_compile = None if is_long else "the run would not repay compiling"
            possible, untried[operator] = split_candidates(operator, device, precision, why_not_compile)
            to_try |= {operator: possible} if len(possible) > 1 else {}
    tried = try_kernels(device, precision, widths, to_try, tree=workload.typical_tree) if to_try else {}
    return {operator: tried.get(operator, []) + untried.get(operator, []) for operator in tried | untried}


def best_known_kernels(policy: Policy, parallel: Parallel, check: FastPathCheck, plan: ForwardPlan) -> ForwardPlan:
    """The `plan` with kernels for a job that times none. All ranks call it."""
    options = _agree_on_options(policy, parallel, {})
    choices = {operator: _best_known(operator, own, check) for operator, own in options.items() if own.known}
    return _checked_in_model(check, plan, options, choices, {}, {})


def choose_kernels(
    policy: Policy,
    parallel: Parallel,
    settings: TrainSettings,
    check: FastPathCheck,
    plan: ForwardPlan,
    trials: Trials,
    recorded: Mapping[str, str] | None,
) -> ForwardPlan:
    """The `plan` with a run's kernels. All ranks call it. A resumed run keeps the kernels that it has `recorded`."""
    if settings.plain:
        return plan
    mode, pins = read_kernels(settings.kernels)
    options = _agree_on_options(policy, parallel, trials)
    choices: dict[Operator, Choice[str]] = {}
    failures: dict[Operator, str] = {}
    for operator, own in options.items():
        if operator in pins or mode == "reference":
            choices[operator] = Choice(pins.get(operator, own.reference), ASKED_FOR)
        elif recorded is not None:
            choices[operator] = Choice(recorded.get(operator, own.reference), "as before the run was resumed")
        else:
            best = fastest(own.outcomes)
            choices[operator] = Choice(best, _in_words(own.outcomes)) if best else _best_known(operator, own, check)
            continue
        if reason := _why_not_given(operator, choices[operator].value, own, check):
            failures[operator] = reason
    plan = _checked_in_model(check, plan, options, choices, failures, pins)
    if plan.kernel_targets(policy.device):
        say("kernels: " + ",".join(f"{operator}={choice.value}" for operator, choice in plan.kernels.items()))
    return plan


def _operators_used(config: Any, is_quantised: bool) -> list[Operator]:
    """Of an encoder, only the linear layers run through a kernel."""
    operators = operators_of(widths_of(config), is_quantised)
    return [each for each in operators if each in (Operator.PRODUCT, Operator.NF4) or not is_encoder(config)]


class _Options(NamedTuple):
    """What there is to choose from for one operator."""

    reference: str
    known: Sequence[Candidate]
    outcomes: Sequence[Outcome]


def _agree_on_options(policy: Policy, parallel: Parallel, trials: Trials) -> dict[Operator, _Options]:
    """Rank 0's candidates, each with its worst outcome on any rank."""
    device, precision = policy.device, policy.precision.name

    def on_this_rank(operator: Operator) -> _Options:
        outcomes = []
        for outcome in trials.get(operator, ()):
            reason = candidate_named(operator, outcome.name).why_not(device, precision)
            outcomes.append(Outcome(outcome.name, reason=reason) if reason else outcome)
        return _Options(reference_of(operator, device).name, best_known(operator, device, precision), outcomes)

    def worst(operator: Operator, name: str) -> Outcome:
        absent = Outcome(name, reason="another rank did not try it", was_skipped=True)
        found = (next((each for each in own[operator].outcomes if each.name == name), absent) for own in by_rank)
        return max(found, key=lambda outcome: (outcome.seconds or float("inf"), not outcome.was_skipped))

    operators = _operators_used(policy.language_model.config, is_quantised=bool(nf4_weights(policy)))
    by_rank = parallel.ranks.all_gather_object({operator: on_this_rank(operator) for operator in operators})
    return {
        operator: own._replace(outcomes=[worst(operator, each.name) for each in own.outcomes])
        for operator, own in by_rank[0].items()
    }


def _best_known(operator: Operator, options: _Options, check: FastPathCheck) -> Choice[str]:
    """The first known kernel that is right, or else the reference."""
    out = {outcome.name: outcome for outcome in options.outcomes}
    for candidate in options.known:
        if not (reason := _why_not_given(operator, candidate.name, options, check)):
            others = [str(each) for name, each in out.items() if name != candidate.name]
            return Choice(candidate.name, "; ".join(["the best known on this device, and checked", *others]))
        out[candidate.name] = Outcome(candidate.name, reason=reason)
    return Choice(options.reference, _in_words([*out.values()]) or "the run is too short to repay timing the others")


def _why_not_given(operator: Operator, name: str, options: _Options, check: FastPathCheck) -> str | None:
    """The verdict of the kernel's trial. One that had no trial is checked in this process."""
    if name == options.reference:
        return None
    trial = next((each for each in options.outcomes if each.name == name and not each.was_skipped), None)
    return trial.reason if trial else check.why_not_kernel(operator, candidate_named(operator, name))


def _checked_in_model(
    check: FastPathCheck,
    plan: ForwardPlan,
    options: Mapping[Operator, _Options],
    choices: Mapping[Operator, Choice[str]],
    failures: Mapping[Operator, str],
    pins: Mapping[str, str],
) -> ForwardPlan:
    """A kernel that has failed alone, or that fails in the model, gives way to its reference."""
    kernels = dict(choices)
    wanted: dict[str, str] = {
        operator: candidate_named(operator, choice.value).target
        for operator, choice in choices.items()
        if choice.value != options[operator].reference and operator not in failures
    }
    in_model = {Operator(name): reason for name, reason in check.failing_kernels(plan, wanted).items()}
    for operator, reason in {**failures, **in_model}.items():
        name, reference = choices[operator].value, options[operator].reference
        if operator in pins:
            raise _refusal(operator, name, reason)
        warn(f"The {operator} kernel {name} is out: {reason}. This run uses {reference}.")
        kernels[operator] = Choice(reference, str(Outcome(name, reason=reason)))
    return replace(plan, kernels=kernels)


def _in_words(outcomes: Sequence[Outcome]) -> str:
    return "; ".join(map(str, outcomes))


def _refusal(operator: str, name: str, reason: str) -> RefusedError:
    return RefusedError(f"--kernels {operator}={name} cannot be used here: {reason}. Leave that pin out.")
