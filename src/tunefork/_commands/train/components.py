"""From settings to the policy, its parallelism, its reference and its sampler, on every rank."""

from dataclasses import dataclass
from typing import Any, cast

from torch import nn

from tunefork._commands.common.hardware import Choices, Hardware, is_sharded
from tunefork._commands.common.inference import frozen_policy
from tunefork._commands.common.inputs import Inputs
from tunefork._commands.doctor.preflight import run_preflight
from tunefork._commands.train.kernels import choose_kernels, refuse_absent_kernels
from tunefork._commands.train.start import Start
from tunefork._config import ADAPTERS
from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import say
from tunefork._devices import Precision, choose_peak_flops
from tunefork._distributed.fsdp import Fsdp
from tunefork._distributed.parallel import Ddp, Parallel
from tunefork._generation.rewards import RewardSet, open_rewards
from tunefork._generation.rewards.models import load_reward_models
from tunefork._generation.rollout_generator import RolloutGenerator, Sampling, SamplingOptions
from tunefork._models.adapters.building import begin_trainable_model, load_trainable_model, policy_of
from tunefork._models.adapters.scalar_heads import new_value_head
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.fast.check import choose_fast_paths, count_fused_layers, say_which_are_off
from tunefork._models.memory.plan import TeacherCost, place_reference, plan_memory
from tunefork._models.moving import move_to, receive_from_first_rank
from tunefork._models.policy import OutputKind, Policy
from tunefork._models.quantization.modules import nf4_weights
from tunefork._models.reference import Reference
from tunefork._models.structure import is_experts
from tunefork._models.teacher import Teacher
from tunefork._objectives.base import Objective
from tunefork._training.task_metrics import TaskMetrics
from tunefork._training.workload import Workload


@dataclass(frozen=True)
class TrainingComponents:
    policy: Policy
    parallel: Parallel
    reference: Reference | None
    generator: RolloutGenerator | None
    choices: Choices
    task_metrics: TaskMetrics | None


