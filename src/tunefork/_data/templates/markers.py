"""A template's special tokens and role markers: which one ends a reply, and keeping a quoted one as text."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from tunefork._core.errors import RefusedError
from tunefork._data.schema.messages import Message
from tunefork._data.schema.records import Conversation
from tunefork._data.templates.rendering import ANSWER, CLOSE, OPEN, PROBE, QUESTION, Renderer, Tools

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


# The text on each side of it is tokenised by itself. No record can hold it, and no template escapes it.
BREAK = uuid4().hex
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
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        tags = {*filter(_TAG.fullmatch, added), *_TOOL_TAGS, OPEN, CLOSE}
        self._any_tag = re.compile("|".join([_TOKEN_SHAPE.pattern, *map(re.escape, [*others, *sorted(tags)])]))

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


class Quoter:
    """Keeps a turn marker that a message quotes from becoming that token, by putting `BREAK` inside it."""

    def __init__(self, markers: Collection[str]) -> None:
        self._breaks = {marker: _break_in(marker) for marker in markers if len(marker.strip()) > 1}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._breaks, key=len, reverse=True))) or "(?!)")

    def text(self, text: str) -> str:
        return _with_breaks(text, self._places(text))

    def is_needed_for(self, record: Conversation) -> bool:
        values = [value for each in record.messages for key, value in each.items() if key != "images"]
        return any(self._pattern.search(str(each)) for each in (*values, record.tools, record.prefill))

    def conversation(self, record: Conversation) -> Conversation:
        if not self.is_needed_for(record):
            return record
        messages, tools = self.messages(record.messages, record.tools)
        return replace(record, messages=messages, tools=tools, prefill=self.text(record.prefill))

    def messages(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        return list(map(self._message, messages)), self._value(tools)

    def _message(self, message: Message) -> Message:
        quoted = {key: value if key in ("role", "images") else self._value(value) for key, value in message.items()}
        if "images" in message:
            places = self._places(message["content"])
            quoted["images"] = [
                replace(image, offset=image.offset + len(BREAK) * bisect_left(places, image.offset))
                for image in message["images"]
            ]
        return quoted

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._value(key): self._value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._value, value))
        return self.text(value) if isinstance(value, str) else value

    def _places(self, text: str) -> list[int]:
        places, start = set(), 0
        # The search goes on inside each match, since markers may overlap.
        while match := self._pattern.search(text, start):
            places.add(match.start() + self._breaks[match[0]])
            start = match.start() + 1
        return sorted(places)


def _break_in(marker: str) -> int:
    """After the first word, where a tokenizer ends a token anyway. So the parts get the ids that the whole text has."""
    word = re.search(r"[^\W\d_]+(?=[\W_])", marker.rstrip())
    return word.end() if word else len(marker) - len(marker.lstrip()) + 1


def _with_breaks(text: str, places: list[int]) -> str:
    return BREAK.join(text[start:stop] for start, stop in pairwise([0, *places, len(text)]))


def turn_markers(tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int]) -> set[str]:
    """The tokens that open or end a turn or a text. Those of a thought, a call or the user's own are none."""
    added = tokenizer.added_tokens_decoder
    markers = {added[each].content for each in (*stop_ids, tokenizer.eos_token_id) if each in added}
    if not tokenizer.chat_template:
        return markers
    render, system = Renderer(tokenizer), {"role": "system", "content": PROBE}
    written = "".join(render.attempt([*opening, QUESTION, ANSWER, QUESTION]) for opening in ([], [system]))
    # Some tokenizers also have added tokens for white space and for common words.
    tags = (token.content for token in added.values() if token.special or _TAG.fullmatch(token.content))
    markers |= {tag for tag in tags if tag in written or tag in (tokenizer.bos_token, "<|endoftext|>")}
    return markers - {OPEN, CLOSE, *_TOOL_TAGS}


def free_special_ids(tokenizer: Any) -> list[int]:
    """The special tokens that a sampled reply may use as words: neither the template's, nor those with a fixed role."""
    fixed = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
    template = str(tokenizer.chat_template)
    return [
        number
        for number, token in tokenizer.added_tokens_decoder.items()
        if token.special and token.content not in fixed and token.content not in template
        if not re.search("reserved|unused|placeholder", token.content, re.IGNORECASE)
    ]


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
