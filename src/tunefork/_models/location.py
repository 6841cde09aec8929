"""Finding a model's files and checking that they belong together. Nothing here imports torch."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from tunefork._config import ModelSettings
from tunefork._core.errors import RefusedError, first_line
from tunefork._core.files import cached_file_digest
from tunefork._core.terminal import say
from tunefork._models.repository import Repository, open_repository
from tunefork._runs import migration
from tunefork._runs.folder import (
    MODEL_FOLDER,
    Run,
    checkpoints_of,
    earlier_models,
    holds_run,
    open_run,
    relocated,
    run_and_step,
    run_of_model,
)
from tunefork._runs.outputs import REPLACED

# Beside every model that tunefork saves: its prompt format, and for an adapter the digest of its base.
MODEL_RECORD = "tunefork.json"
# Beside an adapter that was trained on a quantised base. peft would warn of such keys in its own config.
# In an exported adapter, its base, where a server could not get that otherwise.
BASE_FOLDER = "base"
QUANTISATION_FILE = "base_quantization.json"


class UnreadableModelError(RefusedError):
    def __init__(self, problem: str, option: str = "--model") -> None:
        super().__init__(f"{problem} {option} takes a hub name, a model folder or a run's folder.")
        self.problem = problem


@dataclass(frozen=True)
class ModelLocation:
    # What holds the whole weights.
    base_files: Repository
    # An adapter on top of them, with its settings.
    adapter_files: Repository | None
    adapter_config: dict[str, Any]
    # The contents of `MODEL_RECORD`. Empty for a model that tunefork did not save.
    record: dict[str, Any]

    @property
    def files(self) -> Repository:
        """Of the model that was named."""
        return self.adapter_files or self.base_files

    @property
    def base(self) -> str:
        return self.base_files.name

    @property
    def adapter(self) -> str | None:
        return self.adapter_files.name if self.adapter_files else None

    @property
    def adapter_folder(self) -> str:
        """On this host, with the weights in it."""
        assert self.adapter_files
        with refusing_unreadable(self.adapter_files.name):
            found = map(self.adapter_files.file, ("adapter_model.safetensors", "adapter_model.bin"))
            if not (weights := next(filter(None, found), None)):
                raise OSError("it has no adapter_model.safetensors")
        return str(weights.parent)

    @property
    def commit(self) -> str | None:
        """Of the model that was named, if that is on the hub."""
        return self.files.commit

    def weight_files(self) -> list[Path]:
        """The files that hold the weights and describe them, the base's first. Files on the hub are downloaded."""
        with refusing_unreadable(self.base):
            names = ["config.json"]
            for whole in ("model.safetensors", "pytorch_model.bin"):
                shards = sorted(set(read_json(self.base_files, f"{whole}.index.json").get("weight_map", {}).values()))
                if shards or self.base_files.file(whole):
                    names += shards or [whole]
                    break
            found = [self.base_files.file(name) for name in names]
            if self.adapter_files:
                found += [self.adapter_files.file(f"adapter_{name}") for name in ("config.json", "model.safetensors")]
        return [path for path in found if path]

    def digest(self) -> str:
        """Of all the weights, with any adapter's. It is the same for a copy, on the hub or in a folder."""
        return digest_of_files(self.weight_files())

    def base_digest(self) -> str:
        return digest_of_files(path for path in self.weight_files() if not path.name.startswith("adapter_"))


def digest_of_files(paths: Iterable[Path]) -> str:
    return hashlib.sha256("".join(map(cached_file_digest, paths)).encode()).hexdigest()


def locate_model(settings: ModelSettings) -> ModelLocation:
    """Every command finds its models here, so none can run an adapter on another base than it was trained on."""
    name = _model_folder_of_run(settings.model)
    with refusing_unreadable(name):
        files = open_repository(name, settings.revision)
        if settings.revision and not files.commit:
            raise RefusedError(f"--revision is for a model on the hub, and {settings.model} is a folder.")
        adapter_config, record = read_json(files, "adapter_config.json"), read_json(files, MODEL_RECORD)
        run = run_of_model(Path(name))
        if not (record and migration.is_current(record, Path(name))) and run:
            record = migration.model_record_of(run.info)
    if adapter_config:
        location = ModelLocation(open_base_of(name, adapter_config, settings.base), files, adapter_config, record)
        return _on_its_own_base(location, settings.model)
    if settings.base and not run:
        raise RefusedError(f"--base is for a run or an adapter, and {name} holds all its weights.")
    return ModelLocation(files, None, {}, record)


def _on_its_own_base(location: ModelLocation, name: str) -> ModelLocation:
    trained_on, base = location.record.get("base_digest"), location.base_files
    # A commit cannot change, and its weights need not be downloaded to see that.
    if not trained_on or (base.commit and base.commit == location.adapter_config.get("revision")):
        return location
    # If the base is a run that has been extended since, it has kept the model that this adapter needs.
    for candidate in (base, *(Repository(str(path)) for path in earlier_models(Path(base.name)))):
        if (found := replace(location, base_files=candidate)).base_digest() == trained_on:
            return found
    raise RefusedError(
        f"{base.name} is not the base model that {name} was trained on: its weights or its config have changed. "
        "Put the original back, or say where it is with --base."
    )


def open_base_of(adapter: str, adapter_config: dict[str, Any], given: str | None = None) -> Repository:
    """The `given` one, or the one that the adapter names, which may have moved along with the adapter or its run."""
    name, revision = adapter_config.get("base_model_name_or_path") or "", adapter_config.get("revision")
    if given and given != name:
        name, revision = _model_folder_of_run(given), None
    elif Path(name).name == BASE_FOLDER and Path(adapter, BASE_FOLDER, "config.json").is_file():
        name = str(Path(adapter, BASE_FOLDER).absolute())
    elif run := run_of_model(Path(adapter)):
        name = relocated(name, run)
    if not given and (not name or (Path(name).is_absolute() and not Path(name).exists())):
        raise RefusedError(f"The base model of {adapter} is not at {name!r}. Say where it is with --base.")
    with refusing_unreadable(name):
        return open_repository(name, revision)


@contextmanager
def refusing_unreadable(name: str) -> Iterator[None]:
    """Turn the ways in which transformers reports a missing or broken model into a refusal."""
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise RefusedError(f"{name} runs its own Python code. If you trust it, pass --trust-remote-code.") from None
        raise UnreadableModelError(f"Cannot load the model {name}: {first_line(error).rstrip('.')}.") from None


def _model_folder_of_run(name: str) -> str:
    run, step = run_and_step(Path(name))
    if step is not None:
        raise RefusedError(f"{name} is a checkpoint. Resume its run, or train on from its `tunefork export`.")
    if run != Path(name):
        raise RefusedError(f"{name} is a sweep. Name one of its runs, such as the best: {run}")
    if not holds_run(run):
        return name
    folder = Path(name, MODEL_FOLDER)
    if not folder.is_dir():
        ways = ["Resume it", *["use its --checkpoint last"] * bool(checkpoints_of(Run(run)))]
        ways += [f"use the run that it is to replace, {old}"] if holds_run(old := run / REPLACED) else []
        raise RefusedError(f"The run in {name} did not finish, so it has no model. {', or '.join(ways)}.")
    if open_run(run).info.get("extension"):
        say(f"The extension of {name} has not finished, so this is its model from before. See --checkpoint.")
    return str(folder)


def read_json(files: Repository, filename: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    path = files.file(filename)
    return json.loads(path.read_bytes()) if path else {}
