"""The settings of `predict`."""

import os
from typing import Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from tunefork._config import LaunchSettings, Settings, flag
from tunefork._config.inference import CheckpointSettings, InferenceSettings, MetricSettings, ReplySettings
from tunefork._config.settings import RecordSettings
from tunefork._config.types import AbsolutePath, EndpointUrl
from tunefork._evaluation.choices import ChoiceSettings

_OF_A_LOCAL_MODEL = (
    *("revision", "base", "checkpoint", "tokenizer", "chat_template", "context_length", "max_length"),
    *("image_size", "fetch_images", "hard_negatives", *LaunchSettings.model_fields),
)


class EndpointSettings(Settings):
    """Replies from a server"""

    endpoint: EndpointUrl = None
    """Ask this OpenAI-compatible server, which knows MODEL by that name. Its key is read from OPENAI_API_KEY."""
    concurrency: int = Field(8, ge=1, le=256)
    """The most requests that wait for --endpoint at once."""
    request_timeout: float = Field(600, gt=0, le=86400)
    """Seconds of silence after which a request is sent again."""


class PredictSettings(
    EndpointSettings,
    LaunchSettings,
    InferenceSettings,
    ReplySettings,
    ChoiceSettings,
    MetricSettings,
    CheckpointSettings,
    RecordSettings,
):
    """Predictions"""

    out: AbsolutePath
    """The JSON Lines file to write. The same command goes on where it stopped."""
    overwrite: bool = False
    """Replace the predictions that --out holds, once the new ones are whole."""
    max_length: int | None = Field(None, ge=2)
    """A longer prompt gets no prediction. Default: the model's context length."""
    samples: int = Field(1, ge=1, le=1024)
    """Replies to each prompt. With several, or with --top-p, the default --temperature is 1."""
    top_p: float = Field(1, gt=0, le=1)
    """Draw each token from the likeliest ones that together hold this share of the probability."""
    keep: Literal["best", "passing", "pairs"] | None = None
    """Write training records, chosen by --metric: for sft the best reply or all that pass, or for dpo a pair."""
    hard_negatives: int | None = Field(None, ge=1, le=100)
    """With an embedding model: each query's prediction is so many other records' positives that are nearly right."""
    min_score: float | None = None
    """A reply that --keep takes as good has at least this from every metric. Default: 1 for passing, else no limit."""

    @model_validator(mode="wrap")
    @classmethod
    def _as_meant(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        settings = validate(given)
        if not isinstance(given, dict):
            return settings
        if settings.draws_at_random and "temperature" not in given:
            settings = settings.model_copy(update={"temperature": 1.0})
        # The server's name for a model must not become a path, where a file here happens to have that name.
        return settings.model_copy(update={"model": os.fspath(given["model"])}) if settings.endpoint else settings

    @property
    def draws_at_random(self) -> bool:
        return self.samples > 1 or self.top_p < 1

    @model_validator(mode="after")
    def _samples_can_be_chosen_from(self) -> Self:
        if self.draws_at_random and not self.temperature and "temperature" in self.model_fields_set:
            option = "--samples" if self.samples > 1 else "--top-p"
            raise ValueError(f"{option} has no use at --temperature 0, which gives the likeliest reply: raise it")
        if self.keep and not self.metric:
            raise ValueError("--keep chooses by a --metric: add one. With pattern:. every whole reply passes")
        if self.keep == "pairs" and self.samples < 2:
            raise ValueError("--keep pairs needs two replies to a prompt: add --samples, such as 4")
        if self.min_score is not None and not self.keep:
            raise ValueError("--min-score needs --keep")
        return self

    @model_validator(mode="after")
    def _choices_are_not_generated(self) -> Self:
        for name in ("samples", "top_p", "keep", "endpoint", *ReplySettings.model_fields) if self.choices else ():
            if getattr(self, name) != PredictSettings.model_fields[name].default:
                raise ValueError(f"{flag(name)} is for generated replies, and --choices generates none: leave one out")
        return self

    @model_validator(mode="after")
    def _options_suit_where_the_model_is(self) -> Self:
        for name in _OF_A_LOCAL_MODEL if self.endpoint else EndpointSettings.model_fields:
            if getattr(self, name) != PredictSettings.model_fields[name].default:
                cause = "is for a local model, and does not go with" if self.endpoint else "needs"
                raise ValueError(f"{flag(name)} {cause} --endpoint")
        if self.endpoint and self.tool_functions:
            raise ValueError("--endpoint runs no functions of --tools: list their schemas, with --tools FILE.json")
        return self
