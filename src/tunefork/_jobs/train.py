"""A training run on one rank, from its settings to its finished folder."""

import math
from contextlib import ExitStack
from functools import partial
from pkgutil import resolve_name

from torch import Tensor

from tunefork._budget import TrainingBudget
from tunefork._config import TrainSettings
from tunefork._evaluation import evaluate
from tunefork._jobs import provenance
from tunefork._jobs.audience import telling_progress
from tunefork._jobs.defaults import fill_in_defaults
from tunefork._jobs.hardware import Choices, take_hardware
from tunefork._jobs.inputs import Inputs
from tunefork._jobs.start import new_start, open_folder, resumed_start
from tunefork._jobs.trainee import Trainee, build_trainee
from tunefork._jobs.workload import Workload
from tunefork._keeper import Keeper
from tunefork._loop import Loop
from tunefork._meter import Meter
from tunefork._methods import METHODS
from tunefork._models.loading import replace_weights
from tunefork._models.policy import Policy
from tunefork._models.saving import save_model
from tunefork._objectives.cpt import suited_to
from tunefork._optimizer import Optimizer
from tunefork._parallel import Parallel
from tunefork._passes import Passes
from tunefork._ranks import Ranks, local_part
from tunefork._rewards import Rewards
from tunefork._run_folder import Run, resume_command
from tunefork._run_writer import RunWriter
from tunefork._schedule import Schedule
from tunefork._scout import ModelScout
from tunefork._trackers import refuse_absent_trackers


def train(
    method: str, settings: TrainSettings, inputs: Inputs, rewards: Rewards | None, resume: bool, new_reward: bool
) -> Run:
    if not resume:
        refuse_absent_trackers(settings.track)
    with take_hardware(settings) as hardware, ExitStack() as stack:
        device, ranks = hardware.device, hardware.ranks
        settings, choices = fill_in_defaults(method, settings, inputs)
        provenance.refuse_unlike_ranks(settings, inputs, ranks)
        start = new_start(method, settings, inputs, hardware)
        if resume:
            start = ranks.share(resumed_start(start, settings, new_reward, stack) if ranks.is_first else start)

        as_before = settings.model_copy(update={name: choice.value for name, choice in start.budget.items()})
        objective = resolve_name(METHODS[method].objective)(settings)
        workload = Workload(inputs.dataset, as_before, METHODS[method].takes)
        notes = start.info.setdefault("adapter", {})
        trainee = build_trainee(objective, workload, inputs, rewards, hardware, notes, bool(start.checkpoint))
        policy, parallel = trainee.policy, trainee.parallel
        objective = suited_to(policy, objective)
        choices |= hardware.choices | trainee.choices | start.budget
        optimizer = Optimizer(policy.trainable(), settings, device, hardware.precision)

        # Only now, with nothing left to refuse, is a run that --overwrite gave up removed.
        writer = open_folder(settings, hardware, resume, stack)
        budget = _budget_of(policy, ranks, choices, settings, writer)
        schedule = Schedule(settings, len(inputs.dataset))
        keeper = Keeper(writer.run, schedule, objective, optimizer, parallel, budget)
        if start.checkpoint:
            keeper.restore(start.checkpoint, device)
        stack.enter_context(keeper.listening_for_signals())

        passes = Passes(parallel, budget, Meter(policy, ranks, choices["peak_flops"].value))
        scout = ModelScout(passes, trainee.reference, trainee.rollouts)
        start.info["choices"] = provenance.describe_choices(choices)
        progress = telling_progress(writer, settings, inputs, start.info, start.steps_done, schedule.steps)
        Loop(
            device=device,
            passes=passes,
            objective=objective,
            scout=scout,
            optimizer=optimizer,
            schedule=schedule,
            data=inputs.dataset,
            evaluate=partial(evaluate, objective, scout, passes, inputs.eval_dataset) if inputs.eval_dataset else None,
            keeper=keeper,
            log=stack.enter_context(progress),
        ).run(start.steps_done)

        _finish(trainee, optimizer, settings, inputs, writer)
    return writer.run


def _budget_of(
    policy: Policy, ranks: Ranks, choices: Choices, settings: TrainSettings, writer: RunWriter
) -> TrainingBudget:
    return TrainingBudget(
        policy,
        ranks,
        micro_tokens=choices["micro_tokens"].value,
        recompute=choices["recompute"].value,
        may_recompute=settings.recompute is None,
        resume_command=resume_command(writer.run),
        record=writer.update_choice,
    )


def _finish(trainee: Trainee, optimizer: Optimizer, settings: TrainSettings, inputs: Inputs, writer: RunWriter) -> None:
    """Record how far the weights moved, and save the model."""
    policy, parallel = trainee.policy, trainee.parallel
    moved = parallel.ranks.gather(optimizer.squared_update_norm() if parallel.is_first_replica else 0)
    writer.update(update_norm=math.sqrt(sum(moved)))
    # peft saves a context as the sum of a frozen weight and a trained one, which must be in one place.
    _bring_home(policy, parallel, everything=settings.adapter in ("none", "cpt"))
    writer.save_model(partial(save_model, policy.model, inputs.source, inputs.dataset.stop_ids))


def _bring_home(policy: Policy, parallel: Parallel, everything: bool) -> None:
    """Leave on rank 0's host the whole of each weight that is to be saved."""

    def gathered(weight: Tensor) -> Tensor | None:
        if not (everything or weight.requires_grad):
            return None
        whole = parallel.whole(weight, local_part(weight))
        return whole if parallel.ranks.is_first else None

    policy.use([])
    replace_weights(policy.model, gathered)