def build_components(
    objective: Objective[Any, Any],
    workload: Workload,
    inputs: Inputs,
    rewards: RewardSet | None,
    hardware: Hardware,
    start: Start,
) -> TrainingComponents:
    notes = start.info.setdefault("adapter", {})  # The adapter reads and writes them, and run.json keeps them.
    settings, device, precision, ranks = workload.settings, hardware.device, hardware.precision, hardware.ranks
    choices = run_preflight(device, precision, settings.plain, config=inputs.source.config, quantize=settings.quantize)
    refuse_absent_kernels(settings, device, precision)
    spec = ModelSpec(
        inputs.source,
        settings,
        inputs.dataset,
        device,
        precision,
        ranks=ranks,
        empty=is_sharded(settings, ranks.size) and not ranks.is_first,
        score_head=objective.output is OutputKind.SCORE,
        notes=notes,
        has_checkpoint=bool(start.checkpoint),
    )
    policy, parallel = _place_policy(objective.output, spec)
    say(_describe_training(policy, settings.adapter, notes["adapted_share"]))
    policy.patches.set_gradient_checkpointing(bool(settings.recompute))
    paths: Choices = {
        path.value: choice
        for path, choice in choose_fast_paths(policy, workload.text, settings.plain, ranks, parallel.recover).items()
    }
    choices |= choose_kernels(policy, parallel, workload, start.kernels)
    reference = generator = None
    if rewards:
        load_reward_models(rewards, inputs.reward_models, device, precision, ranks, settings.plain)
    teacher_cost = None
    if inputs.teacher:
        say("Loading the teacher.")
        objective.teacher = Teacher(
            frozen_policy(inputs.teacher, device, precision, workload.text, settings.plain, ranks), policy
        )
        teacher_cost = TeacherCost.of(objective.teacher.policy.language_model, policy)
    if objective.needs_reference:
        choices["reference_on_host"] = on_host = place_reference(policy, settings, ranks)
        reference = Reference(policy.trainable().values(), on_host.value)
    if settings.new_tokens:
        sampling, rewards = cast(Sampling, settings), rewards or open_rewards([])
        generator = RolloutGenerator(
            policy, parallel, rewards, sampling, inputs.source, inputs.dataset.stop_ids, inputs.toolbox
        )
        paths |= generator.choose_paths(workload.text, settings.plain, start.joined)
        if "shared_decoding" in paths:
            choices["joined_weights"] = Choice(generator.sampler.joins, "as shared_decoding says")
    task_metrics = None
    if inputs.metrics and inputs.metric_prompts:
        load_reward_models(inputs.metrics, inputs.reward_models, device, precision, ranks, settings.plain)
        greedy, stop_ids = SamplingOptions(settings.metric_tokens), inputs.dataset.stop_ids
        replying = RolloutGenerator(policy, parallel, inputs.metrics, greedy, inputs.source, stop_ids, inputs.toolbox)
        paths = replying.choose_paths(workload.text, settings.plain, start.joined) | paths
        choices.setdefault("joined_weights", Choice(replying.sampler.joins, "as shared_decoding says"))
        task_metrics = TaskMetrics(replying, inputs.metric_prompts)
    if not settings.plain:
        say_which_are_off(paths.items())
    choices["fused_layer_count"] = count_fused_layers(policy)
    # Planned now, after everything that stays in memory has been allocated.
    choices |= paths | vars(plan_memory(policy, settings, workload.demand(policy), ranks, teacher_cost))
    choices["peak_flops"] = choose_peak_flops(device, precision)
    # Last, since DDP would take the checks' passes for training.
    if ranks.size > 1 and not is_sharded(settings, ranks.size):
        parallel = Ddp(policy, ranks, Precision(settings.reduce_precision).dtype)
    return TrainingComponents(policy, parallel, reference, generator, choices, task_metrics)


def _place_policy(output: OutputKind, spec: ModelSpec) -> tuple[Policy, Parallel]:
    settings, device, precision, ranks = spec.settings, spec.device, spec.precision, spec.ranks
    if is_sharded(settings, ranks.size):
        model, finish = begin_trainable_model(spec, defers_layers=True)
    else:
        model = load_trainable_model(spec)
    value_head = new_value_head(model, settings.seed) if output is OutputKind.TOKENS_AND_VALUES else None
    policy = policy_of(model, device, precision, value_head)
    policy.take_images(spec.source)
    if not is_sharded(settings, ranks.size):
        move_to(policy, device)
        return policy, Parallel(policy, ranks)
    if not policy.layers:
        raise RefusedError("This model marks no layers for FSDP to gather one at a time. Use --parallel ddp.")
    policy.max_calls_over_ranks = lambda calls: ranks.all_reduce_max([calls])[0]
    arrived: set[nn.Module] = set()

    def materialise(module: nn.Module) -> None:
        finish(module)
        for packed in nf4_weights(module):
            if packed not in arrived:
                packed.make_shardable()
        receive_from_first_rank(module, device, ranks, arrived)

    dtypes = precision.dtype, Precision(settings.reduce_precision).dtype
    shard_size = settings.shard_size or ranks.size
    return policy, Fsdp(policy, ranks, device, policy.layers, materialise, shard_size, settings.offload, *dtypes)


def _describe_training(policy: Policy, adapter: str, share: float) -> str:
    trained = f"{sum(weight.numel() for weight in policy.trainable().values()):,} weights train"
    if not share or adapter == "none":
        return f"adapter: {adapter}; {trained}"
    left = (
        ""
        if ADAPTERS[adapter].adapts_experts or not any(map(is_experts, policy.modules()))
        else f" ({adapter} leaves the experts frozen)"
    )
    return f"adapter: {adapter}; {trained}, and adapt {share:.1%} of the model's{left}"
