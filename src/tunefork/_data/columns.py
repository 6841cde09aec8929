"""Which column plays which role."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunefork._data.problems import BadRecordError
from tunefork._errors import RefusedError, did_you_mean

# Each name is both a column that is recognised unasked and a role that --columns takes.
_NAMES_OF_ROLE = {
    "messages": ("messages",),
    "prompt": ("prompt", "instruction", "question"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer"),
    "text": ("text",),
    "system": ("system",),
    "history": ("history",),
    "tools": ("tools",),
}
_ROLE_OF_NAME = {name: role for role, names in _NAMES_OF_ROLE.items() for name in names}

# No role reads these, and training as if they were absent would teach something other than what the file means.
_MEANINGFUL = ("label", "weight", "functions", "documents", "image", "images", "chat_template_kwargs")


@dataclass(frozen=True)
class Shape:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def roles(self) -> tuple[str, ...]:
        return self.required + self.optional


MESSAGES = Shape(("messages",), ("system", "tools"))
PROMPT_COMPLETION = Shape(("prompt", "completion"), ("input", "system", "history", "tools"))
TEXT = Shape(("text",))
_SHAPES = (MESSAGES, PROMPT_COMPLETION, TEXT)


@dataclass(frozen=True)
class Layout:
    """How to read the records that have one set of columns."""

    shape: Shape
    columns: dict[str, str]
    """The column of each role, spelled as in the record."""
    is_instruction: bool
    """The prompt is a bare instruction, not text that the completion continues."""


def plain_name(name: str) -> str:
    return name.strip().lower()


class ColumnChooser:
    """Holds the first record's shape, and fits every later record to it."""

    def __init__(self, asked: Mapping[str, str] | None) -> None:
        self._asked = _roles_asked_for(asked or {})
        self._asked_as_instruction = "instruction" in map(plain_name, asked or {})
        self._layouts: dict[tuple[str, ...], Layout] = {}

    def layout(self, names: tuple[str, ...]) -> Layout:
        if names not in self._layouts:
            self._layouts[names] = self._choose(names)
        return self._layouts[names]

    def _choose(self, names: tuple[str, ...]) -> Layout:
        candidates = self._candidates(names)
        if self._layouts:
            shape = self._shape_of_first(names, candidates)
        else:
            self._refuse_absent(names)
            shape = self._recognise(names, candidates)
        for role in shape.roles:
            if len(candidates.get(role, ())) > 1:
                lines = [_option(shape, {**candidates, role: [name]}, role) for name in candidates[role]]
                raise BadRecordError(
                    f"each of {_listed(candidates[role])} could be the {role}. Choose with {' or '.join(lines)}"
                )
        if not self._asked and (unread := [name for name in names if plain_name(name) in _MEANINGFUL]):
            raise BadRecordError(
                f"{_listed(unread)} may change what the record means, and would not be read. "
                f"To train without it, add {_option(shape, candidates)}"
            )
        columns = {role: candidates[role][0] for role in shape.roles if role in candidates}
        is_instruction = self._asked_as_instruction or plain_name(columns.get("prompt", "")) == "instruction"
        return Layout(shape, columns, is_instruction or "input" in columns)

    def _candidates(self, names: Sequence[str]) -> dict[str, list[str]]:
        candidates: dict[str, list[str]] = {}
        for role, column in self._asked.items():
            if matches := [column] if column in names else [n for n in names if plain_name(n) == plain_name(column)]:
                candidates[role] = matches
        taken = {name for matches in candidates.values() for name in matches}
        for name in names:
            usual_role = _ROLE_OF_NAME.get(plain_name(name))
            if usual_role and usual_role not in self._asked and name not in taken:
                candidates.setdefault(usual_role, []).append(name)
        return candidates

    def _refuse_absent(self, names: Sequence[str]) -> None:
        for column in self._asked.values():
            if plain_name(column) not in map(plain_name, names):
                raise BadRecordError(
                    f"--columns names {column!r}, but the columns are {_listed(names)}.{did_you_mean(column, names)}"
                )

    def _recognise(self, names: Sequence[str], candidates: Mapping[str, list[str]]) -> Shape:
        shapes = [
            shape
            for shape in _SHAPES
            if set(shape.required) <= set(candidates) and set(self._asked) <= set(shape.roles)
        ]
        if len(shapes) > 1:
            lines = " or ".join(_option(shape, candidates) for shape in shapes)
            raise BadRecordError(f"the columns {_listed(names)} can be read in several ways. Choose with {lines}")
        # Beside a prompt or a completion, `text` is more likely the other half than a document; and a completion
        # beside `messages` is more likely their reply.
        is_doubtful = not self._asked and (
            (shapes == [TEXT] and len(candidates) > 1) or (shapes == [MESSAGES] and "completion" in candidates)
        )
        if not shapes or is_doubtful:
            otherwise = _option(shapes[0], candidates) if shapes else "--columns messages=NAME or --columns text=NAME"
            raise BadRecordError(
                f"cannot tell what to train from the columns {_listed(names)}. "
                f"Say which is which, as in {_guess(names, candidates)} or {otherwise}"
            )
        return shapes[0]

    def _shape_of_first(self, names: Sequence[str], candidates: Mapping[str, list[str]]) -> Shape:
        first_names, first = next(iter(self._layouts.items()))
        lacking = set(first.columns) - set(candidates)
        new = set(map(plain_name, names)) - set(map(plain_name, first_names))
        # An optional column may be left out, but beside a new, unknown one it was probably misspelled.
        if lacking & set(first.shape.required) or (lacking and new - set(_ROLE_OF_NAME)):
            raise BadRecordError(
                f"it lacks {_listed(sorted(first.columns[role] for role in lacking))}: its columns are "
                f"{_listed(names)}, and the first record's are {_listed(first_names)}."
            )
        if not self._asked and (unread := new & set(_ROLE_OF_NAME)):
            unread = {name for name in unread if _ROLE_OF_NAME[name] not in first.shape.roles}
            if unread:
                raise BadRecordError(
                    f"it has {_listed(sorted(unread))}, which the first record lacks and which would not be read. "
                    f"To train without it, add {_option(first.shape, candidates)}"
                )
        return first.shape


