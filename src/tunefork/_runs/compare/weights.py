"""The distance between two runs' final weights, beside the distance that training moved them."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from tunefork._runs.compare.curves import Departure, relative_gap
from tunefork._runs.compare.reading import StoredRun, refusing_damage
from tunefork._runs.compare.tolerances import Tolerances


class _SavedWeights:
    """Read one tensor at a time, since two whole models need not fit in memory."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run.folder.path
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        with refusing_damage(self._run, "the model"):
            for file in sorted(run.folder.model_path.glob("*.safetensors")):
                with safe_open(file, "numpy") as shard:
                    for name in shard.keys():  # noqa: SIM118 (a shard is no dict)
                        self._note(name, file, shard.get_slice(name))
            if not self.shapes:
                raise ValueError("it holds no weights")

    def _note(self, name: str, file: Path, header: Any) -> None:
        if header.get_dtype() == "BF16":
            raise ValueError(f"{name} is stored in bf16, and a run saves fp32")
        self._files[name], self.shapes[name] = file, header.get_shape()

    def __getitem__(self, name: str) -> np.ndarray:
        with refusing_damage(self._run, "the model"), safe_open(self._files[name], "numpy") as shard:
            return shard.get_tensor(name).astype(np.float32, copy=False)


def measure_weights(a: StoredRun, b: StoredRun) -> dict[str, Any]:
    """`distance` and `gap` are None where the tensors do not match or are not finite."""
    ours, theirs = _SavedWeights(a), _SavedWeights(b)
    names = sorted(ours.shapes.keys() | theirs.shapes.keys())
    unmatched = [name for name in names if ours.shapes.get(name) != theirs.shapes.get(name)]
    norms = [run.record.update_norm for run in (a, b) if run.record.update_norm is not None]
    scale = max(norms or [_longest_likely_update(run, ours) for run in (a, b)])
    measured = {
        "unmatched": unmatched,
        "distance": None,
        "gap": None,
        "farthest": None,
        "relative_to": "update_norm" if norms else "learning_rates",
        "update_norm_gap": relative_gap(*norms) if len(norms) == 2 else None,
    }
    if unmatched:
        return measured
    with np.errstate(invalid="ignore", over="ignore"):
        squares = {name: float(np.square(ours[name] - theirs[name]).sum(dtype=np.float64)) for name in names}
    distance = math.sqrt(sum(squares.values()))
    if not math.isfinite(distance):
        return measured
    if not distance:
        return measured | {"distance": 0.0, "gap": 0.0}
    farthest = max(squares, key=squares.__getitem__)
    return measured | {"distance": distance, "gap": distance / scale if scale else None, "farthest": farthest}


def _longest_likely_update(run: StoredRun, weights: _SavedWeights) -> float:
    """Adam moves a weight by about the learning rate at most, in each step."""
    count = sum(map(math.prod, weights.shapes.values()))
    return math.sqrt(count) * sum(line.lr or 0 for line in run.steps)


def weight_departures(weights: Mapping[str, Any], tolerances: Tolerances) -> Iterator[Departure]:
    if unmatched := weights["unmatched"]:
        yield Departure(f"The runs saved other tensors: {len(unmatched):,} do not match, such as {unmatched[0]}.")
    elif weights["distance"] is None:
        yield Departure("Some final weights are not finite.")
    elif weights["gap"] is None:
        yield Departure("The final weights differ, though neither run moved them.")
    elif weights["gap"] > tolerances.weights:
        sizes = f"{weights['gap']:.2g} of the update, where {tolerances.weights:g} is allowed"
        yield Departure(f"The final weights differ by {sizes}; most of all in {weights['farthest']}.")
    # Rounding turns an Adam update far more than it stretches it, so the length is the sharper test.
    if abs(stretch := weights["update_norm_gap"] or 0) > tolerances.update_norm:
        sizes = f"a gap of {abs(stretch):.2g}, where {tolerances.update_norm:g} is allowed"
        yield Departure(f"B moved the weights {'farther' if stretch > 0 else 'less far'} than A: {sizes}.")
