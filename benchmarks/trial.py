"""One timed training run, and the test that two of them did the same work."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from benchmarks.process import Child

# The relative gap between two losses that rounding explains, after Adam has magnified it for some steps.
LOSS_TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 2e-2}


@dataclass(frozen=True)
class Trial:
    steps: list[dict[str, Any]] = field(default_factory=list)
    """The `train` lines of metrics.jsonl, which TRL's side writes under the same names."""
    process_seconds: float = 0
    peak_memory_bytes: int | None = None
    failure: str | None = None
    """Why the run did not reach its end."""
    disagreement: str | None = None
    """How it differs from tunefork's run."""

    @classmethod
    def read(cls, child: Child, metrics: Path, device_type: str) -> Self:
        if child.failure:
            return cls(process_seconds=child.seconds, failure=child.failure)
        steps = [line for line in map(json.loads, metrics.read_text().splitlines()) if line["split"] == "train"]
        if device_type == "cpu":
            return cls(steps, child.seconds, child.peak_resident_bytes)
        return cls(steps, child.seconds, max(step.get("peak_memory_bytes") or 0 for step in steps) or None)

    @property
    def seconds(self) -> float:
        return sum(self.each("seconds"))

    @property
    def problem(self) -> str | None:
        return self.failure or self.disagreement

    def each(self, name: str) -> list[Any]:
        return [step[name] for step in self.steps]

    def checked_against(self, reference: Self, precision: str) -> Self:
        return self if self.failure else replace(self, disagreement=_disagreement(self, reference, precision))


def _disagreement(trial: Trial, reference: Trial, precision: str) -> str | None:
    tokens, expected_tokens = trial.each("trained_tokens"), reference.each("trained_tokens")
    if tokens != expected_tokens:
        return f"trained {tokens} tokens, tunefork {expected_tokens}"
    for step, (loss, expected) in enumerate(zip(trial.each("loss"), reference.each("loss"), strict=True), 1):
        if not math.isclose(loss, expected, rel_tol=LOSS_TOLERANCE[precision]):
            return f"loss {loss:.6f} at step {step}, tunefork {expected:.6f}"
    return None
