"""Fitting a micro-batch into memory: how many tokens it takes, and which `Savings` it needs.

A run and a dry run follow the same rule. The run measures a short micro-batch, and the dry run traces it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tunefork._config import HardwareSettings, TrainSettings
from tunefork._core.choices import ASKED_FOR, Choice
from tunefork._core.private_api import base_of_view
from tunefork._core.sequences import TokenSequence
from tunefork._devices import Cpu, Device
from tunefork._distributed.ranks import Ranks
from tunefork._models.fast.patches import FastPath
from tunefork._models.fast.savings import Savings
from tunefork._models.memory.footprint import FootprintEstimator, ModelSize, whole_expert_bytes
from tunefork._models.policy import Policy
from tunefork._models.structure import mixer_chunk

# The rest is for the allocator's waste and for what lives only inside one operator.
USABLE_SHARE = 0.75
# The logits, their softmax and its gradient.
_LOGIT_BYTES = 12
# What one layer holds for a token while it runs, in hidden sizes.
_LAYER_WIDTHS = 64
# The same in tiles. Of a layer that is not fused whole, the attention or the mixer is left as it is.
_WHOLE_TILED_WIDTHS, _TILED_WIDTHS = 24, 48


class Demand(NamedTuple):
    """What the data asks of the token budget."""

    # The tokens of the largest item, which cannot be split.
    longest: int
    # Those that keep the device busy.
    saturating: int


class TeacherCost(NamedTuple):
    """What a teacher adds to a micro-batch, beside its weights. It keeps nothing for a backward pass."""

    per_token: int
    # For each row of the head's chunk: its logits, and what the divergence makes of both models'.
    per_row: int

    @classmethod
    def of(cls, teacher: Any, student: Policy) -> "TeacherCost":
        config = teacher.config.get_text_config()
        return cls(_LAYER_WIDTHS * config.hidden_size * student.precision.dtype.itemsize, 20 * config.vocab_size)

    def at(self, tokens: int, student: Policy) -> int:
        chunk = student.chunked_head.rows_at_once(len(student.output_layer.weight))
        return max(
            tokens * self.per_token,
            (min(tokens, chunk) if FastPath.HEAD in student.fast_paths else tokens) * self.per_row,
        )


@dataclass(frozen=True)
class MemoryPlan:
    micro_tokens: Choice[int]
    recompute: Choice[bool]
    tile_mlps: Choice[bool]
    offload_activations: Choice[bool]

    @property
    def savings(self) -> Savings:
        return Savings(*(getattr(self, name).value for name in Savings._fields))


def plan_memory(
    policy: Policy,
    settings: TrainSettings,
    demand: Demand,
    ranks: Ranks,
    reference_bytes: int = 0,
    teacher: TeacherCost | None = None,
    remembered: Callable[[object, Callable[[], int]], int] = lambda _, measure: measure(),
) -> MemoryPlan:
    """For a policy that is on its fast paths. `reference_bytes` will be allocated later, and so are still free.

    `remembered` gives the earlier answer to a question, or else measures it.
    """
    frees = ranks.all_gather_object(free_for_each_rank(policy.device, ranks.local_size))
    estimator = FootprintEstimator(ModelSize.of(policy), settings, policy.device, policy.precision, ranks.size)

    def kept_bytes(savings: Savings, sequence: TokenSequence) -> int:
        setup = sorted(policy.fast_paths), policy.patches.layout, policy.device.kernels, savings
        return remembered(["kept bytes", len(sequence), *setup], partial(_kept_bytes, policy, sequence))

    def fitting(savings: Savings) -> int | None:
        with policy.patches.saving_memory(savings):
            if any(free is None for free in frees):
                return None
            # Rank 0's, since all ranks must make the pass that measures, or none.
            room = ranks.broadcast_object(min(free or 0 for free in frees) - estimator.reserved() - reference_bytes)
            if not savings.recompute and whole_expert_bytes(policy) > room * USABLE_SHARE:
                return 0  # Even the short pass that measures would run out of memory.
            return ranks.broadcast_object(fitting_tokens(policy, room, savings, partial(kept_bytes, savings), teacher))

    tokens = max(demand.longest, settings.micro_tokens or 0)
    reasons = ranks.all_gather_object(why_host_is_full(policy, tokens, ranks.local_size))
    return choose_plan(settings, demand, fitting, policy.device, next(filter(None, reasons), None))


def why_host_is_full(policy: Policy, tokens: int, ranks_on_host: int) -> str | None:
    """For the layers' inputs of a micro-batch. A host that runs out kills the process, where a device only raises."""
    embedding = policy.language_model.get_input_embeddings()
    width = policy.language_model.config.get_text_config().hidden_size * next(embedding.parameters()).dtype.itemsize
    needed, free = len(policy.layers) * width * tokens * ranks_on_host // policy.context.size, Cpu().free_memory()
    if free is None or needed <= free:
        return None
    return f"it would take {needed / 1e9:.3g} GB of the host's memory, and {free / 1e9:.3g} GB are free"


def place_reference(policy: Policy, settings: TrainSettings, ranks: Ranks) -> Choice[bool]:
    """Whether the first values of the weights that train wait on the host."""
    estimator = FootprintEstimator(ModelSize.of(policy), settings, policy.device, policy.precision, ranks.size)
    on_host = not estimator.keeps_reference(policy.device.free_memory())
    return Choice(on_host, "it would take the micro-batches' room" if on_host else "it fits beside the model")


