"""What the keywords of TRL, axolotl and LLaMA-Factory are here. The table is `peers.toml`."""

import re
import tomllib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any


@dataclass(frozen=True)
class Keyword:
    """A row of the table. It has one of `setting`, `needless` and `unsupported`, the last two being reasons."""

    # Parted by spaces. A name may be a glob, and covers the keys that are nested under it.
    names: str
    setting: str = ""
    needless: str = ""
    unsupported: str = ""
    # Where the row holds; empty is everywhere.
    peer: str = ""
    methods: str = ""
    # Our value for each of theirs, where they differ. Any other is unsupported.
    values: Mapping[str, Any] = field(default_factory=dict)
    # Values that ask for nothing.
    off: Sequence[Any] = ()
    # Why a needless key is unsupported with any value but those.
    otherwise: str = ""
    # `migrate` has code for it, since its value does not carry over by itself.
    by_code: bool = False
    for_lora: bool = False
    # How to use the setting, and how it is written in Python where that takes an object.
    note: str = ""
    python: str = ""
    # What a migrated run does differently all the same.
    caution: str = ""

    def covers(self, name: str) -> bool:
        # A setting takes a value whole, so a key under its name is another matter.
        suffixes = ("",) if self.setting else ("", ".*")
        return any(fnmatchcase(name, own + suffix) for own in self.names.split() for suffix in suffixes)


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(files("tunefork._config").joinpath("peers.toml").read_text(encoding="utf-8"))


@cache
def keywords() -> list[Keyword]:
    return [Keyword(**row) for row in _table()["keywords"]]


def find_keyword(name: str, peer: str, method: str) -> Keyword | None:
    rows = (row for row in keywords() if row.covers(name) and row.peer in ("", peer))
    return next((row for row in rows if not row.methods or method in row.methods.split()), None)


def peer_defaults(peer: str, part: str) -> dict[str, Any]:
    return dict(_table()["defaults"][peer].get(part, {}))


def peer_notes(peer: str, method: str) -> list[str]:
    return [row["text"] for row in _table()["notes"] if row["peer"] == peer and method in row["methods"].split()]


def spelled(text: str, spell: Callable[[str], str] = str) -> str:
    """A text of the table, with our settings written as flags or as keywords."""
    return re.sub(r"\{(\w+)\}", lambda match: spell(match[1]), text)


def answer_keyword(name: str, known: Collection[str], spell: Callable[[str], str], in_python: bool) -> str:
    """What to say of a peer's keyword to a command with the `known` settings; empty if the table has nothing."""
    # A nested key's row also answers for its parent, as in special_tokens.
    rows = [row for row in keywords() if row.covers(name) or f"{name}.*" in row.names.split()]
    row = next((row for row in rows if _suits(row, known)), None)
    if row is None:
        methods = dict.fromkeys(method for row in rows for method in row.methods.split())
        return f" It belongs to {' and '.join(methods)}, not to this method." if methods and "lr" in known else ""
    if row.setting in known:
        meant = row.python if in_python and row.python else spell(row.setting)
        return f" Did you mean {meant}? {row.note}".rstrip()
    if row.needless:
        return f" Leave it out: {spelled(row.needless, spell)}."
    return f" It is not supported: {spelled(row.unsupported, spell)}." if row.unsupported else ""


# A setting that tells each method from the others. What has none of them is sft, or does not train.
_MARKS = {"dpo": "simpo_margin", "kto": "good_weight", "reward": "centering", "grpo": "advantage", "ppo": "gamma"}


def _suits(row: Keyword, known: Collection[str]) -> bool:
    if "lr" not in known:
        # The table's reasons speak of training.
        return row.setting in known
    methods = {method for method, mark in _MARKS.items() if mark in known} or {"sft"}
    return not row.methods or not methods.isdisjoint(row.methods.split())
