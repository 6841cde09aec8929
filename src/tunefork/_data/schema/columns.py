"""The roles that columns can play, the shapes of record that they make up, and choosing which column plays which."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from tunefork._core.errors import RefusedError, did_you_mean
from tunefork._data.problems import BadRecordError

# Each name is both a column that is recognised unasked and a role that --columns takes.
NAMES_OF_ROLE = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer"),
    "text": ("text",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "label": ("label",),
}
ROLE_OF_NAME = {name: role for role, names in NAMES_OF_ROLE.items() for name in names}
# These play their role only in a record that has no other column for it.
ROLE_OF_RARER_NAME = {"problem": "prompt", "solution": "completion", "margin": "margin"}
KNOWN_NAMES = frozenset(ROLE_OF_NAME | ROLE_OF_RARER_NAME)
TEMPLATE_ARGS = "chat_template_kwargs"
_MEDIA_ENDINGS = ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files", "_base64", "_bytes", "_data")
IMAGE_NAMES = frozenset(kind + ending for kind in ("image", "img", "photo", "picture") for ending in _MEDIA_ENDINGS)
MEDIA = IMAGE_NAMES | {kind + ending for kind in ("audio", "video") for ending in _MEDIA_ENDINGS}
IMAGE_ROLES = ("images", "image")
_NUMBERED = re.compile(r"([a-z_]+?)[ _-]?(\d+)([a-z_]*)")
# The entries of --columns that are no roles. They settle what is in doubt in one file, and do not pass to another.
FILE_OPTIONS = ("unused", "verbatim", "sheet")
CONTEXT_ROLES = ("input", "system", "history", "tools")


@dataclass(frozen=True)
class Shape:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def roles(self) -> tuple[str, ...]:
        return self.required + self.optional


MESSAGES = Shape(("messages",), ("system", "tools", "label"))
PROMPT_COMPLETION = Shape(("prompt", "completion"), (*CONTEXT_ROLES, "label"))
TEXT = Shape(("text",))
PAIR = Shape(("chosen", "rejected"), ("prompt", "messages", *CONTEXT_ROLES, "margin"))
# Only where none of the others fits.
PROMPT = Shape(("prompt",), CONTEXT_ROLES)
SHAPES = (MESSAGES, PROMPT_COMPLETION, TEXT, PAIR)


@dataclass(frozen=True)
class Layout:
    """How to read the records that have one set of columns."""

    shape: Shape
    columns: dict[str, str]
    """The column of each role, spelled as in the record."""
    is_instruction: bool
    """The prompt is a bare instruction, not text that the completion continues."""
    named_context: dict[str, str]
    """The columns of input, system, history and tools that --columns names."""
    unread_label: str | None
    """A label column that --columns has set aside."""
    unknown_column: str | None
    """It may hold what the record lacks: the prompt of a pair, or the reply to a prompt."""
    answer_beside_messages: str | None
    has_prefills: bool
    """A last message of the assistant in the prompt is the start of the reply."""

    @property
    def contents(self) -> str:
        if "label" in self.columns:
            return "labelled replies"
        return {TEXT: "documents", PAIR: "pairs", PROMPT: "prompts"}.get(self.shape, "conversations")


def plain_name(name: str) -> str:
    return name.strip().lower()


def columns_option(columns: Mapping[str, str]) -> str:
    return "--columns " + shlex.quote(",".join(f"{role}={column.strip()}" for role, column in columns.items()))


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in names[:20])
    return (shown or "none") + (", ..." if len(names) > 20 else "")


def image_names_in(file: Path) -> frozenset[str]:
    """The columns that hold images. A folder of them lists its files in metadata.csv or metadata.jsonl."""
    return IMAGE_NAMES | ({"file_name", "file_names"} if file.name.startswith("metadata.") else set())


@lru_cache(1024)
def image_number(name: str) -> int | None:
    """For a name such as `image_2` or `img2_path`."""
    match = _NUMBERED.fullmatch(plain_name(name))
    return int(match[2]) if match and match[1] + match[3] in IMAGE_NAMES else None


# No role reads these, and training as if they were absent would teach something other than what the file means.
_MEANINGFUL = ("weight", "documents", "image", "images", "reasoning_content")
_JUDGING_ROLES = ("chosen", "rejected", "label")
_LAYOUTS_KEPT = 1000


class ColumnChooser:
    """Holds the first record's shape, and fits every later record to it."""

    def __init__(self, asked: Mapping[str, str] | None, as_prompts: bool = False) -> None:
        self.as_prompts = as_prompts
        self._asked = _roles_asked_for(asked or {})
        self._asked_as_instruction = "instruction" in map(plain_name, asked or {})
        self._layouts: dict[tuple[str, ...], Layout] = {}

    def layout(self, names: tuple[str, ...]) -> Layout:
        layout = self._layouts.get(names) or self._choose(names)
        if len(self._layouts) < _LAYOUTS_KEPT:
            self._layouts[names] = layout
        return layout

    def _choose(self, names: tuple[str, ...]) -> Layout:
        candidates = self._candidates(names)
        if self._layouts:
            shape = self._shape_of_first(names, candidates)
        else:
            self._refuse_absent(names)
            shape = self._recognise(names, candidates)
        unread_label = None
        if "label" not in self._asked and {"messages", "completion"} & set(self._asked):
            unread_label = candidates.pop("label", [None])[0]
        if shape is PAIR and {"prompt", "messages"} <= set(candidates):
            # Beside a prompt, `messages` is a copy of the chosen side.
            del candidates["prompt" if "messages" in self._asked else "messages"]
        for role in shape.roles:
            if len(candidates.get(role, ())) > 1:
                lines = [_option(shape, {**candidates, role: [name]}, role) for name in candidates[role]]
                raise BadRecordError(
                    f"each of {listed(candidates[role])} could be the {role}. Choose with {' or '.join(lines)}"
                )
        roles_left_out = {*_JUDGING_ROLES, *(CONTEXT_ROLES if shape is MESSAGES else ())} - set(shape.roles)
        if shape is PROMPT:
            roles_left_out = set()  # A reward is given them.
        meaningful = {*_MEANINGFUL, *(name for role in roles_left_out for name in NAMES_OF_ROLE[role])}
        meaningful |= MEDIA
        if not self._asked and (unread := [name for name in names if plain_name(name) in meaningful]):
            media = " Video and audio cannot be trained." if plain_name(unread[0]) in MEDIA - IMAGE_NAMES else ""
            raise BadRecordError(
                f"{listed(unread)} may change what the record means, and would not be read.{media} "
                f"To train without it, add {_option(shape, candidates)}"
            )
        columns = {role: candidates[role][0] for role in shape.roles if role in candidates}
        is_instruction = self._asked_as_instruction or plain_name(columns.get("prompt", "")) == "instruction"
        named_context = {role: columns[role] for role in CONTEXT_ROLES if role in self._asked and role in columns}
        unknown = (name for name in names if name not in columns.values() and plain_name(name) != "id")
        if "label" in columns and self._layouts and "label" not in next(iter(self._layouts.values())).columns:
            raise BadRecordError(
                f"it has {columns['label']!r}, which the first record lacks. "
                f"To train without it, add {_option(shape, candidates)}"
            )
        return Layout(
            shape,
            columns,
            is_instruction or "input" in columns,
            named_context,
            unread_label,
            unknown_column=None if "chosen" in self._asked else next(unknown, None),
            answer_beside_messages=candidates.get("completion", [None])[0] if shape is MESSAGES else None,
            has_prefills=ROLE_OF_NAME.get(plain_name(columns.get("prompt", ""))) != "messages",
        )

    def _candidates(self, names: Sequence[str]) -> dict[str, list[str]]:
        candidates: dict[str, list[str]] = {}
        for role, column in self._asked.items():
            if matches := [column] if column in names else [n for n in names if plain_name(n) == plain_name(column)]:
                candidates[role] = matches
        taken = {name for matches in candidates.values() for name in matches}
        for name in names:
            usual_role = ROLE_OF_NAME.get(plain_name(name))
            if usual_role and usual_role not in self._asked and name not in taken:
                candidates.setdefault(usual_role, []).append(name)
        self._add_rarer_names([name for name in names if name not in taken], candidates)
        return candidates

    def _add_rarer_names(self, names: Sequence[str], candidates: dict[str, list[str]]) -> None:
        def add(role: str) -> None:
            if found := [name for name in names if ROLE_OF_RARER_NAME.get(plain_name(name)) == role]:
                candidates.setdefault(role, []).extend(found)

        if "chosen" in candidates and "margin" not in self._asked:
            add("margin")
        if candidates.keys() & {"messages", "text"}:
            return
        if is_problem := "prompt" not in candidates:
            add("prompt")
        # Beside a problem, `answer` is the short one that a reward wants. Which of the two to train is the user's call.
        is_open = "completion" not in candidates or (is_problem and not self.as_prompts)
        if is_open and "prompt" in candidates and "chosen" not in candidates and "completion" not in self._asked:
            add("completion")

    def _refuse_absent(self, names: Sequence[str]) -> None:
        for column in self._asked.values():
            if plain_name(column) not in map(plain_name, names):
                raise BadRecordError(
                    f"--columns names {column!r}, but the columns are {listed(names)}.{did_you_mean(column, names)}"
                )

    def _recognise(self, names: Sequence[str], candidates: Mapping[str, list[str]]) -> Shape:
        shapes = [
            shape for shape in SHAPES if set(shape.required) <= set(candidates) and set(self._asked) <= set(shape.roles)
        ]
        if PAIR in shapes:
            return PAIR
        if not shapes and "prompt" in candidates and set(self._asked) <= set(PROMPT.roles):
            return PROMPT
        if len(shapes) > 1:
            lines = " or ".join(_option(shape, candidates) for shape in shapes)
            raise BadRecordError(f"the columns {listed(names)} can be read in several ways. Choose with {lines}")
        # Beside a prompt or a completion, `text` is more likely the other half than a document; and a completion
        # beside `messages` is more likely their reply.
        is_doubtful = not self._asked and (
            (shapes == [TEXT] and len(candidates) > 1)
            or (shapes == [MESSAGES] and "completion" in candidates and not self.as_prompts)
        )
        if (not shapes or is_doubtful) and self.as_prompts:
            raise BadRecordError(
                f"cannot tell the prompt from the columns {listed(names)}. "
                f"Name it, as in {_guess(PROMPT, names, candidates)}"
            )
        if not shapes or is_doubtful:
            otherwise = _option(shapes[0], candidates) if shapes else "--columns messages=NAME or --columns text=NAME"
            raise BadRecordError(
                f"cannot tell what to train from the columns {listed(names)}. "
                f"Say which is which, as in {_guess(PROMPT_COMPLETION, names, candidates)} or {otherwise}"
            )
        return shapes[0]

    def _shape_of_first(self, names: Sequence[str], candidates: Mapping[str, list[str]]) -> Shape:
        first_names, first = next(iter(self._layouts.items()))
        lacking = set(first.columns) - set(candidates) - {"margin"}
        new = set(map(plain_name, names)) - set(map(plain_name, first_names))
        # An optional column may be left out, but beside a new, unknown one it was probably misspelled.
        needed = {*first.shape.required, "label"}
        if lacking & needed or (lacking and new - set(ROLE_OF_NAME)):
            raise BadRecordError(
                f"it lacks {listed(sorted(first.columns[role] for role in lacking))}: its columns are "
                f"{listed(names)}, and the first record's are {listed(first_names)}."
            )
        if not self._asked and (unread := new & set(ROLE_OF_NAME)):
            unread = {name for name in unread if ROLE_OF_NAME[name] not in set(first.shape.roles) - {"label"}}
            if unread:
                raise BadRecordError(
                    f"it has {listed(sorted(unread))}, which the first record lacks and which would not be read. "
                    f"To train without it, add {_option(first.shape, candidates)}"
                )
        return first.shape


