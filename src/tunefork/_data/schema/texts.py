"""From rows to the records of `classify`, `embed` and `rerank`: texts with a label, and queries with documents."""

import json
import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tunefork._core.errors import RefusedError, did_you_mean
from tunefork._core.heads import Label
from tunefork._data.problems import BadRecordError, Place, kind_of, refusing_at
from tunefork._data.schema.columns import columns_option, listed, plain_name
from tunefork._data.schema.nesting import Values, fill_template, root_of, value_at
from tunefork._data.schema.reading import Reading

_FIRST = ("text", "sentence", "sentence1", "premise")
_SECOND = ("text_pair", "sentence2", "hypothesis")
_QUERY, _POSITIVE = ("query", "anchor", "question"), ("positive", "document", "passage", "answer")
_NEGATIVES = ("negatives", "negative", "hard_negatives")
# By what a method takes, each role with the columns that play it unasked. The role's own name comes first.
_NAMES = {
    "classes": {
        "text": _FIRST,
        "text_pair": _SECOND,
        "label": ("label", "labels", "category", "intent", "class", "score"),
    },
    "queries": {"query": _QUERY, "positive": _POSITIVE, "negatives": _NEGATIVES, "text": ("text", "sentence")},
    "relevance": {
        "query": (*_QUERY, *_FIRST),
        "positive": (*_POSITIVE, *_SECOND),
        "negatives": _NEGATIVES,
        "label": ("label", "score"),
    },
}
TEXT_NAMES = sorted({name for roles in _NAMES.values() for names in roles.values() for name in names})
_NO = ("0", "0.0", "false")
_NUMBERED_NEGATIVE = re.compile(r"negative[ _]?\d+")


@dataclass(frozen=True, slots=True)
class Texts:
    place: Place
    text: str
    """A classifier's text, or the query."""
    pair: str | None
    """A classifier's second text, or the query's document."""
    negatives: list[str]
    label: Label | None
    is_query: bool
    row: dict[str, Any]


def takes_with_roles(roles: Collection[str]) -> list[str]:
    """Those of `TEXT_TAKES` under which --columns can name all of these."""
    return [
        takes
        for takes, by_role in _NAMES.items()
        if all(any(plain_name(role) in usual for usual in by_role.values()) for role in roles)
    ]


