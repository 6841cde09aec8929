"""The settings of `eval --benchmark`."""

import os
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from tunefork._config import Settings, flag
from tunefork._config.types import as_list


def _as_names(given: object) -> object:
    if not isinstance(names := as_list(given), list | tuple):
        return names
    return [os.fspath(each) if isinstance(each, os.PathLike) else each for each in names]


class BenchmarkSettings(Settings):
    """Benchmarks"""

    benchmark: Annotated[list[str] | None, BeforeValidator(_as_names)] = None
    """Tasks or groups of lm-evaluation-harness, by name or YAML file."""
    benchmark_shots: int | None = Field(None, ge=0)
    """Solved examples before each question. Default: the task's own."""
    benchmark_limit: int | None = Field(None, ge=1)
    """Use only this many documents of each task, from its start."""
    benchmark_length: int | None = Field(None, ge=2)
    """The most tokens that the model reads at once. Default: its context length."""
    benchmark_chat: bool = False
    """Put the prompts into the chat template, with a turn for each shot."""
    benchmark_runs_code: bool = False
    """Let a task run generated code, or a metric's code from the hub, with no sandbox."""

    @model_validator(mode="after")
    def _options_have_a_benchmark(self) -> Self:
        for name, field in BenchmarkSettings.model_fields.items():
            if name != "benchmark" and not self.benchmark and getattr(self, name) != field.default:
                raise ValueError(f"{flag(name)} needs a --benchmark: add one")
        return self
