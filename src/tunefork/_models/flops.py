"""The floating-point operations that a pass cannot avoid."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tunefork._core.forest import node_positions
from tunefork._core.sequences import TokenSequence
from tunefork._models.fast.patches import FastPath
from tunefork._models.policy import Policy
from tunefork._models.quantization.linear import nf4_layers

# A weight's cost without a backward pass, and with one.
_FROZEN, _TRAINING = np.array([2.0, 4.0]), np.array([2.0, 6.0])


class FlopCounter:
    """A weight costs 2 for each token on the way forward, 2 on the way back, and 2 more if it trains."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        model = policy.language_model
        config = model.config.get_text_config()
        self._per_target = _cost(policy.output_layer.weight)
        layers = policy.layers or [model.get_decoder()]
        quantised = sum(each.in_features * each.out_features for layer in layers for each in nf4_layers(layer))
        self._per_token = _FROZEN * quantised + sum(
            _cost(weight) * (_share_of_experts(config, weight) if ".experts." in name else 1)
            for layer in layers
            for name, weight in layer.named_parameters(prefix="layer")
            if weight.ndim > 1
        )
        heads = getattr(config, "num_attention_heads", 0)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1)
        self._per_pair = np.array([4, 12]) * heads * head_size
        window = getattr(config, "sliding_window", None)
        usual = "sliding_attention" if window else "full_attention"
        kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
        self._attention_layers = [(None, kinds.count("full_attention")), (window, kinds.count("sliding_attention"))]

    def __call__(self, sequences: Sequence[TokenSequence], trains: bool = True) -> float:
        if FastPath.FOREST in self._policy.fast_paths:
            keys = node_positions(sequences) + 1
        else:
            keys = np.concatenate([np.arange(len(sequence)) + 1 for sequence in sequences])
        pairs = sum(layers * int(np.minimum(keys, window or keys).sum()) for window, layers in self._attention_layers)
        targets = sum(sequence.target_count for sequence in sequences)
        costs = len(keys) * self._per_token + targets * self._per_target + pairs * self._per_pair
        return float(costs[int(trains)])


def _cost(weight: Any) -> np.ndarray:
    return (_TRAINING if weight.requires_grad else _FROZEN) * weight.numel()


def _share_of_experts(config: Any, stack: Any) -> float:
    return getattr(config, "num_experts_per_tok", len(stack)) / len(stack) if stack.ndim == 3 else 1
