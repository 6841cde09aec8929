"""The floating-point operations that a training pass cannot avoid."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tunefork._forest import grow_forest
from tunefork._models.policy import FastPath, Policy
from tunefork._sequences import TokenSequence


class FlopCounter:
    """A weight costs 2 for each token on the way forward, 2 on the way back, and 2 more if it trains."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        model = policy.language_model
        config = model.config.get_text_config()
        head = model.get_output_embeddings().weight
        self._per_target = _cost(head)
        self._per_token = sum(
            _cost(weight) * (_share_of_experts(config, weight) if ".experts." in name else 1)
            for layer in policy.layers or [model.get_decoder()]
            for name, weight in layer.named_parameters(prefix="layer")
            if weight.ndim > 1
        )
        heads = getattr(config, "num_attention_heads", 0)
        self._per_pair = 12 * heads * (getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1))
        window = getattr(config, "sliding_window", None)
        usual = "sliding_attention" if window else "full_attention"
        kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
        self._attention_layers = [(None, kinds.count("full_attention")), (window, kinds.count("sliding_attention"))]

    def __call__(self, sequences: Sequence[TokenSequence]) -> float:
        if FastPath.FOREST in self._policy.fast_paths:
            keys = grow_forest(sequences).positions + 1
        else:
            keys = np.concatenate([np.arange(len(sequence)) + 1 for sequence in sequences])
        pairs = sum(layers * int(np.minimum(keys, window or keys).sum()) for window, layers in self._attention_layers)
        targets = sum(sequence.target_count for sequence in sequences)
        return len(keys) * self._per_token + targets * self._per_target + pairs * self._per_pair


def _cost(weight: Any) -> int:
    return weight.numel() * (6 if weight.requires_grad else 4)


def _share_of_experts(config: Any, stack: Any) -> float:
    return getattr(config, "num_experts_per_tok", len(stack)) / len(stack) if stack.ndim == 3 else 1
