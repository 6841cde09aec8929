"""Probes of AdamW and of gradient clipping."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from tunefork._commands.doctor.probes.trial import Trial, on_host
from tunefork._core.private_api import fused_adamw as fused_adamw_kernel
from tunefork._core.private_api import scale_in_place
from tunefork._devices import Capability
from tunefork._training.update_rules import ADAMW_OPTIONS

_STEPS = 3


def plain_adamw(trial: Trial) -> None:
    _check_adamw(trial, fused=False)


def fused_adamw(trial: Trial) -> None:
    trial.need(Capability.FUSED_ADAMW)
    _check_adamw(trial, fused=True)


def clipping(trial: Trial) -> None:
    gradients = [trial.random(300, 70), trial.random(33)]
    placed = [trial.place(gradient) for gradient in gradients]
    expected = torch.cat([gradient.flatten() for gradient in gradients]).norm()
    trial.compare("the gradients' norm", nn.utils.get_total_norm(placed), expected)
    scale_in_place(placed, 0.3)
    for found, gradient in zip(placed, gradients, strict=True):
        trial.compare("a scaled gradient", found, gradient * 0.3)


def _check_adamw(trial: Trial, fused: bool) -> None:
    for case, transposed in (("contiguous", False), ("transposed", True)):
        first, *gradients = (trial.random(48, 33) for _ in range(1 + _STEPS))
        placed = [trial.place(each) for each in (first, *gradients)]
        if transposed:
            # Gradients take their weight's strides, as autograd's do. Fused AdamW relies on that even on the CPU.
            placed = [each.T.contiguous().T for each in placed]
        found = on_host(_descend(placed[0], placed[1:], fused))
        expected = _descend(first.clone(), gradients, fused=False)
        trial.compare(f"the update of a {case} weight", found - first, expected - first)


def _descend(weight: Tensor, gradients: list[Tensor], fused: bool) -> Tensor:
    # The functional form picks the same kernels as the class, which would first spend seconds importing the compiler.
    mean, square = torch.zeros_like(weight), torch.zeros_like(weight)
    step = torch.zeros(())
    options: dict[str, Any] = {"lr": 0.1, "weight_decay": 0.1, **ADAMW_OPTIONS}
    for update, gradient in enumerate(gradients, 1):
        # Another factor each time, since Adam would cancel a constant one.
        if fused:
            fused_adamw_kernel(([weight], [gradient], [mean], [square]), update, 1 / update, **options)
        else:
            adamw([weight], [gradient / update], [mean], [square], [], [step], **options)
    return weight
