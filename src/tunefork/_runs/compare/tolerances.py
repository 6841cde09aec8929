"""How far rounding may part two runs. docs/reference/compare.md has the measurements behind each figure."""

from dataclasses import dataclass

from tunefork._config.settings import PrecisionName


@dataclass(frozen=True)
class CurveTolerance:
    """Limits on the relative gaps between two curves."""

    point: float
    """For any one step."""
    bias: float
    """For the mean of many steps: weights rounded once shift every step alike."""
    noise: float
    """The least scatter to allow for, since a few steps cannot show their own."""
    floor: float
    """Gaps are relative to at least this: rounding does not shrink with a figure that nears zero."""


@dataclass(frozen=True)
class Tolerances:
    precision: PrecisionName
    loss: CurveTolerance
    grad_norm: CurveTolerance
    weights: float
    update_norm: float
    lr: float = 1e-9


_FINEST_FIRST = (
    Tolerances(
        "fp32",
        loss=CurveTolerance(point=1e-4, bias=1e-5, noise=2e-5, floor=0.5),
        grad_norm=CurveTolerance(point=2e-3, bias=2e-4, noise=4e-4, floor=0.1),
        weights=0.01,
        update_norm=0.001,
    ),
    Tolerances(
        "fp16",
        loss=CurveTolerance(point=5e-3, bias=1e-3, noise=2e-3, floor=0.5),
        grad_norm=CurveTolerance(point=0.05, bias=0.01, noise=0.02, floor=0.1),
        weights=0.25,
        update_norm=0.01,
    ),
    Tolerances(
        "bf16",
        loss=CurveTolerance(point=0.02, bias=3e-3, noise=5e-3, floor=0.5),
        grad_norm=CurveTolerance(point=0.15, bias=0.03, noise=0.05, floor=0.1),
        weights=0.5,
        update_norm=0.03,
    ),
)


def coarser_tolerances(a: PrecisionName, b: PrecisionName) -> Tolerances:
    return next(each for each in reversed(_FINEST_FIRST) if each.precision in (a, b))
