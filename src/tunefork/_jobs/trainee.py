"""From settings to a policy that is ready to train, on every rank."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from tunefork._adapters.building import load_trainable_model
from tunefork._adapters.cpt import policy_of
from tunefork._adapters.request import Request
from tunefork._adapters.scalar_heads import new_value_head
from tunefork._devices import Precision, choose_peak_flops
from tunefork._doctor.gate import vet
from tunefork._errors import RefusedError
from tunefork._jobs.hardware import Choices, Hardware, is_sharded
from tunefork._jobs.inputs import Inputs
from tunefork._jobs.reward_models import load_reward_models
from tunefork._jobs.rollouts import make_rollouts
from tunefork._jobs.workload import Workload
from tunefork._methods.reinforcement import RolloutSettings
from tunefork._models.loading import move_to, receive_from_first_rank
from tunefork._models.memory import plan_memory
from tunefork._models.policy import Head, Policy
from tunefork._models.reference import Reference
from tunefork._models.startup_check import choose_fast_paths, say_which_are_off
from tunefork._objectives.base import Objective
from tunefork._parallel import Ddp, Fsdp, Parallel
from tunefork._rewards import Rewards
from tunefork._scout import Rollouts


@dataclass(frozen=True)
class Trainee:
    policy: Policy
    parallel: Parallel
    reference: Reference | None
    rollouts: Rollouts | None
    choices: Choices


def build_trainee(
    objective: Objective[Any, Any],
    workload: Workload,
    inputs: Inputs,
    rewards: Rewards | None,
    hardware: Hardware,
    notes: dict[str, Any],
    has_checkpoint: bool,
) -> Trainee:
    """The adapter reads and writes its `notes`, which run.json keeps."""
    settings, device, precision, ranks = workload.settings, hardware.device, hardware.precision, hardware.ranks
    choices = vet(device, precision, settings.plain, config=inputs.source.config, quantize=settings.quantize)
    request = Request(
        inputs.source,
        settings,
        inputs.dataset,
        device,
        precision,
        ranks=ranks,
        empty=is_sharded(settings, ranks.size) and not ranks.is_first,
        scores=objective.head is Head.SCORE,
        notes=notes,
        has_checkpoint=has_checkpoint,
    )
    policy, parallel = _place_policy(objective.head, request)
    policy.recompute_activations(bool(settings.recompute))
    paths: Choices = {
        path.value: choice
        for path, choice in choose_fast_paths(policy, workload.text, settings.plain, ranks, parallel.recover).items()
    }
    reference = rollouts = None
    if objective.needs_reference:
        reference = Reference(policy.trainable().values(), on_host=settings.adapter == "none")
    if rewards and isinstance(settings, RolloutSettings):
        load_reward_models(rewards, inputs, device, precision, ranks, settings.plain)
        rollouts = make_rollouts(policy, parallel, rewards, settings, inputs)
        paths["shared_decoding"] = rollouts.sampler.choose_path(workload.text, settings.plain)
    if not settings.plain:
        say_which_are_off(paths.items())
    # Only now is all in memory that stays there.
    choices |= paths | vars(plan_memory(policy, settings, workload.largest_group, workload.sample, ranks))
    choices["peak_flops"] = choose_peak_flops(device, precision)
    # Last, since DDP would take the checks' passes for training.
    if ranks.size > 1 and not is_sharded(settings, ranks.size):
        parallel = Ddp(policy, ranks, Precision(settings.reduce_precision).dtype)
    return Trainee(policy, parallel, reference, rollouts, choices)


def _place_policy(head: Head, request: Request) -> tuple[Policy, Parallel]:
    settings, device, precision, ranks = request.settings, request.device, request.precision, request.ranks
    model = load_trainable_model(request)
    value_head = new_value_head(model, settings.seed) if head is Head.TOKENS_AND_VALUES else None
    policy = policy_of(model, device, precision, value_head)
    if not is_sharded(settings, ranks.size):
        move_to(policy, device)
        return policy, Parallel(policy, ranks)
    if not policy.layers:
        raise RefusedError("This model marks no layers for FSDP to gather one at a time. Use --parallel ddp.")
    policy.most_calls = lambda calls: ranks.highest([calls])[0]
    bring = partial(receive_from_first_rank, device=device, ranks=ranks, arrived=set())
    dtypes = precision.dtype, Precision(settings.reduce_precision).dtype
    shard_size = settings.shard_size or ranks.size
    return policy, Fsdp(policy, ranks, device, policy.layers, bring, shard_size, settings.offload, *dtypes)