def _roles_asked_for(asked: Mapping[str, str]) -> dict[str, str]:
    roles: dict[str, str] = {}
    for name, column in asked.items():
        role = _ROLE_OF_NAME.get(plain_name(name))
        if role is None:
            raise RefusedError(
                f"--columns has no role {name!r}. Write role=column, with one of the roles {', '.join(_NAMES_OF_ROLE)}."
            )
        if role in roles:
            raise RefusedError(f"--columns gives the {role} twice: as {roles[role]!r} and as {column!r}.")
        roles[role] = column
    if not any(set(roles) <= set(shape.roles) for shape in _SHAPES):
        raise RefusedError(
            f"--columns cannot combine the roles {', '.join(roles)}. Give messages, or prompt and completion, or text."
        )
    return roles


def _option(shape: Shape, candidates: Mapping[str, list[str]], *also: str) -> str:
    """The --columns option, ready for a shell, that reads the candidates in this shape."""
    roles = dict.fromkeys((*shape.required, *also))
    return "--columns " + shlex.quote(",".join(f"{role}={candidates[role][0].strip()}" for role in roles))


def _guess(names: Sequence[str], candidates: Mapping[str, list[str]]) -> str:
    known = {role: candidates[role] for role in PROMPT_COMPLETION.required if role in candidates}
    unlikely = ("id", "system", "history", "tools")
    spare = (name for name in names if [name] not in known.values() and plain_name(name) not in unlikely)
    guess = {role: known.get(role) or [next(spare, "NAME")] for role in PROMPT_COMPLETION.required}
    return _option(PROMPT_COMPLETION, guess)


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in names[:20])
    return (shown or "none") + (", ..." if len(names) > 20 else "")
