"""The settings of `eval`, `predict` and `chat`."""

import os
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from tunefork._config import flag
from tunefork._config.inference import CheckpointSettings, InferenceSettings, MetricSettings, ReplySettings
from tunefork._config.settings import PromptSettings, RecordSettings
from tunefork._config.types import AbsolutePath, ModelName, PromptTemplate, Sources, as_list, comma_separated
from tunefork._evaluation.benchmarks.settings import BenchmarkSettings
from tunefork._evaluation.choices import ChoiceSettings


class EvalSettings(
    InferenceSettings,
    BenchmarkSettings,
    ReplySettings,
    ChoiceSettings,
    MetricSettings,
    CheckpointSettings,
    RecordSettings,
):
    """Data and metrics"""

    data: Sources = Field([])
    """One or more files, folders, globs or hub data sets. Default: the records that the run held out."""
    against: Annotated[list[ModelName], BeforeValidator(as_list)] = Field([])
    """More models or runs to score on the same records, and to compare the model with."""
    report: AbsolutePath | None = None
    """Also write a page with the scores and the replies side by side, as in eval.html."""
    max_length: int | None = Field(None, ge=2)
    """Longer records are cut, and longer prompts dropped. Default: the model's context, or for a loss a run's own."""
    window: int | None = Field(None, ge=2)
    """Split plain text into windows of this many tokens. Default: as in training."""
    micro_tokens: int | None = Field(None, ge=1)
    """Tokens in one micro-batch; changes speed and memory only. Default: from the device."""
    reward_weights: Annotated[list[float] | None, BeforeValidator(comma_separated)] = None
    """What each metric is multiplied by in the result's `reward`, as in 1,0.5. Default: 1 each."""
    group_size: int = Field(1, ge=1)
    """Replies to generate for each prompt."""

    @model_validator(mode="after")
    def _generating_has_a_reward(self) -> Self:
        for name in (*ReplySettings.model_fields, "reward_weights", "group_size"):
            is_given = getattr(self, name) != EvalSettings.model_fields[name].default
            if is_given and self.choices and name != "reward_weights":
                raise ValueError(f"{flag(name)} is for generated replies, and --choices generates none: leave one out")
            if is_given and not self.metric:
                raise ValueError(f"{flag(name)} is for generated replies, which need a --metric: add one")
        if self.group_size > 1 and not self.temperature:
            raise ValueError("--group-size would repeat the likeliest reply: add a --temperature, such as 1")
        return self


def _as_names(given: object) -> object:
    several = given if isinstance(given, list | tuple) else [given]
    return None if given is None else [os.fspath(each) if isinstance(each, os.PathLike) else each for each in several]


class ChatSettings(InferenceSettings, ReplySettings, CheckpointSettings, PromptSettings):
    """Conversation"""

    prompt_template: PromptTemplate = None
    """Each message is put into its one field, as in 'Review: {text}'. Default: a run's own; '' gives none."""
    image: Annotated[list[str] | None, BeforeValidator(_as_names)] = None
    """An image's file or URL, which goes with the first message. Give it again for more."""
