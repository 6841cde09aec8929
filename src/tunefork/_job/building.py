"""Building a job's models and its sampler. Training, `eval`, `predict` and `chat` all get theirs here."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from torch import nn

from tunefork._core.errors import RefusedError
from tunefork._core.phases import phase
from tunefork._core.sequences import OutputKind
from tunefork._devices import Device, Precision
from tunefork._distributed.fsdp import Fsdp, Materialise
from tunefork._distributed.groups import RankGroup
from tunefork._distributed.mesh import Mesh
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import Ranks
from tunefork._generation.rewards import RewardSet
from tunefork._generation.rewards.local_judge import VERDICT_TOKENS, LocalJudge
from tunefork._generation.rewards.models import RewardModel
from tunefork._generation.rollout_generator import RolloutGenerator, Sampling
from tunefork._generation.sampling.sampler import DecodingPlan, Sampler
from tunefork._job.hardware import Hardware
from tunefork._job.job import Job, scoring_encoder
from tunefork._job.plan import Plan, Planner
from tunefork._models.adapters.building import (
    Finish,
    begin_frozen_model,
    begin_trainable_model,
    load_frozen_model,
    load_trainable_model,
    new_value_head,
    policy_of,
)
from tunefork._models.adapters.lora import keep_new_dora_neutral
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.context_parallel import why_no_context_parallel
from tunefork._models.expert_parallel import keep_own_experts, why_no_expert_parallel
from tunefork._models.moving import move_to
from tunefork._models.policy import Policy
from tunefork._models.readers import Delivery, Readers
from tunefork._models.reference import Reference
from tunefork._models.source import ModelSource
from tunefork._training.metrics import ThroughputMeter
from tunefork._training.micro_batching import MicroBatchRunner, TokenBudget
from tunefork._training.rollouts import Rollouts
from tunefork._training.step_context import PolicyStepContext


@phase("loading the model")
def load_frozen_policy(
    source: ModelSource,
    hardware: Hardware,
    text: np.ndarray,
    new_tokens: int = 0,
    runs_tools: bool = False,
    kernels: Mapping[str, str] | None = None,
    mesh: Mesh | None = None,
) -> tuple[Policy, Plan]:
    """A model that does not train, on the fast paths that pass their check on `text`.

    With `new_tokens`, its plan also has a decoder. `kernels` and `mesh` are those that the job has chosen for another
    model. Where that is sharded, so is this, and all ranks must then call it equally often.
    """
    device, precision = hardware.device.with_kernels(kernels or {}), hardware.precision
    # FSDP would not follow a tuned prompt's weights.
    if mesh and (mesh.shards or 1) > 1 and source.adapter_config.get("peft_type", "LORA") == "LORA":
        policy, parallel = _load_sharded(source, device, precision, hardware.ranks, mesh)
    else:
        policy = policy_of(load_frozen_model(source, device, precision), device, precision)
        policy.take_images(source)
        move_to(policy, device)
        parallel = Parallel(policy, hardware.ranks)
    plan = Planner(policy, parallel, source, hardware, text).for_inference(
        new_tokens, runs_tools, has_kernels=kernels is not None
    )
    plan.forward.apply(policy)
    if not hardware.is_plain:
        plan.say_what_is_off()
    return policy, plan


def _load_sharded(
    source: ModelSource, device: Device, precision: Precision, ranks: Ranks, mesh: Mesh
) -> tuple[Policy, Parallel]:
    """It spreads its experts as the job's mesh does, if it can. `Teacher` lends it the student's context group."""
    readers = Readers.of(source, ranks)
    model, finish = begin_frozen_model(source, device, precision, readers.own_layers, empty=not ranks.is_first)
    policy = policy_of(model, device, precision)
    policy.take_images(source)
    policy.max_calls_over_ranks = _most_over(ranks)
    keeps_experts = why_no_expert_parallel(policy.backbone, mesh.experts, source.quantize == "nf4")
    mesh = replace(mesh, context=1, experts=1 if keeps_experts else mesh.experts)
    parallel = Fsdp(policy, ranks, mesh, device, policy.layers, _materialiser(policy, readers, finish), offload=False)
    if not source.is_reward_model:
        parallel.keep_root_gathered()  # A teacher's head is read in the student's passes, forward and backward.
    return policy, parallel


def load_reward_models(
    job: Job[Any], hardware: Hardware, kernels: Mapping[str, str] | None = None, mesh: Mesh | None = None
) -> None:
    """Gives the job's rewards and metrics their models. One that serves both is loaded once.

    Training gives its `mesh`, and plans with the memory that is left. Otherwise a judge is loaded only when a verdict
    is needed that has not been kept.
    """
    loaded = {}
    for name, source in job.reward_models.items():
        # Its tokenizer may not be the policy's, so the data's tokens cannot serve for the checks.
        text = np.arange(40) % source.vocabulary_size
        policy, _ = load_frozen_policy(source, hardware, text, kernels=kernels, mesh=mesh)
        loaded[name] = RewardModel(policy, scoring_encoder(source), source.context_length, hardware.ranks)
    for scorers in (job.rewards, job.eval_metrics):
        scorers.load_models(loaded.__getitem__)
    if judge := job.local_judge:
        sampler = cache(partial(_load_judge, judge, hardware, kernels))
        judge.sample_with(sampler, hardware.ranks)
        if mesh:
            sampler()


def _load_judge(judge: LocalJudge, hardware: Hardware, kernels: Mapping[str, str] | None) -> Sampler:
    """Each rank holds the whole judge, and samples a share of the verdicts."""
    text = np.arange(40) % judge.source.vocabulary_size
    policy, plan = load_frozen_policy(judge.source, hardware, text, VERDICT_TOKENS, kernels=kernels)
    assert plan.decoding
    return Sampler(policy, Parallel(policy, hardware.ranks), judge.stop_ids, VERDICT_TOKENS, 0, plan.decoding)


def build_generator(
    job: Job[Any],
    policy: Policy,
    parallel: Parallel,
    plan: Plan,
    sampling: Sampling,
    stop_ids: Collection[int],
    scorers: RewardSet | None = None,
) -> RolloutGenerator:
    """`stop_ids` are those of the prompts' template, beside the model's own. By default the job's rewards score."""
    decoding = plan.decoding or DecodingPlan.reference("a server draws the samples")
    scorers = scorers or job.rewards
    return RolloutGenerator(policy, parallel, scorers, sampling, job.source, stop_ids, job.toolbox, decoding)


