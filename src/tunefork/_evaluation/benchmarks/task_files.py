"""Finding the files of the named tasks, and reading them without importing any code that they name."""

import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lm_eval.api.metrics  # noqa: F401 (it fills the registry)
import yaml
from lm_eval.api.registry import METRIC_REGISTRY
from lm_eval.tasks import TaskManager

from tunefork._core.errors import RefusedError, did_you_mean
from tunefork._core.phases import phase

_RUNS_GENERATED_CODE = re.compile(rb"\bcode_eval\b|HF_ALLOW_CODE_EVAL")
GENERATED_CODE = "runs code that the model writes"
Config = dict[str, Any]


class _UnknownTaskError(RefusedError):
    pass


@dataclass(frozen=True)
class _Function:
    """A `!function`. Its module's file is absent where that is an installed library."""

    file: Path


class TaskFiles:
    def __init__(self, names: Sequence[str]) -> None:
        self.paths: set[Path] = set()
        # By a task's name, what it does that the user must allow.
        self.risks: dict[str, str] = {}
        names = list(dict.fromkeys(names))
        files = {name: Path(name).expanduser().resolve() for name in names if name.endswith((".yaml", ".yml"))}
        configs = {name: self._read(path) for name, path in files.items()}
        groups = {name: config["group"] for name, config in configs.items() if "group" in config}
        # A group names its members, so their files are looked for beside its own.
        folders = sorted({files[name].parent for name in groups})
        # The harness's own tasks are thousands of files, so they are read only if a name needs them.
        for with_built_in in (True,) if len(files) < len(names) else (False, True):
            with phase("listing the benchmarks"):
                self.manager = TaskManager(include_path=folders, include_defaults=with_built_in)
            try:
                for name in names:
                    self._visit(configs.get(name, name), {}, ())
                break
            except _UnknownTaskError:
                if with_built_in:
                    raise
        for name, group in groups.items():
            if getattr(self.manager.task_index.get(group), "yaml_path", None) != files[name]:
                raise RefusedError(f"The group in {name} needs a name that no other file has, and the suffix .yaml.")
        # What the manager loads.
        self.specs = [groups.get(name) or str(files.get(name, name)) for name in names]

    def _visit(self, member: str | Config, inherited: Config, within: tuple[str, ...]) -> None:
        """Follows the harness: a group's settings, and those beside a member's name, replace the member's own."""
        index = self.manager.task_index
        own = {} if isinstance(member, str) else member
        name = member if isinstance(member, str) else own.get("group") or own.get("task")
        if not isinstance(name, str):
            raise RefusedError("A benchmark's file needs a name under `task` or `group`.")
        if name in within:
            raise RefusedError(f"The benchmark group {name} contains itself.")
        # A file that the user names stands for itself, whatever else has its name.
        entry = index.get(name) if within or not own else None
        if entry and not entry.yaml_path:  # A tag.
            for tagged in sorted(entry.tags):
                self._visit(tagged, inherited | own, (*within, name))
            return
        stored = self._read(entry.yaml_path) if entry else {}
        config = stored | inherited | own
        if "group" in (stored or own) and "class" not in config:
            passed = {key: value for key, value in config.items() if key not in ("task", "group")}
            for each in members if isinstance(members := (stored or own).get("task"), list) else []:
                self._visit(each, passed, (*within, name))
        elif entry or not (within or isinstance(member, str)) or config.keys() & {"dataset_path", "custom_dataset"}:
            self._note_task(name, config, stored)
        else:
            raise _UnknownTaskError(
                f"lm-evaluation-harness has no task or group {name}.{did_you_mean(name, index)} "
                "`lm-eval ls tasks` lists them, and a task of your own is a .yaml file."
            )

    def _note_task(self, name: str, config: Config, stored: Config) -> None:
        # The harness imports a function even where a group replaces it.
        modules = {each.file for each in _leaves([config, stored]) if isinstance(each, _Function)}
        modules = {each for each in modules if each.is_file()}
        self.paths |= modules | _data_files(config)
        metrics = [] if config.get("process_results") else config.get("metric_list") or []
        if config.get("unsafe_code", False) is not False or any(
            _RUNS_GENERATED_CODE.search(each.read_bytes()) for each in modules
        ):
            self.risks[name] = GENERATED_CODE
        elif remote := [each["metric"] for each in metrics if _is_from_hub(each)]:
            self.risks[name] = f"downloads and runs the code of the metric {remote[0]}"

    def _read(self, path: Path, within: tuple[Path, ...] = ()) -> Config:
        class Loader(yaml.SafeLoader):
            pass

        def function(_loader: Loader, node: yaml.Node) -> _Function:
            return _Function(path.parent / f"{str(node.value).rpartition('.')[0].replace('.', '/')}.py")

        if path in within:
            raise RefusedError(f"The benchmark's file {path} includes itself.")
        Loader.add_constructor("!function", function)
        try:
            config = yaml.load(path.read_bytes(), Loader)
        except (OSError, yaml.YAMLError) as error:
            raise RefusedError(f"Cannot read the benchmark's file {path}: {' '.join(str(error).split())}") from None
        if not isinstance(config, dict):
            raise RefusedError(f"{path} is no task of lm-evaluation-harness, since it holds no settings by name.")
        self.paths.add(path)
        merged: Config = {}
        for included in _leaves(config.pop("include", [])):
            merged |= self._read((path.parent / str(included)).resolve(), (*within, path))
        return merged | config


def _is_from_hub(metric: object) -> bool:
    """The harness asks the `evaluate` library for any metric that it does not know."""
    if not isinstance(metric, dict) or not isinstance(name := metric.get("metric"), str):
        return False
    return metric.get("hf_evaluate") is True or name not in METRIC_REGISTRY


def _data_files(config: Config) -> set[Path]:
    """As in the harness, a relative path starts at the working directory."""
    options = config.get("dataset_kwargs")
    options = options if isinstance(options, dict) else {}
    own = Path(str(config.get("dataset_path"))).expanduser()
    folder = Path(own if own.is_dir() else "", options.get("data_dir") or "")
    if patterns := [str(folder / str(each)) for each in _leaves(options.get("data_files") or [])]:
        found = [Path(match) for each in patterns for match in (each, *glob.glob(each, recursive=True))]  # noqa: PTH207
    else:
        found = list(folder.rglob("*")) if own.is_dir() or options.get("data_dir") else []
    return {each.resolve() for each in found if each.is_file()}


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value
