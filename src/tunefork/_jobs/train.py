"""A training run on one rank, from its settings to its finished folder."""

import math
from contextlib import ExitStack
from functools import partial
from pkgutil import resolve_name

from torch import Tensor

from tunefork._budget import Budget
from tunefork._checkpoints import Checkpoint, Checkpoints
from tunefork._config import TrainSettings
from tunefork._evaluation import evaluate
from tunefork._jobs import provenance
from tunefork._jobs.audience import telling_progress
from tunefork._jobs.inputs import Inputs
from tunefork._jobs.provenance import Info
from tunefork._jobs.setup import Choices, Hardware, fill_in_defaults, take_hardware
from tunefork._jobs.trainee import build_trainee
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
from tunefork._ranks import local_part
from tunefork._rewards import Rewards
from tunefork._run_folder import CHECKPOINTS, Run, choose_folder, holding, resume_command
from tunefork._run_writer import RunWriter
from tunefork._schedule import Schedule
from tunefork._scout import ModelScout
from tunefork._terminal import say
from tunefork._trackers import refuse_absent_trackers


def train(
    method: str, settings: TrainSettings, inputs: Inputs, rewards: Rewards | None, resume: bool, new_reward: bool
) -> Run:
    if not resume:
        refuse_absent_trackers(settings.track)
    with take_hardware(settings) as hardware, ExitStack() as stack:
        device, ranks = hardware.device, hardware.ranks
        settings, choices = fill_in_defaults(settings, inputs)
        provenance.refuse_unlike_ranks(settings, inputs, ranks)
        info = provenance.describe_hardware(hardware, settings) | (
            provenance.describe_inputs(method, settings, inputs) if ranks.is_first else {}
        )
        checkpoint, recorded = None, Choices()
        if resume:
            checkpoint, recorded, info = ranks.share(
                _take_over(settings, info, new_reward, stack) if ranks.is_first else (None, {}, {})
            )
        steps_done = checkpoint.state["step"] if checkpoint else 0

        tuned = settings.model_copy(update={name: choice.value for name, choice in recorded.items()})
        objective = resolve_name(METHODS[method].objective)(settings)
        workload = Workload(inputs.dataset, tuned, METHODS[method].takes)
        trainee = build_trainee(
            objective, workload, inputs, rewards, hardware, info.setdefault("adapter", {}), bool(checkpoint)
        )
        policy, parallel = trainee.policy, trainee.parallel
        objective = suited_to(policy, objective)
        choices |= hardware.choices | trainee.choices | recorded
        optimizer = Optimizer(policy.trainable(), settings, device, hardware.precision)

        # Only now, with nothing left to refuse, is a run that --overwrite gave up removed.
        writer = _open_folder(settings, hardware, resume, stack)
        budget = Budget(
            policy,
            ranks,
            micro_tokens=choices["micro_tokens"].value,
            recompute=choices["recompute"].value,
            may_recompute=settings.recompute is None,
            resume_command=resume_command(writer.run),
            record=writer.update_choice,
        )
        schedule = Schedule(settings, len(inputs.dataset))
        keeper = Keeper(writer.run, schedule, objective, optimizer, parallel, budget)
        if checkpoint:
            keeper.restore(checkpoint, device)
        stack.enter_context(keeper.listening_for_signals())

        passes = Passes(parallel, budget, Meter(policy, ranks, choices["peak_flops"].value))
        scout = ModelScout(passes, trainee.reference, trainee.rollouts)
        info["choices"] = provenance.describe_choices(choices)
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
            log=stack.enter_context(telling_progress(writer, settings, inputs, info, steps_done, schedule.steps)),
        ).run(steps_done)

        moved = ranks.gather(optimizer.squared_update_norm() if parallel.is_first_replica else 0)
        writer.update(update_norm=math.sqrt(sum(moved)))
        # peft saves a context as the sum of a frozen weight and a trained one, which must be in one place.
        _bring_home(policy, parallel, everything=settings.adapter in ("none", "cpt"))
        writer.save_model(partial(save_model, policy.model, inputs.source, inputs.dataset.stop_ids))
    return writer.run


def _take_over(
    settings: TrainSettings, info: Info, new_reward: bool, stack: ExitStack
) -> tuple[Checkpoint | None, Choices, Info]:
    """Hold the folder of the run to resume, and find where it got to."""
    assert settings.out is not None
    stack.enter_context(holding(settings.out))
    earlier = Run(settings.out).info
    provenance.refuse_changed_inputs(earlier, info, settings)
    if not new_reward:
        provenance.refuse_changed_reward_models(earlier, info)
    checkpoint = Checkpoints(settings.out / CHECKPOINTS).latest()
    step = checkpoint.state["step"] if checkpoint else 0
    say(f"Going on after step {step}." if step else "The run has no whole checkpoint, so it starts again.")
    return (
        checkpoint,
        provenance.recorded_budget(earlier, info, checkpoint, settings),
        provenance.describe_resumed(earlier, info, step) | {name: earlier[name] for name in ("id", "adapter")},
    )


def _open_folder(settings: TrainSettings, hardware: Hardware, resume: bool, stack: ExitStack) -> RunWriter:
    folder = settings.out
    if hardware.ranks.is_first and not resume:
        folder = choose_folder(settings)
        stack.enter_context(holding(folder))
    folder = hardware.ranks.share(folder)
    assert folder is not None
    return RunWriter(Run(folder), writes=hardware.ranks.is_first, replaces=not resume)


def _bring_home(policy: Policy, parallel: Parallel, everything: bool) -> None:
    """Leave on rank 0's host the whole of each weight that is to be saved."""

    def gathered(weight: Tensor) -> Tensor | None:
        if not (everything or weight.requires_grad):
            return None
        whole = parallel.whole(weight, local_part(weight))
        return whole if parallel.ranks.is_first else None

    policy.use([])
    replace_weights(policy.model, gathered)
