"""A training run on one rank: take the hardware, load the models, make the `Plan`, build from it, loop, and save."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from tunefork._checks.kernel_choice import Trials, refuse_absent_kernels, run_kernel_trials
from tunefork._config import ADAPTERS, TrainSettings
from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError
from tunefork._core.phases import phase
from tunefork._core.sequences import OutputKind
from tunefork._core.stopping import listening_for_stop
from tunefork._core.terminal import say
from tunefork._data.cache import keep_for_run
from tunefork._devices import Precision, choose_device
from tunefork._distributed.launch import leave_note
from tunefork._distributed.mesh import Mesh
from tunefork._distributed.parallel import Ddp, Parallel
from tunefork._distributed.ranks import local_part, local_rank, world_size
from tunefork._generation.rollout_generator import Sampling, SamplingOptions
from tunefork._job.building import build_generator, load_frozen_policy, load_reward_models, load_trainable_policy
from tunefork._job.hardware import Hardware, refuse_impossible_sharding, take_hardware
from tunefork._job.mesh_choice import agree_on_mesh
from tunefork._job.occupancy import refuse_idle_ranks
from tunefork._job.plan import Planner, kernels_among
from tunefork._job.start import History, Start, as_json, choose_folder, read_history, refuse_unlike_ranks
from tunefork._job.stored import Resumption
from tunefork._job.tokenised import TokenisedJob
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.memory.plan import fixed_savings
from tunefork._models.moving import replace_weights
from tunefork._models.policy import Policy
from tunefork._models.reference import Reference
from tunefork._models.saving import save_model, weights_by_layer
from tunefork._models.structure import is_experts
from tunefork._models.teacher import Teacher
from tunefork._objectives.methods import METHODS
from tunefork._runs.folder import Run, holding, resume_command
from tunefork._runs.writer import RunWriter
from tunefork._training.checkpoint_manager import CheckpointManager
from tunefork._training.evaluation import TaskMetrics
from tunefork._training.loop import Loop
from tunefork._training.metrics import ThroughputMeter
from tunefork._training.micro_batching import MicroBatchRunner, TrainingTokenBudget
from tunefork._training.optimizer import Optimizer
from tunefork._training.rollouts import EarlierWeights, TrainingRollouts
from tunefork._training.router_loss import RouterLoss
from tunefork._training.run_logger import Callbacks, logging_run
from tunefork._training.schedule import Schedule
from tunefork._training.step_context import PolicyStepContext
from tunefork._training.trackers import refuse_absent_trackers
from tunefork._training.update_rules import refuse_absent_optimizer
from tunefork._training.workload import Workload


def train(
    name: str,
    job: TokenisedJob[TrainSettings],
    defaults: Mapping[str, Choice[Any]],
    resumption: Resumption | None,
    start: Start | None,
    locks: ExitStack,
) -> Path:
    """Returns the run's folder. Only rank 0 has a `start`."""
    method, settings = METHODS[name], job.settings
    if start and start.is_new:
        refuse_absent_trackers(settings.track)
    workload = Workload(job.data, settings, method.takes_under(settings))
    trials = _try_kernels(job, workload, resumption)
    with take_hardware(settings, job.source) as hardware, ExitStack() as stack:
        device, precision, ranks = hardware.device, hardware.precision, hardware.ranks
        refuse_absent_optimizer(settings, device, ranks.size)
        refuse_absent_kernels(settings, device, precision)
        refuse_unlike_ranks(job, ranks)
        # From here on the mesh is filled in. config.yaml keeps what was given, so other hardware gets its own.
        given, chosen = settings, agree_on_mesh(method, job, hardware, start.earlier if start else None)
        settings, mesh = chosen.value, Choice(Mesh.of(chosen.value, ranks.size), chosen.reason)
        job, workload = replace(job, settings=settings), replace(workload, settings=settings)
        refuse_idle_ranks(workload, Mesh.of(settings, world_size()), bool(resumption))
        hardware = replace(hardware, choices={**hardware.choices, "mesh": mesh})
        if ranks.size > 1:
            say(f"mesh: {mesh.value} ({mesh.reason})")
        objective, callbacks = method.objective(settings), Callbacks(settings.callbacks or [], ranks)
        objective.take_data(job.source.head, job.datasets)
        # Rank 0 reads a resumed run's checkpoint and the choices that it keeps. A new run's history has neither.
        history = cast(History, ranks.broadcast_object(start and read_history(name, job, start, hardware)))
        job = replace(job, source=replace(job.source, unquantised=history.adapter.get("unquantised", ())))

        # Load the policy, and decide how its forward pass runs.
        policy, parallel = _load_policy(job, method.head, hardware, history)
        router_weight = _router_weight(settings, policy)
        planner = Planner(policy, parallel, job.source, hardware, workload.text)
        forward = planner.forward_for_training(settings, trials, history.kept)

        # Load the frozen models, and decide the rest in the memory that they leave.
        kernels, teacher = forward.kernel_targets(device), None
        load_reward_models(job, hardware, kernels, parallel.mesh)  # Into `job.rewards`, for the generator.
        if job.teacher:
            say("Loading the teacher.")
            teacher, _ = load_frozen_policy(job.teacher, hardware, workload.text, kernels=kernels, mesh=parallel.mesh)
        plan = planner.for_training(forward, workload, history.kept, objective.needs_reference, teacher)
        assert plan.memory
        if not settings.plain:
            plan.say_what_is_off()

        # Build from the plan.
        plan.forward.apply(policy)
        policy.patches.save_memory(plan.memory.savings)
        choices = {**defaults, **plan.choices()}
        reference = generator = task_metrics = None
        samples_completions = settings.new_tokens > 0
        earlier = EarlierWeights(policy.trainable()) if settings.lags_rollouts else None
        if teacher:
            objective.teacher = Teacher(teacher, policy)
        if plan.reference_on_host is not None:  # None for a method that has no reference.
            reference = Reference(policy.trainable().values(), plan.reference_on_host.value)
        if samples_completions:
            generator = build_generator(job, policy, parallel, plan, cast(Sampling, settings), job.data.stop_ids)
            choices |= generator.check_server(workload.text)
        if job.metric_prompts:
            greedy = SamplingOptions(settings.metric_tokens)
            replying = build_generator(job, policy, parallel, plan, greedy, job.data.stop_ids, job.eval_metrics)
            task_metrics = TaskMetrics(replying, job.metric_prompts)
        if ranks.size > 1 and not Mesh.of(settings, ranks.size).is_sharded:
            # Last, since DDP only averages gradients: the checks and the samplers run the policy without it.
            parallel = Ddp(policy, ranks, Precision(settings.reduce_precision).dtype)
        optimizer, schedule = (
            Optimizer(policy.trainable(), settings, device, precision),
            Schedule(settings, len(job.data)),
        )

        # Open the run's folder. Nothing can be refused from here on, so --overwrite may set the old run aside.
        writer = _open_folder(job, start, hardware, locks)
        budget = TrainingTokenBudget(
            policy,
            ranks,
            micro_tokens=plan.memory.micro_tokens.value,
            fixed=fixed_savings(settings, device),
            resume_command=resume_command(writer.run),
            record=writer.update_choice,
        )
        prompt_format = job.prompt_format.model_dump(mode="json")
        checkpoints = CheckpointManager(
            writer.run, schedule, objective, optimizer, parallel, budget, prompt_format, history.extension, earlier
        )
        if history.checkpoint:
            checkpoints.restore(history.checkpoint, device)
        stack.enter_context(listening_for_stop())
        info = {**history.info, "adapter": history.adapter, "choices": as_json(choices)}
        log = stack.enter_context(
            logging_run(writer, given, job.data, job.source.tokenizer, info, history.steps_done, schedule.steps)
        )
        stack.push(lambda _, error, __: checkpoints.close(error))
        writer.save_trained_records(job.trained_keys)

        # Train. Each step begins with `objective.prepare`, which samples, scores and reads through the context.
        runner = MicroBatchRunner(parallel, budget, ThroughputMeter(policy, ranks, planner.peak_flops().value))
        rollouts = TrainingRollouts(generator, runner.meter, schedule, job.data, earlier) if generator else None
        if rollouts:
            stack.callback(rollouts.close)
        last_step = Loop(
            objective=objective,
            context=PolicyStepContext(runner, reference, rollouts),
            runner=runner,
            optimizer=optimizer,
            schedule=schedule,
            data=job.data,
            eval_data=job.eval_data,
            checkpoint_manager=checkpoints,
            log=log,
            task_metrics=task_metrics,
            callbacks=callbacks,
            router_loss=RouterLoss(runner, router_weight) if router_weight else None,
            rollouts=rollouts,
        ).run(history.steps_done)

        if (model_step := checkpoints.finish(last_step, device)) is not None:
            # When extending a run, keep the old `model_step` until the new model is saved.
            writer.update(**{} if history.extension.after_step else {"model_step": model_step})
            _save(job, policy, parallel, optimizer, writer)
        writer.update(extension=None, **{} if model_step is None else {"model_step": model_step})
        # A rank that stopped listening would die of a signal, and the launcher would then kill rank 0 while it saves.
        ranks.barrier()
    return writer.run.path