def _roles_asked_for(asked: Mapping[str, str]) -> dict[str, str]:
    roles: dict[str, str] = {}
    for name, column in asked.items():
        role = (ROLE_OF_NAME | ROLE_OF_RARER_NAME).get(plain_name(name))
        if role is None:
            known = ", ".join([*NAMES_OF_ROLE, "margin", "images", *FILE_OPTIONS])
            raise RefusedError(f"--columns has no role {name!r}. Write role=column, with one of the roles {known}.")
        if role in roles:
            raise RefusedError(f"--columns gives the {role} twice: as {roles[role]!r} and as {column!r}.")
        roles[role] = column
    if not any(set(roles) <= set(shape.roles) for shape in SHAPES):
        raise RefusedError(
            f"--columns cannot combine the roles {', '.join(roles)}. "
            "Give messages, or prompt and completion, or chosen and rejected, or text."
        )
    return roles


def _option(shape: Shape, candidates: Mapping[str, list[str]], *also: str) -> str:
    """The --columns option that reads the candidates in this shape."""
    roles = dict.fromkeys((*shape.required, *also))
    return columns_option({role: candidates[role][0] for role in roles})


def _guess(shape: Shape, names: Sequence[str], candidates: Mapping[str, list[str]]) -> str:
    known = {role: candidates[role] for role in PROMPT_COMPLETION.required if role in candidates}
    unlikely = ("id", "system", "history", "tools", "rejected")
    spare = (name for name in names if [name] not in known.values() and plain_name(name) not in unlikely)
    guess = {role: known.get(role) or [next(spare, "NAME")] for role in PROMPT_COMPLETION.required}
    return _option(shape, guess)
