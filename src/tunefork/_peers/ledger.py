"""The account of a migration: each key of the peer's config ends as translated, needless or unsupported."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunefork._core.errors import RefusedError

# Keys under these mean what they mean at the top.
_SECTIONS = ("trl.", "model_init_kwargs.")
# Mappings that are one value.
_WHOLE = ("chat_template_kwargs",)
_MAX_DEPTH = 8


@dataclass
class Ledger:
    peer: str
    method: str = "sft"
    # The config's values by dotted key, as in datasets.0.path.
    values: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    # The settings that each key went into.
    translated: dict[str, list[str]] = field(default_factory=dict)
    needless: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    # The settings that some key had a part in, even one that is partly unsupported. The others are defaults.
    asked: set[str] = field(default_factory=set)
    # What the run will do differently, though no key is at fault.
    notes: list[str] = field(default_factory=list)

    def read(self, config: Mapping[str, Any], prefix: str = "") -> None:
        for key, value in config.items():
            self.values.update(_leaves(f"{prefix}{key}", value))

    def open_keys(self, prefix: str = "") -> list[str]:
        settled = self.translated.keys() | self.needless.keys() | self.unsupported.keys()
        return [key for key in self.values if key.startswith(prefix) and key not in settled]

    def keys(self, *names: str) -> list[str]:
        """The keys that give one of these `names` a value, in the order of the names."""
        given = [key for key, value in self.values.items() if value is not None]
        return [key for name in names for key in given if name_of(key) == name]

    def get(self, *names: str, default: Any = None) -> Any:
        return next((self.values[key] for key in self.keys(*names)), default)

    def translate(self, setting: str, value: Any, *names: str) -> None:
        self.settings[setting] = value
        self.credit(setting, *names)

    def credit(self, setting: str, *names: str) -> None:
        for key in self.keys(*names):
            self.asked.add(setting)
            if key not in self.needless and key not in self.unsupported:
                self.translated[key] = list(dict.fromkeys([*self.translated.get(key, []), setting]))

    def waive(self, reason: str, *names: str) -> None:
        self._settle(self.needless, reason, names)

    def reject(self, reason: str, *names: str) -> None:
        self._settle(self.unsupported, reason, names)

    def withdraw(self, setting: str, reason: str, is_needless: bool = False) -> None:
        """Takes a setting back, and with it the keys that it came from."""
        if setting not in self.settings:
            return
        del self.settings[setting]
        keys = [key for key, settings in self.translated.items() if setting in settings]
        for key in keys:
            del self.translated[key]
            (self.needless if is_needless else self.unsupported)[key] = reason
        if not keys and not is_needless:
            self.notes.append(f"The default for {setting} cannot be followed: {reason}")

    def count(self, *names: str, default: int) -> int:
        value = self.get(*names, default=default)
        if str(value).isdecimal() and int(value) > 0:
            return int(value)
        self.reject("it is not a whole number above 0", *names)
        return default

    def _settle(self, verdicts: dict[str, str], reason: str, names: tuple[str, ...]) -> None:
        for key in self.keys(*names):
            self.translated.pop(key, None)
            if key not in self.needless and key not in self.unsupported:
                verdicts[key] = reason


def name_of(key: str) -> str:
    return next((key.removeprefix(section) for section in _SECTIONS if key.startswith(section)), key)


def words(value: Any) -> list[str]:
    """The peers write a list as a list, as one word, or with commas."""
    parts = value if isinstance(value, list) else [] if value is None else str(value).split(",")
    return [str(part).strip() for part in parts if str(part).strip()]


def _leaves(key: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > _MAX_DEPTH:
        raise RefusedError(f"{key.partition('.')[0]} nests over {_MAX_DEPTH} levels deep, which no trainer reads.")
    if isinstance(value, list) and any(isinstance(each, dict | list) for each in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value and name_of(key) not in _WHOLE:
        for name, each in value.items():
            yield from _leaves(f"{key}.{name}", each, depth + 1)
    elif isinstance(value, str) and re.fullmatch(r"\d+[eE]-\d+", value):
        # YAML takes 2e-5 for text.
        yield key, float(value)
    else:
        yield key, value