def _try_kernels(job: TokenisedJob[TrainSettings], workload: Workload, resumption: Resumption | None) -> Trials:
    device = choose_device(job.settings.device, local_rank()).value
    refuse_impossible_sharding(job.settings, device, world_size())  # The trials can take minutes.
    recorded = kernels_among(resumption.choices) if resumption and resumption.device == device.name else None
    return run_kernel_trials(workload, job.source.config, device, recorded)


def _load_policy(
    job: TokenisedJob[TrainSettings], head: OutputKind, hardware: Hardware, history: History
) -> tuple[Policy, Parallel]:
    settings, ranks = job.settings, hardware.ranks
    spec = ModelSpec(
        job.source,
        settings,
        job.data,
        hardware.device,
        hardware.precision,
        ranks=ranks,
        empty=Mesh.of(settings, ranks.size).is_sharded and not ranks.is_first,
        score_head=head is OutputKind.SCORE,
        notes=history.adapter,
        has_checkpoint=bool(history.checkpoint),
    )
    policy, parallel = load_trainable_policy(spec, head)
    say(_describe_training(policy, parallel, settings.adapter, history.adapter["adapted_share"]))
    # Apply --recompute now, so that the planner's trial passes fit in memory.
    policy.patches.set_gradient_checkpointing(bool(settings.recompute or settings.offload_activations))
    return policy, parallel


