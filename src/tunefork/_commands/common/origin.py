"""Where a model came from: the run that trained it, and the model that it began as."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tunefork._config import ModelSettings, TrainSettings
from tunefork._config.reading import read_settings
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import warn
from tunefork._objectives.methods import METHODS
from tunefork._runs.folder import CONFIG, run_of_model

if TYPE_CHECKING:
    from tunefork._models.source import ModelSource


@dataclass(frozen=True)
class Training:
    method: str
    settings: TrainSettings
    model_fingerprint: str


def training_of(model: str) -> Training | None:
    if not (run := run_of_model(Path(model))):
        return None
    info = run.info
    if (method := info.get("method")) not in METHODS:
        raise RefusedError(f"{model} was trained by {method!r}, which this tunefork lacks. Upgrade it.")
    settings = read_settings(METHODS[method].settings, {}, run.path / CONFIG)
    return Training(method, settings, info["model"]["fingerprint"])


def base_name(source: "ModelSource", training: Training | None) -> str | None:
    if training:
        return training.settings.model
    return source.base if source.adapter else None


def open_base(name: str, source: "ModelSource", training: Training | None) -> "ModelSource":
    """As training began with it: with the tokenizer of the trained `source`, and quantised if that is."""
    from tunefork._commands.common.provenance import model_fingerprint
    from tunefork._models.adapters.tokens import WithNewTokens, rows_in_adapter
    from tunefork._models.source import open_model_source

    base = open_model_source(ModelSettings(model=name, trust_remote_code=source.trust_remote_code))
    if training and model_fingerprint(base) != training.model_fingerprint:
        warn(f"{name} has changed since the run began with it. The base's figures are those of what it holds now.")
    base = replace(base, tokenizer=source.tokenizer, quantize=source.quantize, is_legacy=source.is_legacy)
    rows = max(source.vocabulary_size, max(rows_in_adapter(source), default=0) + 1)
    return WithNewTokens(**vars(base)) if rows > base.vocabulary_size else base
