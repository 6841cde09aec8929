"""Whether a column or a key that nothing reads can be left out without changing what its record means."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from tunefork._data.problems import BadRecordError
from tunefork._data.schema.columns import MESSAGES, PAIR, ROLE_OF_NAME, Layout, listed, plain_name
from tunefork._data.schema.images import looks_like_images
from tunefork._data.schema.messages import REASONING_KEYS, Message
from tunefork._data.schema.reading import Reading
from tunefork._data.schema.records import Conversation, Document, Record, sides_of

# A name that ends in one of these describes a record, and is no part of it.
_METADATA = re.compile(
    r"(id|idx|index|uid|uuid|guid|hash|sha|key|no|number|unnamed|url|uri|link|path|file|filename|title|name"
    r"|source|src|origin|dataset|corpus|subset|split|set|dump|version|licen[cs]e|provenance|repo|site|app"
    r"|author|annotator|creator|reviewer|owner|by|model|generator|date|time|timestamp|year|at|created|updated"
    r"|categor(y|ie)|subcategor(y|ie)|topic|subject|domain|genre|group|section|tag|keyword|type|kind|task|skill"
    r"|ext|extension|format|lang|language|locale|country|level|difficulty|quality|grade|rank|rating|score|count|length|status"
    r"|meta|metadata|note|comment|remark|embedding|vector)s?"
)
# A question cannot be answered without these, however short they are.
_PROMPT_PARTS = re.compile(
    r".*\b(choice|option|candidate|ending|alternative|distractor|passage|paragraph|article)s?\b.*"
    r"|(answer |op)?[a-e]|documents?|story"
)
_REPLY_PARTS = re.compile(
    r"\b(answer|solution|completion|response|output|explanation|rationale|reasoning|co ?t|reference|truth)s?\b"
)
_NUMBERED_CHOICE = re.compile(r"(answer|ans|sol)[ _]?\d", re.IGNORECASE)
_COUNT_OR_FLAG = re.compile(r"(n|num|is|has) .*")
# These describe a record, unless they hold prose: a source to translate, or a clinical note.
_MAY_BE_PROSE = re.compile(r"source|src|.+ (note|comment|remark)s?")
_SENTENCE = re.compile(r"(\S+\s+){3,}\S*[.?!…]\s*|.*[。\uff1f\uff01]\s*", re.DOTALL)
# A text with one of these alone beside it is data for a classifier.
_LABELS_OF_TEXT = ("category", "topic", "intent", "rating", "stars")
_CLASSES = ("target", "labels", "class", "sentiment")
_VERDICTS = re.compile(r"(is )?(correct|good|desirable|accepted|approved|preferred)|kto tag")
# What a chat API records beside a message, a part of one or a tool call.
_API_KEYS = frozenset(
    ("tool_call_id", "finish_reason", "stop_reason", "logprobs", "usage", "annotations", "cache_control", "detail")
)
_LONGEST_TAG, _LONGEST_UNSPACED_WORD, _LONGEST_BY_CHANCE = 100, 8, 3
# A number, a price, a date, a time or a flag.
_FIGURE = re.compile(
    r"(?=.*\d)([-+\d\s.,:/%$€£()]|(?<=\d)[TZe]|\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b|[AP]M\b)+"
    r"|true|false",
    re.IGNORECASE,
)
_CODE = re.compile(r"\S*[\d_/]\S*", re.ASCII)

LABELS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable", "correct"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad", "undesirable", "incorrect"), False),
}


@lru_cache(1024)
def _words(name: str) -> str:
    """`sourceURL_2` gives `source url`."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


@lru_cache(1024)
def is_metadata(name: str) -> bool:
    words = _words(name).split()
    return bool(words and (_METADATA.fullmatch(words[-1]) or words[0] in ("meta", "metadata")))


def label_of(value: object) -> bool | None:
    return LABELS.get(str(value).strip().lower())


def is_bad_verdict(name: str, value: object) -> bool:
    """Whether a column such as `is_correct` marks the reply as bad."""
    return bool(_VERDICTS.fullmatch(_words(name))) and label_of(value) is False


def refuse_unread_columns(
    record: Record, unread: Mapping[str, Any], layout: Layout, reading: Reading, as_prompts: bool
) -> None:
    """For a record whose columns the user has not named."""
    if verdict := next((name for name in unread if is_bad_verdict(name, unread[name]) and not as_prompts), None):
        raise BadRecordError(
            f"{verdict!r} marks the reply as bad, and would not be read. For kto, add "
            f"{reading.option_with('label', verdict)}, or to train it anyway, {reading.option_with('unused', verdict)}"
        )
    needed = [name for name, value in unread.items() if _is_needed(name, value, record, layout, reading, as_prompts)]
    if isinstance(record, Document) and not reading.passes_columns_on and len(unread) == 1:
        needed = needed or [name for name in unread if _words(name) in _LABELS_OF_TEXT]
    if needed:
        to_read, to_leave = _way_to_read(needed, record, layout, reading), reading.option_with("unused", *needed)
        raise BadRecordError(
            f"{listed(needed)} may be part of the record, and would not be read. {to_read}To go without, add {to_leave}"
        )


