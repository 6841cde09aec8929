"""The roles that columns can play, and the shapes of record that they make up."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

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
    is_legacy: bool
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
