"""What tells records apart: their words and images, whatever the tokenizer and the method."""

import unicodedata
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from tunefork._data.schema.messages import SYSTEM_ROLES, Message
from tunefork._data.schema.records import Document, Pair, Prompt, Record, sides_of
from tunefork._data.store import short_digest

# Characters. A longer system message may hold the document that is asked about, and so tells prompts apart.
_INSTRUCTION = 200


class Wording(NamedTuple):
    """A record's texts, one for each message. A document is its own prompt."""

    opening: list[str]
    """Before the first reply, without a short system message."""
    prompt: list[str]
    """Before the last reply, without a short system message."""
    context: list[str]
    """All that is before the last reply."""
    answers: list[str]
    image_ids: list[int]

    def key(self, texts: Iterable[str]) -> int:
        words = "\0".join("".join(unicodedata.normalize("NFC", text).casefold().split()) for text in texts)
        return short_digest(f"{self.image_ids}{words}".encode(errors="replace"))

    def keys(self) -> tuple[int, int, int]:
        """See `KEYS`."""
        prompt, whole = self.key(self.prompt), [*self.context, *self.answers]
        return (
            prompt if self.opening == self.prompt else self.key(self.opening),
            prompt,
            prompt if whole == self.prompt else self.key(whole),
        )

    @property
    def image_key(self) -> int:
        """32 bits, and 0 without images."""
        return self.key(()) >> 32 if self.image_ids else 0


def wording_of(record: Record, image_ids: list[int]) -> Wording:
    side = sides_of(record)[0][0]
    if isinstance(side, Document):
        return Wording([side.text], [side.text], [side.text], [], image_ids)
    if isinstance(record, Prompt):
        end, answers = len(side.messages), [record.answer or ""]
    else:
        end = side.replies[0 if isinstance(record, Pair) else -1] if side.replies else len(side.messages)
        answers = [text for each, _ in sides_of(record) for text in _said(getattr(each, "messages", [])[end:])]
    prompt = [
        each for each in side.messages[:end] if each["role"] not in SYSTEM_ROLES or len(each["content"]) > _INSTRUCTION
    ]
    opening = takewhile(lambda each: each["role"] != "assistant", prompt)
    return Wording(_said(opening), _said(prompt), _said(side.messages[:end]), answers, image_ids)


def _said(messages: Iterable[Message]) -> list[str]:
    return [each["content"] + str(each.get("tool_calls") or "") for each in messages]
