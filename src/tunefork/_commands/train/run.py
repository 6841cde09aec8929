"""A training run on one rank, from its settings to its finished folder."""

import math
from collections import deque
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from tunefork._commands.common import provenance
from tunefork._commands.common.hardware import Choices, take_hardware
from tunefork._commands.common.inputs import Inputs
from tunefork._commands.train.components import TrainingComponents, build_components
from tunefork._commands.train.defaults import fill_in_defaults
from tunefork._commands.train.start import new_start, open_folder, resumed_start
from tunefork._config import ADAPTERS, TrainSettings
from tunefork._core.stopping import listening_for_stop
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import Ranks, local_part
from tunefork._generation.rewards import RewardSet
from tunefork._models.moving import replace_weights
from tunefork._models.policy import Policy
from tunefork._models.saving import save_model, weights_by_layer
from tunefork._objectives.methods import METHODS
from tunefork._runs.folder import Run, resume_command
from tunefork._runs.writer import RunWriter
from tunefork._training.checkpoint_manager import CheckpointManager
from tunefork._training.loggers.callbacks import Callbacks
from tunefork._training.loggers.run_logger import logging_run
from tunefork._training.loggers.trackers import refuse_absent_trackers
from tunefork._training.loop import Loop
from tunefork._training.micro_batching import MicroBatchRunner, TrainingTokenBudget
from tunefork._training.optimizer import Optimizer
from tunefork._training.schedule import Schedule
from tunefork._training.step_context import PolicyStepContext
from tunefork._training.throughput import ThroughputMeter
from tunefork._training.update_rules import refuse_absent_optimizer
from tunefork._training.workload import Workload


def train(
    method: str, settings: TrainSettings, inputs: Inputs, rewards: RewardSet | None, resume: bool, new_reward: bool
) -> Run:
    if not resume:
        refuse_absent_trackers(settings.track)
    with take_hardware(settings) as hardware, ExitStack() as stack:
        device, ranks = hardware.device, hardware.ranks
        settings, choices = fill_in_defaults(method, settings, inputs)
        refuse_absent_optimizer(settings, device, ranks.size)
        callbacks = Callbacks(settings.callbacks or [], ranks)
        provenance.refuse_unlike_ranks(settings, inputs, ranks)
        start = new_start(method, settings, inputs, hardware)
        if resume:
            start = ranks.broadcast_object(
                resumed_start(start, settings, new_reward, stack) if ranks.is_first else start
            )

        with_resumed_budget = settings.model_copy(update={name: choice.value for name, choice in start.budget.items()})
        objective = settings.build_objective()
        workload = Workload(inputs.dataset, with_resumed_budget, METHODS[method].takes_under(settings))
        components = build_components(objective, workload, inputs, rewards, hardware, start)
        policy, parallel = components.policy, components.parallel
        choices |= hardware.choices | components.choices | start.budget
        optimizer = Optimizer(policy.trainable(), settings, device, hardware.precision)

        # With --overwrite this leads to deleting the old run, so it comes after every refusal.
        writer = open_folder(settings, hardware, resume, stack)
        budget = _budget_of(policy, ranks, choices, settings, writer)
        schedule = Schedule(settings, len(inputs.dataset))
        checkpoint_manager = CheckpointManager(
            writer.run, schedule, objective, optimizer, parallel, budget, start.info.get("extended_from") or 0
        )
        if start.checkpoint:
            checkpoint_manager.restore(start.checkpoint, device)
        stack.enter_context(listening_for_stop())

        runner = MicroBatchRunner(parallel, budget, ThroughputMeter(policy, ranks, choices["peak_flops"].value))
        start.info["choices"] = provenance.describe_choices(choices)
        data, tokenizer = inputs.dataset, inputs.source.tokenizer
        logger = logging_run(writer, settings, data, tokenizer, start.info, start.steps_done, schedule.steps)
        last_step = Loop(
            objective=objective,
            context=PolicyStepContext(runner, components.reference, components.generator),
            runner=runner,
            optimizer=optimizer,
            schedule=schedule,
            data=data,
            eval_data=inputs.eval_dataset,
            checkpoint_manager=checkpoint_manager,
            log=stack.enter_context(logger),
            task_metrics=components.task_metrics,
            callbacks=callbacks,
        ).run(start.steps_done)

        model_step = checkpoint_manager.finish(last_step, device)
        # While an earlier model stands, so does its step.
        writer.update(**{} if start.info.get("extended_from") else {"model_step": model_step})
        _finish(components, optimizer, settings, inputs, writer)
        writer.update(model_step=model_step, extended_from=None)
        # A rank that no longer listened would die of a signal, and take rank 0 with it in the middle of the save.
        ranks.barrier()
    return writer.run


def _budget_of(
    policy: Policy, ranks: Ranks, choices: Choices, settings: TrainSettings, writer: RunWriter
) -> TrainingTokenBudget:
    return TrainingTokenBudget(
        policy,
        ranks,
        micro_tokens=choices["micro_tokens"].value,
        recompute=choices["recompute"].value,
        may_recompute=settings.recompute is None,
        resume_command=resume_command(writer.run),
        record=writer.update_choice,
    )


def _finish(
    components: TrainingComponents, optimizer: Optimizer, settings: TrainSettings, inputs: Inputs, writer: RunWriter
) -> None:
    """Record how far the weights moved, and save the model."""
    policy, parallel = components.policy, components.parallel
    moved = parallel.ranks.all_gather_object(optimizer.squared_update_norm() if parallel.is_first_replica else 0)
    writer.update(update_norm=math.sqrt(sum(moved)))
    policy.patches.use([])
    if settings.lora_dropout:
        policy.model.active_peft_config.lora_dropout = settings.lora_dropout
    save = partial(save_model, policy.model, inputs.source, inputs.dataset.stop_ids)
    if settings.adapter != "none":
        gather_to_cpu(policy, parallel, everything=ADAPTERS[settings.adapter].saves_frozen_weights)
        writer.save_model(save)
        return
    # A whole model is gathered and written a layer at a time.
    layers = (
        {name: _full_tensor(parallel, each) for name, each in part.items()} for part in weights_by_layer(policy.model)
    )
    writer.save_model(partial(save, weights=layers, file_size=parallel.file_size))
    deque(layers, maxlen=0)  # On the other ranks, whose shards rank 0 needs.


def _full_tensor(parallel: Parallel, tensor: Tensor) -> Tensor:
    """Buffers are not sharded."""
    return parallel.full_tensor(tensor, local_part(tensor)) if isinstance(tensor, nn.Parameter) else tensor.cpu()


def gather_to_cpu(policy: Policy, parallel: Parallel, everything: bool) -> None:
    """Leave on rank 0's host the whole of each weight that is to be saved."""

    def gathered(weight: Tensor) -> Tensor | None:
        if not (everything or weight.requires_grad):
            return None
        whole = parallel.full_tensor(weight, local_part(weight))
        return whole if parallel.ranks.is_first else None

    replace_weights(policy.model, gathered)