def _is_needed(name: str, value: Any, record: Record, layout: Layout, reading: Reading, as_prompts: bool) -> bool:
    words = _words(name)
    is_prose = _MAY_BE_PROSE.fullmatch(words) and isinstance(value, str) and _SENTENCE.fullmatch(value[-_LONGEST_TAG:])
    if is_metadata(name) and (not is_prose or is_metadata(words.rpartition(" ")[0])):
        return False
    if _COUNT_OR_FLAG.fullmatch(words) and _is_tag(value, may_be_word=False):
        return False
    if _PROMPT_PARTS.fullmatch(words) or _NUMBERED_CHOICE.fullmatch(name):
        return not _repeats(value, _texts_of(record, with_replies=False))
    if reading.passes_columns_on:
        return False
    # A model that samples, or that learns from a pair, has no use for a further reply.
    if (as_prompts or layout.shape is PAIR) and _REPLY_PARTS.search(words):
        return False
    if _restates_question(name, record):
        return False
    if isinstance(value, dict):
        return any(_is_needed(str(key), item, record, layout, reading, as_prompts) for key, item in value.items())
    if isinstance(record, Document):  # Even one word, or an extract, may be the reply that is meant.
        is_tag = words not in _CLASSES and _is_tag(value, may_be_word=False)
        return not (is_tag or _squeezed("".join(_leaves(value))) in ("", _squeezed(record.text)))
    return not (_is_tag(value, may_be_word=True) or _repeats(value, _texts_of(record, with_replies=True)))


def _restates_question(name: str, record: Record) -> bool:
    """Chat data often has its first question, or a pair its chosen side, once more in a column of its own."""
    messages = getattr(sides_of(record)[0][0], "messages", ())
    is_asked = any(message["role"] == "user" for message in messages)
    return is_asked and ROLE_OF_NAME.get(plain_name(name)) in ("prompt", "messages")


def _is_tag(value: Any, may_be_word: bool) -> bool:
    """Whether it holds only numbers, flags, dates and codes, or is one word."""
    if isinstance(value, dict):
        return all(is_metadata(str(key)) or _is_tag(item, may_be_word) for key, item in value.items())
    if isinstance(value, list):
        # Several numbers are more likely a problem's operands, or a table, than a description.
        is_data = len(value) > 1 and any(isinstance(item, int | float | list) for item in value)
        return not is_data and all(_is_tag(item, may_be_word and len(value) == 1) for item in value)
    if isinstance(value, bytes) or looks_like_images(value):
        return False
    if not isinstance(value, str) or not (text := value.strip()) or _FIGURE.fullmatch(text):
        return True
    if len(text.split()) > 1:
        return False
    if text.startswith(("http://", "https://")):
        return True
    # Chinese and Japanese put no spaces between words.
    is_short = len(text) <= (_LONGEST_TAG if text.isascii() else _LONGEST_UNSPACED_WORD)
    return is_short and (may_be_word or bool(text.isascii() and _CODE.fullmatch(text)))


def _repeats(value: Any, texts: Sequence[str]) -> bool:
    said = _squeezed("".join(texts))
    # A short text also occurs by chance, inside a word.
    words = {"", *re.findall(r"\w+", " ".join(texts).casefold())}
    return all(leaf in (said if len(leaf) > _LONGEST_BY_CHANCE else words) for leaf in map(_squeezed, _leaves(value)))


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (leaf for key, item in value.items() if key not in ("role", "from") for leaf in _leaves(item))
    elif isinstance(value, list):
        yield from (leaf for item in value for leaf in _leaves(item))
    elif value is not None:
        yield str(value)


def _texts_of(record: Record, with_replies: bool) -> list[str]:
    if isinstance(record, Document):
        return [record.text]
    messages = (message for side, _ in sides_of(record) for message in getattr(side, "messages", ()))
    return [message["content"] for message in messages if with_replies or message["role"] != "assistant"]


def _way_to_read(names: Sequence[str], record: Record, layout: Layout, reading: Reading) -> str:
    if isinstance(record, Document):
        roles = Reading({**(reading.columns or {}), "prompt": record.column})
        return f"To train it as the reply, add {roles.option_with('completion', names[0])}. "
    if layout.shape is MESSAGES or "prompt" not in layout.columns:
        return ""
    if "completion" in layout.columns and _REPLY_PARTS.search(_words(names[0])):
        option = reading.option_with("completion", names[0])
        return f"To train it as the reply, in place of {layout.columns['completion']!r}, add {option}. "
    template = " ".join([f"{{{layout.columns['prompt']}}}", *(f"{name}: {{{name}}}" for name in names)])
    return f"To put it in the prompt, add --prompt-template {shlex.quote(template)}. "


def is_harmless_key(key: str, value: Any, message: Message) -> bool:
    """Of a key in a message. Only its name can show that, since even a flag may say that the reply is not to train."""
    is_copy = isinstance(value, str) and _squeezed(value) == _squeezed(message["content"])
    return value in (None, "", [], {}) or is_copy or plain_name(key) in _API_KEYS or is_metadata(key)


def further_keys(message: Message) -> Iterator[str]:
    """The keys that only a chat template could read."""
    own = {"role", "content", "images", "tool_calls"}
    if message["role"] == "assistant":
        filled = [key for key in REASONING_KEYS if message.get(key, "").strip()]
        own |= {key for key in filled if message[key].strip() == message[filled[0]].strip()}
    elif message["role"] == "tool":
        own |= {"name", "tool_call_id"}
    return (key for key, value in message.items() if key not in own and value not in ("", [], {}))


def refuse_unread_in_calls(side: Conversation, reading: Reading) -> None:
    """A template writes a call's name and arguments. Anything else in it was probably meant as one of those."""
    for number, message in enumerate(side.messages, 1):
        for call in message.get("tool_calls", ()):
            for key, value in (*call.items(), *call["function"].items()):
                is_read = key in ("function", "arguments", "description") or key in reading.unused
                if not (is_read or is_harmless_key(key, value, message)):
                    raise BadRecordError(
                        f"a tool call in message {number} has {key!r:.60}, which would not be read. Put it in the "
                        f'"arguments", or to go without it, add {reading.option_with("unused", key)}'
                    )
