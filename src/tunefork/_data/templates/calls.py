"""Reading the tool calls in a reply, given the markers that stand around and inside them.

`reply_forms.py` finds those markers in a chat template. Nothing here knows of any model family.
"""

import json
import re
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, Protocol

from tunefork._data.json_values import decode
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.messages import plain_calls
from tunefork._data.templates.arguments import allowed_types, read_literal, tool_names, typed_value
from tunefork._data.templates.rendering import PROBE, Tools

Call = dict[str, Any]
# Text as a template writes it, or a regular expression.
Marker = str | re.Pattern[str]

# In a marker's text, these stand for any tool's name and any call's id. Mistral's ids have nine characters.
ANY_NAME, ANY_ID = f"{PROBE}Name", "probe0001"

_NAME = r"""\w[^\n<>"'(){}\[\]=,]{0,99}?"""
_KEY = r"""[^\s<>"'(){}=,][^\n<>"'(){}=,]{0,99}?"""
_MARKER_TOKEN = re.compile(r"<[^\s<>]*>|\w+|\S")
_TAG = re.compile(r"<[^<>]*>|\[/?[A-Z_]+\]")


@cache
def loosely(marker: Marker) -> str:
    """A regular expression for the marker with any white space inside it, since models vary in that."""
    if not isinstance(marker, str):
        return f"(?:{marker.pattern})"
    pattern = r"\s*+".join(map(re.escape, _MARKER_TOKEN.findall(marker)))
    return pattern.replace(ANY_NAME, r"[\w.-]{1,100}").replace(ANY_ID, r"[\w.:-]{0,100}")


def _match(pattern: str, text: str, position: int) -> re.Match[str] | None:
    return re.compile(rf"\s*+(?:{pattern})").match(text, position)


def _expect(pattern: str, text: str, position: int) -> re.Match[str]:
    if not (match := _match(pattern, text, position)):
        raise BadRecordError("the call is not in the template's form.")
    return match


def _json_at(text: str, position: int) -> tuple[Any, int]:
    try:
        return decode(text, _expect("", text, position).end())
    except json.JSONDecodeError:
        raise BadRecordError("the call is not valid JSON.") from None


class CallBody(Protocol):
    """How one call's name and arguments are written."""

    @property
    def start(self) -> str:
        """A regular expression for as much as shows that a call has begun."""

    def read(self, text: str, position: int, following: str, tools: Tools) -> tuple[list[Call], int]:
        """The calls at `position`, and where they end. `following` matches what may come after a call."""


@dataclass(frozen=True)
class JsonObject:
    """`{"name": "add", "arguments": {"a": 1}}`. Other JSON is read as no call."""

    name_key: str
    arguments_key: str
    other_keys: frozenset[str]
    needs_arguments: bool
    start = r"\s*+\{"

    def read(self, text: str, position: int, following: str, tools: Tools) -> tuple[list[Call], int]:
        value, end = _json_at(text, position)
        needed = {self.name_key, self.arguments_key} if self.needs_arguments else {self.name_key}
        if not (isinstance(value, dict) and needed <= value.keys() <= {self.arguments_key, *needed, *self.other_keys}):
            return [], end
        return plain_calls([{"name": value[self.name_key], "arguments": value.get(self.arguments_key, {})}]), end


