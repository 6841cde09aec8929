"""The floating-point operations that a pass cannot avoid."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from peft.tuners import lora

from tunefork._core.forest import node_positions
from tunefork._core.sequences import TokenSequence
from tunefork._models.expert_parallel import share_of
from tunefork._models.fast.patches import FastPath
from tunefork._models.nf4 import Nf4Weight, nf4_weights
from tunefork._models.policy import Policy
from tunefork._models.structure import (
    attention_widths,
    backbone_of,
    expert_stacks,
    experts_per_token,
    is_experts,
    layer_configs,
)

# A weight's cost without a backward pass, and with one.
_FROZEN, _TRAINING = np.array([2.0, 4.0]), np.array([2.0, 6.0])


class FlopCounter:
    """A weight costs 2 for each token on the way forward, 2 on the way back, and 2 more if it trains."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        model = policy.language_model
        config = model.config.get_text_config()
        self._per_target = _cost(policy.output_layer.weight)
        layers = policy.layers or [backbone_of(model)]
        self._per_token = sum((cost for layer in layers for cost in _costs(layer, config)), start=0 * _FROZEN)
        # By window, what a query and a key cost over all the layers.
        self._per_pair: defaultdict[int | None, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for number, layer in enumerate(layer_configs(config)):
            window = getattr(layer, "sliding_window", None)
            kinds = getattr(config, "layer_types", None)
            kind = kinds[number] if kinds else "sliding_attention" if window else "full_attention"
            if kind in ("full_attention", "sliding_attention") and hasattr(layer, "num_attention_heads"):
                heads, _, size = attention_widths(layer)
                self._per_pair[window if kind == "sliding_attention" else None] += np.array([4, 12]) * heads * size

    def __call__(self, sequences: Sequence[TokenSequence], trains: bool = True) -> float:
        if FastPath.FOREST in self._policy.fast_paths:
            keys = node_positions(sequences) + 1
        else:
            keys = np.concatenate([np.arange(len(sequence)) + 1 for sequence in sequences])
        attention = sum(cost * int(np.minimum(keys, window or keys).sum()) for window, cost in self._per_pair.items())
        targets = sum(sequence.target_count for sequence in sequences)
        costs = len(keys) * self._per_token + targets * self._per_target + attention
        return float(costs[int(trains)])


def _cost(weight: Any) -> np.ndarray:
    return (_TRAINING if weight.requires_grad else _FROZEN) * weight.numel()


def _costs(layer: Any, config: Any) -> Iterator[np.ndarray]:
    """Of each matrix in the layer, for one token, which meets only some of the experts."""
    in_experts = {each for module in layer.modules() if _holds_experts(module) for each in module.modules()}
    stacks = [getattr(module, name).shape for module, name in expert_stacks(layer).values()]
    stacks += [packed.shape for packed in nf4_weights(layer) if len(packed.shape) == 3]
    share = experts_per_token(config) / stacks[0][0] if stacks else 1
    # Under expert parallelism a stack holds only this rank's experts, and an adapter those of the whole group.
    groups = (own.group.size for module in layer.modules() if (own := share_of(module)))
    adapters_share = share / max(groups, default=1)
    for module in layer.modules():
        costs = [_cost(weight) for weight in module.parameters(recurse=False) if weight.ndim > 1]
        costs += [_FROZEN * math.prod(module.shape)] if isinstance(module, Nf4Weight) else []
        own_share = share if is_experts(module) or isinstance(module, Nf4Weight) else adapters_share
        yield from (cost * (own_share if module in in_experts else 1) for cost in costs)


def _holds_experts(module: Any) -> bool:
    return is_experts(module) or isinstance(module, lora.ParamWrapper)
