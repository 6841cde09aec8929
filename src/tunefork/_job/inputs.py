"""`Inputs`: everything that a job reads, each with its location and a digest of its content.

`resume`, a continued `sweep` and a continued `predict` compare them, and the output guard protects their files.
"""

import ast
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from tunefork._config import Settings, flag
from tunefork._config.rewards import IN_THIS_PROCESS, code_file, is_schema_file, rubric_file
from tunefork._config.settings import named_functions
from tunefork._core.files import file_digest, json_digest
from tunefork._data.sources import DataSource
from tunefork._models.location import digest_of_files, refusing_unreadable
from tunefork._runs.folder import relocated, run_of_model
from tunefork._runs.outputs import read_listing

if TYPE_CHECKING:
    from tunefork._models.source import ModelSource

# `base` is the `weights` without any adapter. An `origin` is not read: a model was made from it.
Kind = Literal["weights", "base", "tokenizer", "template", "records", "images", "schemas", "code", "rubric", "origin"]
_MODEL_NAMES = {"model": "base model", "teacher": "teacher", "judge": "judge"}


class Input(BaseModel):
    model_config = ConfigDict(frozen=True)

    setting: str
    kind: Kind
    # A path, a glob or a name on the hub.
    location: str
    digest: str | None = None
    # Without a digest: the files are known to be older than the job that read them.
    is_untouched: bool = False
    # The files that the location expands to.
    files: tuple[Path, ...] = ()

    def __str__(self) -> str:
        model = f"{_MODEL_NAMES.get(self.setting, 'reward model')} {self.location}"
        descriptions = {
            "tokenizer": f"The tokenizer, chat template or generation config of the {model}",
            "template": f"The chat template {self.location}",
            "records": f"The {'held-out ' * (self.setting == 'eval_data')}data in {self.location}",
            "images": f"An image of {self.location}",
            "schemas": f"A name, an argument or a description in --tools {self.location}",
            "rubric": f"The rubric {self.location}",
            "code": f"The code of {flag(self.setting)} {self.location}",
        }
        return descriptions.get(self.kind, f"The {model}")


@dataclass(frozen=True)
class Inputs:
    items: Sequence[Input] = ()

    @classmethod
    def from_json(cls, stored: Iterable[Mapping[str, Any]]) -> Self:
        return cls([Input.model_validate(each) for each in stored])

    def to_json(self) -> list[dict[str, Any]]:
        return [each.model_dump(mode="json", exclude_defaults=True) for each in self.items]

    def paths(self) -> set[Path]:
        """What no output may replace."""
        locations = (Path(each.location) for each in self.items)
        # `os.path.exists` takes any text, such as a name that is too long for a path.
        return {*filter(os.path.exists, locations), *(file for each in self.items for file in each.files)}

    def of(self, setting: str, kind: Kind) -> list[Input]:
        return [each for each in self.items if (each.setting, each.kind) == (setting, kind)]

    def changed_since(self, earlier: "Inputs") -> list[Input]:
        """The inputs whose content differs. Moving a file is no change, and what has no digest is not compared."""
        changed = []
        for setting, kind in dict.fromkeys((each.setting, each.kind) for each in self.items):
            now, before = self.of(setting, kind), earlier.of(setting, kind)
            digests = [each.digest for each in before]
            if before and all(digests) and digests != [each.digest for each in now]:
                changed += [each for each in now if each.digest not in digests] or now[:1]
        return changed

    def are_proven_same(self, earlier: "Inputs", kinds: Collection[Kind]) -> bool:
        """Unlike `changed_since`, this is false for an input of which too little was recorded."""

        def is_same(now: Input) -> bool:
            before = earlier.of(now.setting, now.kind)
            return any(
                each.digest == now.digest or (each.is_untouched and each.location == now.location) for each in before
            )

        return all(is_same(each) for each in self.items if each.kind in kinds)


