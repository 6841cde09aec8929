"""Where a model came from: the run that trained it, and the model that it began as."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunefork._config import ModelSettings, TrainSettings
from tunefork._config.reading import read_settings, read_yaml
from tunefork._config.rewards import FUNCTION_IN_FILE
from tunefork._config.settings import FUNCTION_SETTINGS
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import warn
from tunefork._objectives.methods import METHODS
from tunefork._runs.folder import CONFIG, Run, relocated, run_of_model

if TYPE_CHECKING:
    from tunefork._models.source import ModelSource


@dataclass(frozen=True)
class Training:
    method: str
    settings: TrainSettings
    model_fingerprint: str


def stored_settings(run: Run, base: str | None = None) -> dict[str, Any]:
    """The run's config.yaml, with its files where they now are. `base` is where the user says its base model is."""

    def moved(name: str) -> str:
        if match := FUNCTION_IN_FILE.fullmatch(name):
            return f"{relocated(match['file'], run)}:{match['function']}"
        return relocated(name, run)

    stored: dict[str, Any] = {"data_rules": 1} | read_yaml(run.path / CONFIG)
    for name in ("model", "base", "data", "eval_data", "chat_template", "tokenizer", "teacher", *FUNCTION_SETTINGS):
        if value := stored.get(name):
            stored[name] = list(map(moved, value)) if isinstance(value, list) else moved(value)
    if base and base != stored.get("model"):
        model = run.info["model"]
        began_with_adapter = model["fingerprint"] != model["base_fingerprint"]
        stored |= {"base": base} if began_with_adapter else {"model": base, "revision": None}
    return stored


def training_of(model: str, base: str | None = None) -> Training | None:
    if not (run := run_of_model(Path(model))):
        return None
    info = run.info
    if (method := info.get("method")) not in METHODS:
        raise RefusedError(f"{model} was trained by {method!r}, which this tunefork lacks. Upgrade it.")
    settings = read_settings(METHODS[method].settings, stored_settings(run, base))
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

    place: dict[str, Any] = {"revision": source.base_files.commit}
    if training:
        place = {"revision": training.settings.revision, "base": training.settings.base}
    base = open_model_source(ModelSettings(model=name, trust_remote_code=source.trust_remote_code, **place))
    if training and model_fingerprint(base) != training.model_fingerprint:
        warn(f"{name} has changed since the run began with it. The base's figures are those of what it holds now.")
    base = replace(base, tokenizer=source.tokenizer, quantize=source.quantize, is_legacy=source.is_legacy)
    base = replace(base, processor=source.processor)
    rows = max(source.vocabulary_size, max(rows_in_adapter(source), default=0) + 1)
    return WithNewTokens(**vars(base)) if rows > base.vocabulary_size else base