def free_for_each_rank(device: Device, ranks_on_host: int) -> int | None:
    free = device.free_memory()
    return free // ranks_on_host if free is not None and device.is_host else free


def fixed_savings(settings: HardwareSettings, device: Device) -> dict[str, Choice[bool]]:
    """The savings that memory has no say in, by name."""
    fixed = {
        name: Choice(value, ASKED_FOR) for name in Savings._fields if (value := getattr(settings, name)) is not None
    }
    if settings.recompute is False:
        return dict.fromkeys(Savings._fields, Choice(False, "nothing is to be recomputed")) | fixed
    if settings.offload_activations:
        fixed.setdefault("recompute", Choice(True, "--offload-activations needs it"))
    if device.is_host:
        fixed["offload_activations"] = Choice(False, "the device's memory is the host's")
    return fixed


def still_kept(kept: Mapping[str, Any], settings: HardwareSettings) -> dict[str, Any]:
    """Of a resumed run's `MemoryPlan`, the values that its settings neither replace nor contradict."""
    ruled = {"recompute"} if settings.offload_activations else set()
    ruled |= set(Savings._fields) if settings.recompute is False else set()
    return {name: value for name, value in kept.items() if getattr(settings, name) is None and name not in ruled}


def choose_plan(
    settings: HardwareSettings,
    demand: Demand,
    fitting_with: Callable[[Savings], int | None],
    device: Device,
    why_no_offloading: str | None = None,
) -> MemoryPlan:
    """`fitting_with` gives the tokens that fit. Each saving is taken only where those before it are not enough."""
    wanted, needed = max(demand), max(demand.longest, settings.micro_tokens or 0)
    choices = fixed_savings(settings, device)
    if why_no_offloading:
        choices.setdefault("offload_activations", Choice(False, why_no_offloading))

    def chosen() -> Savings:
        return Savings(**{name: choice.value for name, choice in choices.items()})

    fitting = fitting_with(chosen())
    for name in [name for name in Savings._fields if name not in choices]:
        if fitting is None:
            choices[name] = Choice(False, "the device does not report its free memory")
            continue
        reason = f"a micro-batch needs {needed:,} tokens, and {fitting:,} fit without it"
        choices[name] = Choice(fitting < needed, reason)
        if choices[name].value:
            fitting = fitting_with(chosen())

    if settings.micro_tokens:
        micro_tokens = Choice(settings.micro_tokens, ASKED_FOR)
    elif fitting is None:
        micro_tokens = Choice(min(wanted, 1024), "kept small, as the device does not report its free memory")
    elif fitting < wanted:
        micro_tokens = Choice(max(fitting, 1), "as many as fit in the free memory")
    else:
        micro_tokens = Choice(wanted, "enough to keep the device busy and to hold the longest record")
    return MemoryPlan(micro_tokens, **choices)


def fitting_tokens(
    policy: Policy,
    room: int,
    savings: Savings,
    kept_by: Callable[[TokenSequence], int],
    teacher: TeacherCost | None = None,
) -> int:
    """The longest micro-batch that `room` bytes on each rank hold, in tokens of the whole group that shares it.

    `kept_by` gives the activations that a forward pass saves on this rank's device.
    """
    # Two lengths tell the cost of a token from that of the weights' half-precision copies.
    # A mixer pads to whole chunks, so lengths inside one chunk would hide its cost.
    few, more = (chunk, 2 * chunk) if (chunk := mixer_chunk(policy.backbone)) else (8, 24)
    # Until the last line, tokens are those of one rank.
    sharers = policy.context.size
    probes = (np.arange(length * sharers, dtype=np.int32) for length in (few, more))
    short, long = (kept_by(TokenSequence(positions % 24, positions > 0)) for positions in probes)
    per_token = (long - short) / (more - few)
    head_weight = policy.output_layer.weight
    # A head that trains sums its gradient over the chunks in a tensor of its own.
    usable = (
        room * USABLE_SHARE - (short - few * per_token) - (8 * head_weight.numel() if head_weight.requires_grad else 0)
    )
    # One layer's gradients, and with recomputation its activations, exist beside all that is kept.
    tiled_widths = _WHOLE_TILED_WIDTHS if policy.patches.tiles_whole_layers else _TILED_WIDTHS
    widths = tiled_widths if savings.tile_mlps else _LAYER_WIDTHS
    per_token += widths * policy.language_model.config.get_text_config().hidden_size * policy.precision.dtype.itemsize
    logits = _LOGIT_BYTES * len(head_weight)
    if teacher:
        per_token, logits = max(per_token, teacher.per_token * sharers), logits + teacher.per_row
    tokens = usable / (per_token + logits)
    if FastPath.HEAD in policy.fast_paths:
        # Past one chunk, the logits grow no more.
        tokens = max(tokens, (usable - logits * policy.chunked_head.rows_at_once(len(head_weight))) / per_token)
    return max(0, int(tokens)) * sharers


def _kept_bytes(policy: Policy, sequence: TokenSequence) -> int:
    """What a forward pass keeps for the backward pass, beside the weights."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter) and not isinstance(base_of_view(tensor), nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        logprobs = policy([sequence])
    # FSDP expects every pass with gradients to be finished.
    logprobs.sum().backward()
    policy.zero_grad()
    return sum(kept.values())