def of_model(setting: str, name: str, source: "ModelSource", tokenizer: str | None = None) -> Iterator[Input]:
    """Weights on the hub are downloaded."""
    yield Input(setting=setting, kind="weights", location=name, digest=source.digest())
    yield Input(setting=setting, kind="base", location=source.base, digest=source.base_digest())
    files = tuple(source.tokenizer_files)
    yield Input(
        setting=setting, kind="tokenizer", location=tokenizer or name, digest=digest_of_files(files), files=files
    )
    yield from (
        Input(setting=setting, kind="origin", location=str(path))
        for path in origins_of([source.files.name, source.base])
    )


def of_served_model(setting: str, name: str) -> Input:
    """Of a model on a server, only the name can be known. The server may move."""
    return Input(setting=setting, kind="weights", location=name, digest=json_digest(name))


def of_records(setting: str, source: DataSource) -> Input:
    files = tuple(source.paths)
    return Input(setting=setting, kind="records", location=source.name, digest=source.fingerprint(), files=files)


def of_named_files(settings: Settings, schemas: list[dict[str, Any]] | None) -> Iterator[Input]:
    """The chat template, the user's functions and rubrics, and the `schemas` of --tools."""
    if template := getattr(settings, "chat_template", None):
        yield Input(setting="chat_template", kind="template", location=str(template), digest=file_digest(template))
    for setting, name in named_functions(settings):
        if name.startswith(IN_THIS_PROCESS):  # Such a name holds a digest of the function's code.
            yield Input(setting=setting, kind="code", location=name, digest=name.split(":")[1])
        elif rubric := rubric_file(name):
            yield Input(setting=setting, kind="rubric", location=str(rubric), digest=file_digest(rubric))
        elif (file := code_file(name)) and file.is_file():
            modules = _with_imported_neighbours(file, file.parent, {})
            digest = json_digest(list(modules.values()))
            yield Input(setting=setting, kind="code", location=name, digest=digest, files=tuple(modules))
    if schemas and (names := getattr(settings, "tools", None)):
        files = tuple(map(Path, filter(is_schema_file, names)))
        yield Input(
            setting="tools", kind="schemas", location=", ".join(names), digest=json_digest(schemas), files=files
        )


def _with_imported_neighbours(file: Path, root: Path, found: dict[Path, str]) -> dict[Path, str]:
    """The code of a module, and of the modules and packages under `root` that it imports.

    Comments are left out, and so is the block under a main guard, where a script starts its runs.
    """
    try:
        module = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # A module that is imported only on a path that never runs may be broken.
        return found | {file: file_digest(file)}
    module.body = [
        node for node in module.body if not (isinstance(node, ast.If) and "__name__" in ast.unparse(node.test))
    ]
    found[file] = ast.unparse(module)
    for node in ast.walk(module):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            start = file.parents[min(level, len(file.parents)) - 1] if level else root
            for names in (f"{package}.{alias.name}".lstrip(".").split(".") for alias in node.names):
                for path in (start.joinpath(*names[:depth]) for depth in range(1, len(names) + 1)):
                    for neighbour in (path.with_suffix(".py"), path / "__init__.py"):
                        if neighbour.is_file() and neighbour not in found:
                            found = _with_imported_neighbours(neighbour, root, found)
    return found


def origins_of(models: Iterable[str]) -> list[Path]:
    """The folders of these models, and the local files and folders that they were made from, at any depth."""
    found: dict[Path, None] = {}
    waiting = [(name, True) for name in models]
    while waiting:
        name, is_model = waiting.pop()
        if not os.path.exists(name) or (path := Path(name).resolve()) in found:  # noqa: PTH110 (it takes any text)
            continue
        found[path] = None
        if not is_model:
            continue
        if run := run_of_model(path):
            found |= dict.fromkeys([run.path, run.model_path])
            for each in Inputs.from_json(run.info["inputs"]).items:
                location = str(code_file(each.location) or each.location)
                waiting.append((relocated(location, run), each.kind in ("weights", "base")))
                waiting += [(relocated(str(file), run), False) for file in each.files]
        elif listing := read_listing(path):
            waiting += [(os.path.normpath(path / origin), False) for origin in listing.made_from]
        if (adapter := path / "adapter_config.json").is_file():
            with refusing_unreadable(name):
                waiting.append((json.loads(adapter.read_bytes()).get("base_model_name_or_path") or "", True))
    return list(found)