def frozen_context(
    parallel: Parallel, policy: Policy, micro_tokens: int, generator: RolloutGenerator | None = None
) -> PolicyStepContext:
    """For reading a model that does not train. Its micro-batches shrink if memory runs out."""
    budget = TokenBudget(policy, parallel.ranks, micro_tokens)
    meter = ThroughputMeter(policy, parallel.ranks, peak_flops=math.inf)  # No utilisation is reported.
    rollouts = Rollouts(generator, meter) if generator else None
    return PolicyStepContext(MicroBatchRunner(parallel, budget, meter), Reference([], on_host=False), rollouts)


@phase("loading the model")
def load_trainable_policy(spec: ModelSpec, head: OutputKind) -> tuple[Policy, Parallel]:
    """The model with its adapter, on the device or sharded over the ranks. No fast path is on yet."""
    settings, device, precision, ranks = spec.settings, spec.device, spec.precision, spec.ranks
    mesh = Mesh.of(settings, ranks.size)
    if mesh.is_sharded:
        readers = Readers.of(spec.source, ranks)
        model, finish = begin_trainable_model(spec, readers.own_layers)
    else:
        model = load_trainable_model(spec)
    value_head = new_value_head(model, settings.seed) if head is OutputKind.TOKENS_AND_VALUES else None
    policy = policy_of(model, device, precision, value_head)
    policy.take_images(spec.source)
    if not mesh.is_sharded:
        move_to(policy, device)
        return policy, Parallel(policy, ranks)
    refuse_unfit_mesh(policy, mesh, settings.quantize == "nf4")
    policy.max_calls_over_ranks = _most_over(ranks)
    materialise = _materialiser(policy, readers, finish)
    dtypes = precision.dtype, Precision(settings.reduce_precision).dtype
    parallel = Fsdp(policy, ranks, mesh, device, policy.layers, materialise, settings.offload, *dtypes)
    policy.context = parallel.context
    return policy, parallel


def _most_over(ranks: Ranks) -> Callable[[int], int]:
    return lambda own: ranks.all_reduce_max([own])[0]


def _materialiser(policy: Policy, readers: Readers, finish: Finish) -> Materialise:
    delivery = Delivery(readers, policy.layers, finish, policy.device)
    trains = bool(policy.trainable())

    def materialise(module: nn.Module, experts: RankGroup) -> list[nn.Parameter]:
        arrived = delivery.deliver(module)
        if trains:  # Only now are a layer's weights and its adapter on one rank.
            keep_new_dora_neutral(arrived)
        return keep_own_experts(module, experts) if experts.size > 1 else []

    return materialise


def refuse_unfit_mesh(policy: Policy, mesh: Mesh, is_quantised: bool) -> None:
    if not policy.layers:
        raise RefusedError("This model marks no layers for FSDP to gather one at a time. Use --parallel ddp.")
    backbone, name = policy.backbone, f"This {policy.backbone.config.model_type} model"
    if mesh.context > 1 and policy.reads_whole_sequences:
        raise RefusedError("A classifier, an embedding model or a reranker cannot take --context-parallel.")
    if mesh.context > 1 and (
        why := why_no_context_parallel(backbone, policy.device, mesh.context, bool(policy.vision))
    ):
        raise RefusedError(f"{name} cannot take --context-parallel {mesh.context}: {why}.")
    if mesh.experts > 1 and (why := why_no_expert_parallel(backbone, mesh.experts, is_quantised)):
        raise RefusedError(f"{name} cannot take --expert-parallel {mesh.experts}: {why}.")
