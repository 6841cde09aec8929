"""One timed training run, and the tests that two of them did the same work."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from benchmarks.process import Child

# The relative gap between two losses that rounding explains, after Adam has magnified it for some steps.
LOSS_TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 2e-2}
# The relative gap between two runs' completion tokens that chance explains.
ROLLOUT_MARGIN = 0.15


@dataclass(frozen=True)
class Trial:
    steps: list[dict[str, Any]] = field(default_factory=list)
    """The `train` lines of metrics.jsonl, which TRL's side writes under the same names."""
    process_seconds: float = 0
    start_seconds: float = 0
    """From the command to the first step's start, and the little that passes between steps."""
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
        # Both sides last write the file as their last step ends.
        start = metrics.stat().st_mtime - sum(step["seconds"] for step in steps) - child.started_at
        allocated = max(step.get("peak_memory_bytes") or 0 for step in steps) or None
        return cls(steps, child.seconds, start, child.peak_resident_bytes if device_type == "cpu" else allocated)

    @property
    def seconds(self) -> float:
        return sum(self.each("seconds"))

    @property
    def trained_tokens(self) -> int:
        return sum(self.each("trained_tokens"))

    @property
    def problem(self) -> str | None:
        return self.failure or self.disagreement

    def each(self, name: str) -> list[Any]:
        return [step[name] for step in self.steps]


def loss_disagreement(trial: Trial, reference: Trial, precision: str, slack: float) -> str | None:
    tokens, expected_tokens = trial.each("trained_tokens"), reference.each("trained_tokens")
    if tokens != expected_tokens:
        return f"trained {tokens} tokens, tunefork {expected_tokens}"
    for step, (loss, expected) in enumerate(zip(trial.each("loss"), reference.each("loss"), strict=True), 1):
        if not math.isclose(loss, expected, rel_tol=LOSS_TOLERANCE[precision], abs_tol=slack):
            return f"loss {loss:.6f} at step {step}, tunefork {expected:.6f}"
    return None


def rollout_disagreement(trial: Trial, reference: Trial, has_tools: bool = False) -> str | None:
    """Each side draws its own completions, so only the prompts can be equal. Tools add their results to those."""
    prompts, expected = ([step["tokens"] - step["trained_tokens"] for step in run.steps] for run in (trial, reference))
    if prompts != expected and not has_tools:
        return f"trained after {prompts} prompt tokens, tunefork {expected}"
    if not math.isclose(trial.trained_tokens, reference.trained_tokens, rel_tol=ROLLOUT_MARGIN):
        return f"trained {trial.trained_tokens} completion tokens, tunefork {reference.trained_tokens}"
    return None