class TextReader:
    """The first record of a file decides which column plays which role."""

    def __init__(self, reading: Reading) -> None:
        assert reading.texts
        self._reading, self._names = reading, _NAMES[reading.texts]
        self._columns: dict[str, list[str]] | None = None
        self.unused: dict[str, None] = {}

    @property
    def label_columns(self) -> list[str]:
        return (self._columns or {}).get("label", [])[:1]

    def record(self, place: Place, values: Values) -> Texts:
        reading = self._reading
        if self._columns is None:
            with refusing_at(place):
                self._columns = self._choose(values)
        columns = self._columns

        def value(name: str) -> Any:
            return value_at(name, values) if root_of(name, values) else None

        def text(role: str) -> str | None:
            return _text(value(columns[role][0]), columns[role][0]) if role in columns else None

        is_query = "query" in columns or (reading.texts != "classes" and "text" not in columns)
        first = (
            fill_template(reading.prompt_template, values) if reading.prompt_template else text("query") or text("text")
        )
        negatives = [each for name in columns.get("negatives", ()) for each in _texts(value(name), name)]
        has_label = "label" in columns and reading.needs_answer
        label = _label(value(columns["label"][0]), columns["label"][0]) if has_label else None
        if reading.texts == "relevance" and label is not None and not 0 <= number_in(label) <= 1:
            raise BadRecordError(f"its score is {label!r:.40}, but must be a number from 0 to 1. Scale the scores.")
        for name in self.unused if reading.texts == "queries" and reading.needs_answer else ():
            if plain_name(name) in _NAMES["relevance"]["label"] and str(values.get(name)).strip().lower() in _NO:
                raise BadRecordError(
                    f"{name!r} is {values[name]}, but every pair here counts as a match. If the column means something "
                    f"else, add {reading.option_with('unused', name)}"
                )
        pair = text("text_pair") or text("positive") if reading.needs_answer or reading.texts != "queries" else None
        return Texts(place, first or "", pair, negatives, label, is_query, dict(values))

    def _choose(self, values: Values) -> dict[str, list[str]]:
        reading, names = self._reading, [name for name in values if name not in self._reading.unused]
        columns = self._named(values)
        taken = {
            root_of(name, values) for name in (*reading.asked, *(each for own in columns.values() for each in own))
        }
        has_first = bool(reading.prompt_template or columns.keys() & {"text", "query"})
        for role, usual in self._names.items():
            found = [name for name in names if plain_name(name) in usual and name not in taken]
            if role == "negatives":
                found += [name for name in names if _NUMBERED_NEGATIVE.fullmatch(plain_name(name))]
            elif role in ("text", "query") and (has_first or "query" in columns):
                continue
            elif len(found) > 1 and role not in columns and (role != "label" or reading.needs_answer):
                ways = " or ".join(reading.option_with(role, name) for name in found)
                raise BadRecordError(f"each of {listed(found)} could be the {role}. Choose with {ways}")
            if found:
                columns.setdefault(role, found)
        self._refuse_lacking(columns, names)
        used = {root_of(name, values) for own in columns.values() for name in own} | taken
        self.unused |= dict.fromkeys(name for name in names if name not in used)
        return columns

    def _named(self, values: Values) -> dict[str, list[str]]:
        columns: dict[str, list[str]] = {}
        for name, column in self._reading.text_columns.items():
            if not (role := next((role for role, usual in self._names.items() if plain_name(name) in usual), None)):
                raise RefusedError(f"--columns has no role {name!r} here. The roles are {', '.join(self._names)}.")
            if not root_of(column, values) and (role in ("text", "query", "text_pair") or self._reading.needs_answer):
                cause = f"--columns names {column!r}, but the columns are {listed(list(values))}."
                raise BadRecordError(cause + did_you_mean(column, values))
            columns |= {role: [column]} if root_of(column, values) else {}
        return columns

    def _refuse_lacking(self, columns: dict[str, list[str]], names: Sequence[str]) -> None:
        reading = self._reading
        needed = ["text", "label"] if reading.texts == "classes" else ["query", "positive"]
        if not reading.needs_answer and reading.texts != "relevance":
            needed = [] if "query" in columns else ["text"]
        needed = [role for role in needed if not (reading.prompt_template and role in ("text", "query"))]
        if lacking := [role for role in needed if role not in columns]:
            spare = (name for name in names if [name] not in columns.values() and plain_name(name) != "id")
            guess = {role: (columns.get(role) or [next(spare, "NAME")])[0] for role in needed}
            raise BadRecordError(
                f"cannot tell the {lacking[0]} from the columns {listed(names)}. Name it, as in {columns_option(guess)}"
            )


def _text(value: object, column: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRecordError(f"{column!r} is {kind_of(value)}, but must be text.")
    if not str(value).strip():
        raise BadRecordError(f"{column!r} is empty.")
    if re.search("[\ud800-\udfff]", str(value)):
        raise BadRecordError(f"{column!r} has half of a character, a lone surrogate.")
    return str(value)


def _as_list(value: object) -> object:
    """A table's cell holds a list as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _texts(value: object, column: str) -> list[str]:
    several = listing if isinstance(listing := _as_list(value), list) else [value]
    return [_text(each, column) for each in several if each not in (None, "")]


def _label(value: object, column: str) -> Label:
    def name(each: object) -> str:
        if isinstance(each, float) and not math.isfinite(each):
            raise BadRecordError(f"{column!r} is empty.")
        if isinstance(each, bool) or (isinstance(each, float) and each.is_integer()):
            return json.dumps(each if isinstance(each, bool) else int(each))
        return unicodedata.normalize("NFC", _text(each, column)).strip()

    if not isinstance(several := _as_list(value), list):
        return name(value)
    names = list(map(name, several))
    if len(set(names)) < len(names) and set(names) <= {*_NO, "1", "1.0", "true"}:
        raise BadRecordError(f"{column!r} has a 0 or 1 for each label. List the names of the labels that apply.")
    return names


def number_in(label: Label) -> float:
    """NaN for a label that is no finite number."""
    with suppress(ValueError, TypeError):
        if math.isfinite(number := float(label)):  # type: ignore[arg-type]
            return number
    return math.nan
