"""`predict --keep`: choosing among a prompt's replies, and writing them as records that `sft` and `dpo` read."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tunefork._core.errors import RefusedError
from tunefork._data.images.decoding import ImageSource
from tunefork._data.json_values import decode
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.columns import TEMPLATE_ARGS
from tunefork._data.schema.images import in_parts, sources_of
from tunefork._data.schema.messages import Message
from tunefork._data.schema.reading import Reading
from tunefork._data.schema.records import Conversation, sides_of
from tunefork._data.schema.rows import RowReader
from tunefork._data.schema.unread import further_keys
from tunefork._data.templates.rendering import think_block
from tunefork._data.templates.responses import comparable_text
from tunefork._data.templates.turns import TurnWriter
from tunefork._evaluation.predict_settings import PredictSettings
from tunefork._evaluation.prompt_rows import Answer, Sample
from tunefork._generation.rewards import RewardSet

# Why a reply is not kept. A prompt that gives nothing is counted under the last of these that it has.
CAUSES = {
    "unanswered": "no reply",
    "cut_off": "cut off by --max-new-tokens",
    "empty": "empty",
    "malformed": "a broken tool call or a chat marker in the reply",
    "unscored": "no score from a metric",
    "failing": "below --min-score",
    "duplicate": "a repeat of what is kept",
    "tied": "no two replies with different scores",
}


class Kept(NamedTuple):
    records: list[dict[str, Any]]
    # For each reply that could not be kept, one of the `CAUSES`.
    causes: list[str]
    # The best reply was kept although no metric gave it anything.
    scored_zero: bool = False


class _Candidate(NamedTuple):
    asked: Conversation
    messages: list[Message]
    total: float
    lowest: float


class Keeper:
    def __init__(self, settings: PredictSettings, metrics: RewardSet, writer: TurnWriter | None) -> None:
        """`writer` is that of a local model."""
        self._rule, self._writer, self._min_score = settings.keep, writer, settings.min_score
        self._is_plain = bool(writer and not writer.has_template)
        if self._rule == "passing" and self._min_score is None:
            if metrics.models:
                raise RefusedError(
                    f"{metrics.models[0]} is a reward model, whose scores have no pass mark. "
                    "Give one with --min-score, or use --keep best."
                )
            self._min_score = 1

    def __call__(self, answer: Answer) -> Kept:
        if not answer.row.asked:
            return Kept([], ["unanswered"])
        found = [self._candidate(answer.row.asked, sample) for sample in answer.samples]
        causes = [each for each in found if isinstance(each, str)]
        distinct: dict[str, _Candidate] = {}
        for each in found:
            if isinstance(each, _Candidate):
                distinct.setdefault(_identity(each.messages), each)
        usable = list(distinct.values())
        good = [each for each in usable if self._min_score is None or each.lowest >= self._min_score]
        repeats = ["duplicate"] * (len(found) - len(causes) - len(usable))
        if not good:
            return Kept([], causes + ["failing"] * (len(found) - len(causes)))
        best = max(good, key=lambda each: each.total)
        if self._rule == "pairs":
            # An environment may have asked each sample something else.
            worst = min((each for each in usable if each.asked == best.asked), key=lambda each: each.total)
            if worst.total == best.total:
                return Kept([], [*causes, *repeats, "tied"])
            records = [self._record(best.asked, chosen=best.messages, rejected=worst.messages)]
        else:
            chosen = good if self._rule == "passing" else [best]
            records = [self._record(each.asked, completion=each.messages) for each in chosen]
            causes += ["failing"] * (len(usable) - len(good))
        whole = [each for each in records if each]
        causes += [*repeats, *["malformed"] * (len(records) - len(whole))]
        return Kept(whole, causes, self._rule == "best" and best.total == 0)

    def _candidate(self, asked: Conversation, sample: Sample) -> _Candidate | str:
        if not sample.score or not (response := sample.score.response):
            return "unanswered"
        if response.is_cut_off:
            return "cut_off"
        if not (response.final.strip() or response.tool_calls):
            return "empty"
        if sample.transcript:
            first, *rest = sample.transcript.messages
            messages = [first | {"content": first["content"].removeprefix(asked.prefill)}, *rest]
            asked = replace(asked, messages=sample.transcript.asked)
        elif self._is_plain or (asked.prefill and not response.tool_calls):
            messages = [{"role": "assistant", "content": response.text}]
        else:
            # In parts, since the model that learns from it may write its reasoning and its calls in another way.
            calls = [{"type": "function", "id": f"c{n:08}", "function": c} for n, c in enumerate(response.tool_calls)]
            parts = {"reasoning_content": response.reasoning, "tool_calls": calls}
            message = {"role": "assistant", "content": response.answer if calls else response.final}
            messages = [message | {name: value for name, value in parts.items() if value}]
        messages = list(map(_with_think_block, messages))
        alone = replace(asked, messages=messages, replies=[], tools=None, prefill="")
        if response.is_malformed or (self._writer and self._writer.spells_marker(alone)):
            return "malformed"
        # A name with a slash is a part of a metric.
        given = [value for name, value in sample.score.by_reward.items() if "/" not in name]
        scores = [value for value in given if value is not None]
        return _Candidate(asked, messages, sum(scores), min(scores)) if len(scores) == len(given) else "unscored"

    def _record(self, asked: Conversation, **replies: list[Message]) -> dict[str, Any] | None:
        """Texts where training reads them as the same messages, since those also suit a model with no chat template."""
        prompt = [_as_written(message, asked) for message in asked.messages]
        prompt += [{"role": "assistant", "content": asked.prefill}] if asked.prefill else []
        context: dict[str, Any] = {"tools": asked.tools} if asked.tools or asked.template_args else {}
        context |= {TEMPLATE_ARGS: asked.template_args} if asked.template_args else {}
        texts = {name: _as_text(messages, "assistant") for name, messages in replies.items()}
        if self._is_plain:
            plain = {"prompt": asked.plain_prompt, **texts}
            sides = _read_back(plain, asked)
            return plain if sides and all(side.plain_prompt == asked.plain_prompt for side in sides) else None
        whole, short = {"prompt": prompt, **replies} | context, {"prompt": _as_text(prompt, "user"), **texts} | context
        meant, read = ([side.messages for side in _read_back(each, asked)] for each in (whole, short))
        return (short if read == meant else whole) if meant else None


def _with_think_block(message: Message) -> Message:
    """Any template takes reasoning in this form, and many refuse it as a field."""
    message = dict(message)
    if reasoning := message.pop("reasoning_content", ""):
        message["content"] = think_block(reasoning, is_opened=False) + message["content"]
    return message


def _identity(messages: Sequence[Message]) -> str:
    return json.dumps([each | {"content": comparable_text(each["content"])} for each in messages], sort_keys=True)


def _as_text(messages: list[Message], role: str) -> str | list[Message]:
    content = messages[0]["content"]
    return content if isinstance(content, str) and messages == [{"role": role, "content": content}] else messages


def _as_written(message: Message, asked: Conversation) -> Message:
    unused = {key for key in further_keys(message) if key in asked.unused_keys}
    message = {key: value for key, value in message.items() if key not in unused}
    if "images" not in message:
        return message
    sources, written = iter(sources_of([message])), in_parts(message)
    parts = [part | _image(next(sources)) if part["type"] == "image" else part for part in written["content"]]
    return written | {"content": parts}


def _image(source: ImageSource) -> dict[str, str]:
    if isinstance(source, bytes):
        return {"url": f"data:image/*;base64,{base64.b64encode(source).decode()}"}
    return {"path": str(source)} if isinstance(source, Path) else {"url": source}


def _read_back(record: Mapping[str, Any], asked: Conversation) -> list[Conversation]:
    """As training will read it. Empty if that would refuse it."""
    reader = RowReader(Reading(), as_prompts=False, is_table=False, warn=lambda _: None)
    try:
        read = reader.record(asked.place, decode(json.dumps(record, default=str), 0)[0])
    except (BadRecordError, RefusedError):
        return []
    return [side for side, _ in sides_of(read) if isinstance(side, Conversation)]
