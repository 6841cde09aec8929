"""How much of the record's answer a reply has, from 0 to 1: in words, in characters, or in the fields of JSON."""

import re
import string
import unicodedata
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Question, Response
from tunefork._data.json_values import parse_embedded_json
from tunefork._data.problems import BadRecordError
from tunefork._data.templates.responses import comparable_text
from tunefork._generation.rewards.answers import AgainstAnswer, comparable_json

# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces between words, so each character counts as one.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
_ARTICLES = ("a", "an", "the")
_FENCED = re.compile(r"```(?:json[a-z0-9]?)?(.*?)```(?=\s|\Z)", re.DOTALL | re.IGNORECASE)
_ANSWER_COLUMNS = ("answer", "completion")
_ABSENT = object()


class _TextOverlap(AgainstAnswer):
    """A reply that was cut off is scored as far as it goes: it loses by what it lacks, and by what it adds."""

    def score(self, response: Response, question: Question) -> float:
        reply = comparable_text(response.final)
        return self.overlap(reply, self.expected(question)) if reply else 0.0

    @abstractmethod
    def overlap(self, reply: str, answer: str) -> float: ...

    def refuse_without(self, module: str, library: str) -> None:
        if not find_spec(module):
            raise RefusedError(
                f"{self.option} {self.name} needs the {library} library: pip install 'tunefork[metrics]'"
            )


class F1(_TextOverlap):
    def overlap(self, reply: str, answer: str) -> float:
        given, expected = Counter(_squad_words(reply)), Counter(_squad_words(answer))
        return 2 * (given & expected).total() / (given.total() + expected.total())


def _squad_words(text: str) -> list[str]:
    """Without case, punctuation and articles, unless nothing would be left: "A" may be the answer."""
    kept = (each for each in text.lower() if each not in string.punctuation and unicodedata.category(each)[0] != "P")
    words = _split("".join(kept))
    return [word for word in words if word not in _ARTICLES] or words or [text]


def _split(text: str) -> list[str]:
    return _UNSPACED.sub(r" \g<0> ", text).split()


class RougeL(_TextOverlap):
    def __init__(self, name: str, label: str, option: str) -> None:
        super().__init__(name, label, option)
        self.refuse_without("rouge_score", "rouge-score")

    def overlap(self, reply: str, answer: str) -> float:
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=_rouge_words))
        return float(scorer.score(answer, reply)["rougeL"].fmeasure)


def _rouge_words(text: str) -> list[str]:
    """The library's own words in ASCII text. It would drop every other letter."""
    return _split("".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in text.lower())) or [text]


class Chrf(_TextOverlap):
    def __init__(self, name: str, label: str, option: str) -> None:
        super().__init__(name, label, option)
        self.refuse_without("sacrebleu", "sacrebleu")

    def overlap(self, reply: str, answer: str) -> float:
        from sacrebleu.metrics import CHRF

        return float(CHRF().sentence_score(reply, [answer]).score) / 100


class JsonFields(AgainstAnswer):
    needs = "an answer that is a JSON object or array"
    way_out = "Give it as the record's reply in text, or as an object in a column named answer or completion."

    def expected(self, question: Question) -> Any:
        if question.answer is None:  # Only text is read as a record's reply.
            return next((each for each in map(question.columns.get, _ANSWER_COLUMNS) if isinstance(each, dict)), None)
        return _json_in(super().expected(question) or "", question.prefill)

    def reads_column(self, name: str) -> bool:
        return name in _ANSWER_COLUMNS

    def score(self, response: Response, question: Question) -> float:
        if response.is_cut_off or (given := _json_in(response.final, question.prefill)) is None:
            return 0.0
        fields = list(_are_right(self.expected(question), given))
        return sum(fields) / len(fields)


def _json_in(text: str, prefill: str) -> Any:
    """The object or array that is the whole text, or else its first code fence. None if there is none."""
    text = unicodedata.normalize("NFC", text)
    for whole in dict.fromkeys((prefill + text, text)):
        fenced = _FENCED.search(whole)
        for candidate in (whole, fenced[1]) if fenced else (whole,):
            with suppress(BadRecordError):
                if isinstance(value := parse_embedded_json(candidate, "it"), dict | list):
                    return value
    return None


def _are_right(expected: Any, given: Any) -> Iterator[bool]:
    """For each field of `expected`. A list is one field, unless it holds objects, which are compared by position."""
    if isinstance(expected, dict) and expected:
        for key, value in expected.items():
            yield from _are_right(value, given.get(key, _ABSENT) if isinstance(given, dict) else _ABSENT)
    elif isinstance(expected, list) and any(isinstance(each, dict) for each in expected):
        items: Sequence[Any] = given if isinstance(given, list) else ()
        for index, value in enumerate(expected):
            yield from _are_right(value, items[index] if index < len(items) else _ABSENT)
    else:
        yield comparable_json(expected) == comparable_json(given)
