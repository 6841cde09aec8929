"""AdamW with clipping and loss scaling."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from tunefork._config import TrainSettings
from tunefork._devices import Capability, Device, Precision

_SAMPLE_SIZE = 2**14


class LossScale:
    """Keeps fp16 gradients from underflowing. It lives on the host, since torch's GradScaler needs float64."""

    _FIRST = 2.0**16
    _GROWTH_INTERVAL = 500

    def __init__(self, precision: Precision) -> None:
        self._enabled = precision.needs_loss_scaling
        self._value = self._FIRST if self._enabled else 1.0
        self._steps_unchanged = 0

    def candidates(self) -> list[float]:
        """Scales to try on one batch, until one does not overflow. Skipping the batch would change the run."""
        scales = [self._value]
        while scales[-1] > 1:
            scales.append(max(1.0, scales[-1] / 4))
        return scales

    def note_success(self, scale: float) -> None:
        self._steps_unchanged = self._steps_unchanged + 1 if scale == self._value else 0
        self._value = scale
        if self._enabled and self._steps_unchanged == self._GROWTH_INTERVAL:
            self._value, self._steps_unchanged = min(scale * 2, 2.0**24), 0


class Optimizer:
    def __init__(self, weights: Collection[nn.Parameter], settings: TrainSettings, device: Device) -> None:
        self._weights = list(weights)
        self._max_norm = settings.max_grad_norm
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        self._first_values = [_sample(weight).clone() for weight in weights]
        fused = not settings.plain and not device.lacks(Capability.FUSED_ADAMW)
        self._adamw = torch.optim.AdamW(groups, betas=(0.9, 0.999), eps=1e-8, fused=fused or None)

    def clear_gradients(self) -> None:
        self._adamw.zero_grad()

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm(self._gradients())

    def update(self, lr: float, norm: float, loss_scale: float) -> None:
        """Step with gradients that are `loss_scale` times too large, and whose true norm is `norm`."""
        clip = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
        if clip / loss_scale != 1:
            torch._foreach_mul_(self._gradients(), clip / loss_scale)
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._adamw.step()

    def update_norm(self) -> float:
        """How far the weights have moved since the optimizer was made. Of a large tensor a sample stands for all."""
        squares = [
            (_sample(weight) - first).square().sum() * (weight.numel() / len(first))
            for weight, first in zip(self._weights, self._first_values, strict=True)
        ]
        return float(torch.stack(squares).sum().sqrt())

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self._weights if weight.grad is not None]


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:: weight.numel() // _SAMPLE_SIZE | 1].cpu()
