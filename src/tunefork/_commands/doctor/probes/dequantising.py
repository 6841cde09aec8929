"""Probes of the two ways in which NF4 weights are unpacked."""

import torch

from tunefork._commands.doctor.probes.trial import Trial, on_host
from tunefork._kernels.nf4 import Packed

_MOST_ROWS = 512


def portable(trial: Trial) -> None:
    _check(trial, by_bitsandbytes=False)


def bitsandbytes(trial: Trial) -> None:
    _check(trial, by_bitsandbytes=True)


def _check(trial: Trial, by_bitsandbytes: bool) -> None:
    """Against the portable path on the host. Nothing is summed, so only the last bit may differ."""
    dtype, place = trial.precision.dtype, trial.device.torch
    for shape in ((min(trial.widths.intermediate, _MOST_ROWS), trial.widths.hidden), (7, 33)):
        packed = Packed.of(trial.random(*shape))
        expected = packed.values(dtype).float()
        found = Packed(packed.codes.to(place), packed.scales.to(place), shape).values(dtype, by_bitsandbytes)
        trial.require(found.dtype == dtype, f"the weights come out in {found.dtype}")
        gap = float((on_host(found) - expected).abs().max() / expected.abs().max())
        trial.judge(f"a weight of a {shape[0]} x {shape[1]} matrix", gap, 2 * torch.finfo(dtype).eps)
