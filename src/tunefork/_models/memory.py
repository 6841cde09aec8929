"""Fitting a pass into memory: how many tokens it takes, and whether activations are recomputed."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np
import torch
from torch import Tensor, nn

from tunefork._choices import ASKED_FOR, Choice
from tunefork._config import HardwareSettings
from tunefork._forest import shared_lengths
from tunefork._models.policy import FastPath, Policy
from tunefork._ranks import Ranks, local_part
from tunefork._sequences import TokenSequence

# The rest is for the allocator's waste and for what lives only inside one operator.
_USABLE_SHARE = 0.75
# A trainable weight's gradient and AdamW's two moments.
_STATE_BYTES = 12
# The logits, their softmax and its gradient.
_LOGIT_BYTES = 12


@dataclass(frozen=True)
class MemoryPlan:
    micro_tokens: Choice[int]
    recompute: Choice[bool]


def plan_memory(
    policy: Policy, settings: HardwareSettings, longest: int, sample: Sequence[TokenSequence], ranks: Ranks
) -> MemoryPlan:
    """Leaves the policy recomputing or not, as planned. `sample` is some of the data's sequences."""
    # A prefix that most records share must not use up the budget, or each of them would go alone.
    wanted = max(longest, policy.device.saturating_tokens + median_low(shared_lengths(sample) or [0]))
    rooms = ranks.gather(_room_for_activations(policy, ranks))
    room = None if None in rooms else min(filter(None, rooms), default=0)
    fitting = ranks.share(_fitting_tokens(policy, room))

    needed = max(longest, settings.micro_tokens or 0)
    if settings.recompute is not None:
        recompute = Choice(settings.recompute, ASKED_FOR)
    elif fitting is None:
        recompute = Choice(False, "the device does not report its free memory")
    else:
        recompute = Choice(fitting < needed, f"a pass needs {needed:,} tokens, and {fitting:,} fit without it")
    if recompute.value:
        policy.recompute_activations(True)
        fitting = ranks.share(_fitting_tokens(policy, room))

    if settings.micro_tokens:
        micro_tokens = Choice(settings.micro_tokens, ASKED_FOR)
    elif fitting is None:
        micro_tokens = Choice(min(wanted, 1024), "kept small, as the device does not report its free memory")
    elif fitting < wanted:
        micro_tokens = Choice(max(fitting, 1), "as many as fit in the free memory")
    else:
        micro_tokens = Choice(wanted, "enough to keep the device busy and to hold the longest record")
    return MemoryPlan(micro_tokens, recompute)


def _room_for_activations(policy: Policy, ranks: Ranks) -> float | None:
    free = policy.device.free_memory()
    if free is None:
        return None
    if policy.device.is_host:
        free //= ranks.local_size
    parts = map(local_part, policy.trainable().values())
    state = _STATE_BYTES * sum(part.numel() for part in parts if part.device.type == policy.device.type)
    head = policy.language_model.get_output_embeddings().weight
    chunk = _LOGIT_BYTES * len(head) * policy.head.rows_at_once(len(head))
    # A head that trains sums its gradient over the chunks in a tensor of its own.
    return (free - state) * _USABLE_SHARE - chunk - (8 * head.numel() if head.requires_grad else 0)


def _fitting_tokens(policy: Policy, room: float | None) -> int | None:
    if room is None:
        return None
    # Two lengths tell the cost of a token from that of the weights' half-precision copies.
    short, long = _kept_bytes(policy, 8), _kept_bytes(policy, 24)
    per_token = (long - short) / 16
    fixed = short - 8 * per_token
    if FastPath.HEAD not in policy.fast_paths:
        per_token += _LOGIT_BYTES * policy.language_model.config.get_text_config().vocab_size
    # One layer's gradients, and with recomputation its activations, exist beside all that is kept.
    per_token += 64 * policy.language_model.config.get_text_config().hidden_size * policy.precision.dtype.itemsize
    return max(0, int((room - fixed) / per_token))


def _kept_bytes(policy: Policy, length: int) -> int:
    """What a forward pass over so many tokens keeps for the backward pass, beside the weights."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter) and not isinstance(tensor._base, nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        logprobs = policy([TokenSequence(np.arange(length, dtype=np.int32), np.arange(length) > 0)])
    # FSDP expects every pass with gradients to be finished.
    logprobs.sum().backward()
    policy.zero_grad()
    return sum(kept.values())
