"""What surrounds an update, on this rank's part of each weight: LoRA dropout, loss scaling and clipping."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tunefork._config import TrainSettings
from tunefork._core.private_api import scale_in_place
from tunefork._devices import Device, Precision, upload
from tunefork._distributed.ranks import local_part, strided_sample
from tunefork._training.update_rules import update_rule

# The other uses of the seed have the streams before it.
_STREAM = 3


class LoraDropout:
    """One mask over each layer's input features, for a whole step.

    Dropping a feature is the same as zeroing a column of A. So the fused layers and shared prefixes need no dropout of
    their own, and the mask depends only on the seed, the step and the layer.
    """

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


_FIRST_LOSS_SCALE, _HIGHEST_LOSS_SCALE = 2.0**16, 2.0**24
_UPDATES_BEFORE_DOUBLING = 500
_SAMPLE_SIZE = 2**14


@dataclass
class Counters:
    """The optimizer's state beside its tensors."""

    updates: int = 0
    skips_in_a_row: int = 0
    # Keeps fp16 gradients from underflowing. It lives on the host, since torch's GradScaler needs float64.
    loss_scale: float = _FIRST_LOSS_SCALE
    updates_at_this_scale: int = 0


class Optimizer:
    def __init__(
        self, weights: Mapping[str, nn.Parameter], settings: TrainSettings, device: Device, precision: Precision
    ) -> None:
        self.counters = Counters()
        self._weights = weights
        self._settings = settings
        self._scales_loss = precision.needs_loss_scaling
        self.rule = update_rule(weights, settings, device)
        self.dropout = LoraDropout(weights, settings.lora_dropout, settings.seed)
        self._grad_factor = 1.0
        # A resumed run does not find EVA's first A again, so no run counts how far that has moved.
        known = [name for name in weights if settings.adapter != "eva" or ".lora_A." not in name]
        self._first_values = [(weights[name], _sample(weights[name]).clone()) for name in known]

    def tensors(self) -> Iterator[tuple[str, nn.Parameter, Tensor]]:
        """All that a checkpoint holds: each name, the weight that it belongs to, and this rank's part."""
        for name, weight in self._weights.items():
            yield f"weight.{name}", weight, local_part(weight)
            for kind, moment in self.rule.moments(name):
                yield f"{kind}.{name}", weight, moment

    def loss_scales(self) -> list[float]:
        """Scales to try on one batch, until one does not overflow. Skipping the batch would change the run."""
        scales = [self.counters.loss_scale if self._scales_loss else 1.0]
        while scales[-1] > 1:
            scales.append(max(1.0, scales[-1] / 4))
        return scales

    def zero_grad(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    def squared_gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm(self._gradients()).square()

    def unscale_and_clip(self, norm: float, loss_scale: float) -> None:
        """The gradients are `loss_scale` times too large, and their true norm is `norm`."""
        limit = self._settings.max_grad_norm
        factor = (min(1.0, limit / (norm + 1e-6)) if limit else 1.0) / loss_scale
        if self.rule.scales_gradients:
            self._grad_factor = factor  # The kernel applies it.
        elif factor != 1 and (gradients := self._gradients()):
            scale_in_place(gradients, factor)

    def step(self, lr: float, loss_scale: float) -> None:
        """`loss_scale` is the one that did not overflow, which the next step begins with."""
        self.rule.step(lr, self.counters.updates, self._grad_factor)
        self._grad_factor = 1.0
        self.counters.updates += 1
        self.counters.skips_in_a_row = 0
        if self._scales_loss:
            self._keep_scale(loss_scale)

    def skip(self) -> None:
        self.counters.skips_in_a_row += 1

    def squared_update_norm(self) -> float:
        """How far the weights have moved since the optimizer was made. Of a large tensor a sample stands for all."""
        return sum(
            float((_sample(weight) - first).square().mean()) * local_part(weight).numel()
            for weight, first in self._first_values
            if len(first)
        )

    def _gradients(self) -> list[Tensor]:
        parts = (local_part(weight.grad) for weight in self._weights.values() if weight.grad is not None)
        return [part for part in parts if part.numel()]

    def _keep_scale(self, scale: float) -> None:
        counters = self.counters
        counters.updates_at_this_scale = counters.updates_at_this_scale + 1 if scale == counters.loss_scale else 0
        counters.loss_scale = scale
        if counters.updates_at_this_scale == _UPDATES_BEFORE_DOUBLING:
            counters.loss_scale, counters.updates_at_this_scale = min(scale * 2, _HIGHEST_LOSS_SCALE), 0


def _sample(weight: Tensor) -> Tensor:
    return strided_sample(weight, _SAMPLE_SIZE).cpu()