@dataclass(frozen=True)
class AnyJson:
    """A call or a list of calls, in any shape that a record may have."""

    needs_arguments: bool = False
    start = r"\s*+[{\[]"

    def read(self, text: str, position: int, following: str, tools: Tools) -> tuple[list[Call], int]:
        value, end = _json_at(text, position)
        calls = value if isinstance(value, list) else [value]
        if not all(map(self._is_call, calls)):
            return [], end
        renamed = [{"arguments" if key == "parameters" else key: each[key] for key in each} for each in calls]
        return plain_calls(renamed), end

    def _is_call(self, value: Any) -> bool:
        function = value.get("function", value) if isinstance(value, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            return False
        return not self.needs_arguments or "arguments" in function or "parameters" in function


@dataclass(frozen=True)
class NameAndJson:
    """`add[ARGS]{"a": 1}`"""

    after_name: Marker

    @property
    def start(self) -> str:
        return rf"\n*+({_NAME})\s*+{loosely(self.after_name)}\s*+(?=\{{)"

    def read(self, text: str, position: int, following: str, tools: Tools) -> tuple[list[Call], int]:
        named = _expect(self.start, text, position)
        arguments, end = _json_at(text, named.end())
        return [{"name": named[1], "arguments": arguments}], end


@dataclass(frozen=True)
class NameAndPairs:
    """A name, and then each key with its value, as in XML tags or a Python call."""

    after_name: str
    between_arguments: str
    around_string: tuple[str, str] | None
    """From a key to its string, and after the string. None where a string is a literal with escapes."""
    around_value: tuple[str, str]
    """The same for any other value."""
    without_arguments: str = ""

    @property
    def start(self) -> str:
        return rf"\n*+{_NAME}\s*+(?:{loosely(self.after_name)}|{loosely(self.without_arguments) or '<'})"

    def read(self, text: str, position: int, following: str, tools: Tools) -> tuple[list[Call], int]:
        empty = rf"{loosely(self.without_arguments)}(?=\s*+(?:{following}))"
        named = _expect(
            rf"({_NAME})(?<! )(?:(?! )\s*+{empty}|\s*+(?={self._key_behind(self.after_name)}))", text, position
        )
        arguments: dict[str, Any] = {}
        position, before = named.end(), self.after_name
        while keyed := _match(self._key_behind(before), text, position):
            if keyed[1] in arguments:
                raise BadRecordError("the call gives an argument twice.")
            allowed = allowed_types(tools, named[1], keyed[1])
            arguments[keyed[1]], position = self._value(text, keyed.end(), following, allowed)
            before = self.between_arguments
        return [{"name": named[1], "arguments": arguments}], position

    def _key_behind(self, marker: str) -> str:
        openings = "|".join(loosely(opening) for opening, _ in filter(None, (self.around_string, self.around_value)))
        return rf"{loosely(marker)}\s*+({_KEY})(?=\s*+(?:{openings}))"

    def _value(self, text: str, position: int, following: str, allowed: set[str]) -> tuple[Any, int]:
        opening, closing = self.around_value
        if self.around_string and (opened := _match(loosely(self.around_string[0]), text, position)):
            following = rf"{self._key_behind(self.between_arguments)}|{following}"
            string, end = _unescaped_string(text, opened, *self.around_string, following)
            return typed_value(string, allowed) if self.around_string[0] == opening else string, end
        quote = self.around_string[1] if self.around_string else ""
        start = _expect(loosely(opening), text, position).end()
        value, end = read_literal(text, start, quote if _TAG.fullmatch(quote) else "")
        return value, _expect(loosely(closing), text, end).end()


def _unescaped_string(text: str, opened: re.Match[str], opening: str, closing: str, following: str) -> tuple[str, int]:
    """The string may hold any marker, so it ends only at a closing marker behind which the call goes on."""
    padding, goes_on = opening[len(opening.rstrip()) :], rf"(?=\s*+(?:{following}))"
    start, closings = opened.end(), [loosely(closing)]
    if text.startswith(padding, start):
        # The model keeps to the template's white space here, so a closing marker without that is likely text.
        start, closings = start + len(padding), [re.escape(closing), *closings]
    for pattern in closings:
        if closed := re.compile(pattern + goes_on).search(text, start):
            return text[start : closed.start()], closed.end()
    raise BadRecordError("an argument is not closed.")


class FoundCalls(NamedTuple):
    start: int
    """Where the first call begins."""
    calls: list[Call]
    """Empty if the reply attempts a call that cannot be read."""
    words: str
    """The reply without its calls."""


@dataclass(frozen=True)
class CallForm:
    """Calls end a reply, so a call that words follow is a quotation. The flags below allow other places."""

    opening: Marker
    """Before a call that begins the reply."""
    after_words: Marker | None
    """Before a call that follows words. None where no call does."""
    between: Marker
    closing: str
    body: CallBody
    words_may_follow: bool = False
    """After calls that begin the reply."""
    is_anywhere: bool = False

    @property
    def is_marked(self) -> bool:
        return not isinstance(self.opening, str) or bool(re.search(r"\w", self.opening))

    def find(self, text: str, tools: Tools, begins_with_words: bool = False) -> FoundCalls | None:
        """None for a reply that is all words."""
        if not self.is_marked:
            return None if begins_with_words else self._find_unmarked(text, tools)
        closing = loosely(self.closing)
        found = self._find(text, closing or r"\Z", tools, begins_with_words)
        if found and not (found.calls and self._last_tag and found.words.endswith(self._last_tag)):
            return found
        # An argument may hold all the markers that end a call, which leaves the call's own at the end of the reply.
        return self._find(text, rf"{closing}\s*+\Z", tools, begins_with_words) or found

    def _find(self, text: str, ending: str, tools: Tools, begins_with_words: bool) -> FoundCalls | None:
        starts, calls, words, words_start, position = [], [], "", 0, 0
        first = None if begins_with_words else _match(loosely(self.opening), text, 0)
        while opened := first or self._later_opening.search(text, position):
            first = None
            try:
                own, position = self._read_calls(text, opened.end(), ending, tools)
            except BadRecordError:
                if self._is_attempt(text, opened):
                    return FoundCalls(opened.start(), [], text)
                position = opened.end()
                continue
            if self.is_anywhere or not text[position:].strip() or (self.words_may_follow and opened.start() == 0):
                starts.append(opened.start())
                calls += own
                words, words_start = words + text[words_start : opened.start()], position
        return FoundCalls(starts[0], calls, (words + text[words_start:]).strip()) if calls else None

    def _find_unmarked(self, text: str, tools: Tools) -> FoundCalls | None:
        """An answer may look like such a call. So a call is the whole reply, and names a tool that the prompt lists."""
        opened, listed = _match(rf"{loosely(self.opening)}(?={self.body.start})", text, 0), tool_names(tools)
        if not opened:
            return None
        try:
            calls, end = self._read_calls(text, opened.end(), rf"{loosely(self.closing)}\s*+\Z", tools)
        except _OtherJsonError:
            return None
        except BadRecordError:
            signs = listed or ["arguments", "parameters"]
            is_attempt = any(re.search(rf"""\b{re.escape(sign)}["'(]""", text) for sign in signs)
            return FoundCalls(0, [], text) if is_attempt else None
        is_listed = not listed or any(call["name"] in listed for call in calls)
        # Without a list of tools nothing tells a call from an answer, so the reply serves as both.
        return FoundCalls(0, calls, "" if listed else text) if is_listed and not text[end:].strip() else None

    def _read_calls(self, text: str, position: int, ending: str, tools: Tools) -> tuple[list[Call], int]:
        calls: list[Call] = []
        closing, next_call = loosely(self.closing), rf"{loosely(self.between)}(?=\s*+(?:{self.body.start}))"
        reopened = rf"{closing}\s*+{loosely(self.opening)}" if self.is_marked else "(?!)"
        while True:
            own, end = self.body.read(text, position, f"{next_call}|{ending}", tools)
            if not own:
                raise _OtherJsonError("the JSON is no call.")
            calls += own
            if not (joined := _match(f"{next_call}|{reopened}", text, end)):
                return calls, _expect(closing, text, end).end()
            position = joined.end()

    @cached_property
    def _later_opening(self) -> re.Pattern[str]:
        marker = self.after_words or ""
        is_on_new_line = isinstance(marker, str) and re.match(r"\s*\n", marker)
        return re.compile((r"(?m:^)[ \t]*+" if is_on_new_line else "") + (loosely(marker) or "(?!)"))

    @cached_property
    def _last_tag(self) -> str:
        return (_TAG.findall(self.closing) or [""])[-1]

    def _is_attempt(self, text: str, opened: re.Match[str]) -> bool:
        """Whether an opening marker that no readable call follows is a broken call, rather than words about calls."""
        opening, rest = loosely(self.opening), text[opened.end() :]
        inside, closed, after = rest.partition(self._last_tag) if self._last_tag else (rest, "", "")
        is_closed = bool(closed) and not re.search(opening, inside)
        if is_closed and after.strip() and not _match(opening, after, 0):
            return False
        begins_line = not text[: opened.start()].rpartition("\n")[2].strip()
        return bool(re.match(self.body.start, rest)) or (begins_line and (is_closed or not rest.strip()))


class _OtherJsonError(BadRecordError):
    """Valid JSON that is no call."""
