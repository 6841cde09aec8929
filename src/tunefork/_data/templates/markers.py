"""Finds text in a record that looks like a special token or a role marker. It never decides the mask."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tunefork._data.schema.records import Conversation, Document
from tunefork._data.templates.reasoning import CLOSE, OPEN
from tunefork._data.templates.rendering import ANSWER, PROBE, QUESTION, Renderer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BARS = "[|\N{FULLWIDTH VERTICAL LINE}]"
_TOKEN_SHAPE = re.compile(rf"<{_BARS}[^\s<>]{{1,60}}{_BARS}>")
_TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_TAG = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]")


class Markers:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        spellings = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        if tokenizer.chat_template:
            spellings.update(_role_markers(Renderer(tokenizer)))
        # A think block is a proper part of a reply.
        spellings -= {OPEN, CLOSE}
        others = sorted(text for text in spellings if text.strip() and not _TOKEN_SHAPE.fullmatch(text))
        self._pattern = re.compile("|".join([_TOKEN_SHAPE.pattern, *map(re.escape, others)]))
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        tags = {*filter(_TAG.fullmatch, added), *_TOOL_TAGS, OPEN, CLOSE}
        self._any_tag = re.compile("|".join([self._pattern.pattern, *map(re.escape, sorted(tags))]))

    def broken_up(self, text: str) -> str:
        """With a space inside each marker, and each tag of a call, a result or a thought."""
        pieces, start = [], 0
        # The search goes on inside each match, since markers may overlap.
        while match := self._any_tag.search(text, start):
            first = match.end() - len(match[0].lstrip())
            is_single = len(match[0].strip()) == 1
            pieces += [text[start:first], "\N{REPLACEMENT CHARACTER}" if is_single else f"{text[first]} "]
            start = first + 1
        return "".join(pieces) + text[start:]

    def found_in(self, record: Document | Conversation) -> bool:
        if isinstance(record, Document):
            return bool(self._pattern.search(record.text))
        values = [value for each in record.messages for key, value in each.items() if key not in ("role", "images")]
        return any(
            self._pattern.search(
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            )
            for value in (*values, record.tools or "")
        )


def spelled_out_markers(tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    """The template's markers that have the shape of a special token, and are none."""
    text = Renderer(tokenizer).attempt([QUESTION, ANSWER, QUESTION], ask=True)
    known = tokenizer.get_vocab()
    return [marker for marker in dict.fromkeys(_TOKEN_SHAPE.findall(text)) if marker not in known]


def _role_markers(render: Renderer) -> Iterator[str]:
    """The tags between one message's words and the next's, or all that stands there if it has no tags."""
    text = render.attempt([QUESTION, ANSWER, QUESTION], ask=True)
    for between in re.split(f"{PROBE}(?:Question|Answer)", text)[1:-1]:
        yield from _TAG.findall(between) or [between.strip()]
