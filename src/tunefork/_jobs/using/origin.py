"""Where a model came from: the run that trained it, and the model that it began as."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tunefork._config import ModelSettings, TrainSettings
from tunefork._config_reading import read_settings
from tunefork._errors import RefusedError
from tunefork._methods import METHODS
from tunefork._run_folder import CONFIG, holds_run, open_run
from tunefork._terminal import warn

if TYPE_CHECKING:
    from tunefork._models.source import ModelSource


@dataclass(frozen=True)
class Training:
    method: str
    settings: TrainSettings
    base_fingerprint: str


def training_of(model: str) -> Training | None:
    if not holds_run(Path(model)):
        return None
    info = open_run(Path(model)).info
    if (method := info.get("method")) not in METHODS:
        raise RefusedError(f"{model} was trained by {method!r}, which this tunefork lacks. Name its model/ folder.")
    settings = read_settings(METHODS[method].settings, {}, Path(model, CONFIG))
    return Training(method, settings, info["model"]["fingerprint"])


def base_name(source: "ModelSource", training: Training | None) -> str | None:
    if training:
        return training.settings.model
    return source.base if source.adapter else None


def open_base(name: str, source: "ModelSource", training: Training | None) -> "ModelSource":
    """As training began with it: with the tokenizer of the trained `source`, and quantised if that is."""
    from tunefork._jobs.provenance import model_fingerprint
    from tunefork._models.source import open_source

    base = open_source(ModelSettings(model=name, trust_remote_code=source.trust_remote_code))
    if training and model_fingerprint(base) != training.base_fingerprint:
        warn(f"{name} has changed since the run began with it. The base's figures are those of what it holds now.")
    return replace(base, tokenizer=source.tokenizer, quantize=source.quantize)