def _router_weight(settings: TrainSettings, policy: Policy) -> float:
    """By default 0 under frozen routers, where the loss would only pull the adapter away from its task."""
    if settings.router_loss and not policy.routers.have_loss:
        raise RefusedError("This model has no routers with a load-balancing loss. Leave out --router-loss.")
    if settings.router_loss is not None:
        return settings.router_loss
    own = getattr(policy.model.config.get_text_config(), "router_aux_loss_coef", None) or 0
    return own if policy.routers.have_loss and policy.routers.are_trained else 0


def _open_folder(
    job: TokenisedJob[TrainSettings], start: Start | None, hardware: Hardware, locks: ExitStack
) -> RunWriter:
    folder, is_new = job.settings.out, bool(start and start.is_new)
    if start and is_new:
        folder = choose_folder(job.settings, start.inputs)  # Again, since loading may have taken minutes.
        leave_note(out=str(folder))
        locks.enter_context(holding(folder))
    folder = hardware.ranks.broadcast_object(folder)
    assert folder is not None
    for name in job.settings.sources if start else ():
        keep_for_run(Path(name), folder)
    return RunWriter(Run(folder), writes=hardware.ranks.is_first, replaces=is_new)


def _describe_training(policy: Policy, parallel: Parallel, adapter: str, share: float) -> str:
    count = sum(math.prod(parallel.part_of(weight).whole_shape) for weight in policy.trainable().values())
    trained = f"{count:,} weights train"
    if not share or adapter == "none":
        return f"adapter: {adapter}; {trained}"
    left = (
        ""
        if ADAPTERS[adapter].adapts_experts or not any(map(is_experts, policy.modules()))
        else f" ({adapter} leaves the experts frozen)"
    )
    return f"adapter: {adapter}; {trained}, and adapt {share:.1%} of the model's{left}"


@phase("saving the model")
def _save(
    job: TokenisedJob[TrainSettings], policy: Policy, parallel: Parallel, optimizer: Optimizer, writer: RunWriter
) -> None:
    """Records how far the weights moved, and saves the model."""
    settings = job.settings
    moved = parallel.ranks.all_gather_object(optimizer.squared_update_norm() if parallel.is_first_replica else 0)
    writer.update(update_norm=math.sqrt(sum(moved)))
    policy.patches.use([])
    if settings.lora_dropout:
        policy.model.active_peft_config.lora_dropout = settings.lora_dropout
    save = partial(save_model, policy.model, job.source, job.prompt_format)
    if settings.adapter != "none":
        gather_to_cpu(policy, parallel, everything=ADAPTERS[settings.adapter].saves_frozen_weights)
        writer.save_model(save)
        return
    # A whole model is gathered and written a layer at a time.
    layers = (
        {name: _full_tensor(parallel, each) for name, each in part.items()} for part in weights_by_layer(policy.model)
    )
    writer.save_model(partial(save, weights=layers, file_size=parallel.file_size))
    deque(layers, maxlen=0)  # The other ranks go through the layers too, since rank 0 needs their shards.


def _full_tensor(parallel: Parallel, tensor: Tensor) -> Tensor:
    """Buffers are not sharded."""
    return parallel.full_tensor(tensor, local_part(tensor)) if isinstance(tensor, nn.Parameter) else tensor.cpu()


def gather_to_cpu(policy: Policy, parallel: Parallel, everything: bool) -> None:
    """Gathers each weight that is to be saved into rank 0's host memory."""

    def gathered(weight: Tensor) -> Tensor | None:
        if not (everything or weight.requires_grad):
            return None
        whole = parallel.full_tensor(weight, local_part(weight))
        return whole if parallel.ranks.is_first else None

    replace_weights(policy.model, gathered)
