"""A template's special tokens and role markers: which one ends a reply, and whether a record's text spells one."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tunefork._core.errors import RefusedError
from tunefork._data.schema.records import Conversation, Document
from tunefork._data.templates.rendering import ANSWER, CLOSE, OPEN, PROBE, QUESTION, Renderer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Ending:
    stop_id: int
    text: str
    """What the template writes from the stop token on. It is taken off the reply, and `stop_id` is put there."""


class StopTokens:
    """Reads stop tokens from text that a template wrote, since a model's own list may be incomplete."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int]) -> None:
        self._declared = [token_id for token_id in (tokenizer.eos_token_id, *sorted(stop_ids)) if token_id is not None]
        self._ids = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or token_id in self._declared
        }
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def end_of_text(self) -> int:
        if not self._declared:
            raise RefusedError(
                "The model has no end-of-text token, so it cannot learn to stop. "
                "Set eos_token in its tokenizer_config.json."
            )
        return self._declared[0]

    def written_in(self, closing: str) -> Ending | None:
        """The ending in `closing`, the text that a template writes after a reply's content."""
        first = match = self._marker.search(closing)
        if first is None or match is None:
            return None
        # Of adjacent markers, those before the stop token close a part of the reply, as Cohere's END_RESPONSE does.
        while self._ids[match[0]] not in self._declared and (following := self._marker.match(closing, match.end())):
            match = following
        if self._ids[match[0]] not in self._declared and closing[match.end() :].strip():
            match = first  # Words follow, so the later markers open the next turn.
        return Ending(self._ids[match[0]], closing[match.start() :])

    def at_end_of(self, reply: str) -> Ending | None:
        matches = list(self._marker.finditer(reply))
        if not matches or reply[matches[-1].end() :].strip():
            return None
        return Ending(self._ids[matches[-1][0]], reply[matches[-1].start() :])

    def opening(self, next_turn: str) -> int:
        """The stop token for a template that writes none: the next turn's marker if the model stops there (GLM)."""
        match = self._marker.match(next_turn.lstrip())
        return self._ids[match[0]] if match and self._ids[match[0]] in self._declared else self.end_of_text()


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
