"""LoRA's dropout, as one mask over each layer's input features for a whole step.

Dropping a feature is zeroing a column of A. So the fused layers and shared prefixes need know nothing of it, and the
mask follows from the seed, the step and the layer, whatever the hardware and the micro-batches.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from tunefork._devices import upload
from tunefork._distributed.ranks import local_part

# The other uses of the seed have the streams before it.
_STREAM = 3


class LoraDropout:
    def __init__(self, weights: Mapping[str, nn.Parameter], share: float, seed: int) -> None:
        self._weights = [weights[name] for name in sorted(weights) if share and ".lora_A." in name]
        self._share, self._seed = share, seed
        self._masks: list[Tensor] = []

    @contextmanager
    def in_place(self, step: int) -> Iterator[None]:
        if not self._weights:
            yield
            return
        parts, widths = list(map(local_part, self._weights)), [weight.shape[1] for weight in self._weights]
        is_kept = np.random.RandomState([self._seed, step, _STREAM]).random_sample(sum(widths)) >= self._share
        self._masks = list(upload((is_kept / (1 - self._share)).astype(np.float32), parts[0].device).split(widths))
        whole = [part.clone() for part in parts]
        try:
            for part, mask in zip(parts, self._masks, strict=True):
                part.mul_(mask)
            yield
        finally:
            for part, values in zip(parts, whole, strict=True):
                part.copy_(values)

    @torch.no_grad()
    def mask_gradients(self) -> None:
        """They were taken for the masked A."""
        for weight, mask in zip(self._weights, self._masks, strict=True):
            if weight.grad is not None:
                local_part(weight.grad).mul_(mask)
