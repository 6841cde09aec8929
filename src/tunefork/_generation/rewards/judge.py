"""`judge:RUBRIC.md`: a language model scores each reply by a rubric, and its verdicts are kept."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tunefork._core.errors import PreparationError, RefusedError
from tunefork._core.files import json_digest
from tunefork._core.kept import KeptAnswers
from tunefork._core.phases import phase
from tunefork._core.sequences import Question
from tunefork._core.terminal import say, warn
from tunefork._generation.endpoint import KEY_VARIABLE, Endpoint
from tunefork._generation.hosts import Peers
from tunefork._generation.rewards.base import Reward, Sample
from tunefork._generation.rewards.verdicts import Request, Verdict, request_for, score_in, shown_reply

_LONGEST_RUBRIC = 100_000
_SHARE_TO_WARN = 0.1
# A server's model may reason before it gives its verdict.
_KEY_VARIABLE = "TUNEFORK_JUDGE_API_KEY"
_SERVED_TOKENS = 2048


class JudgeModel(ABC):
    """The model of --judge. It serves every rubric."""

    ranks: Peers | None = None
    """Those that must all ask it together. With None, each host asks for its own share."""

    @abstractmethod
    def identity(self) -> object:
        """All that a verdict depends on, beside its request."""

    def check(self, shortest: Request) -> None:  # noqa: B027 (a server's limits are not known)
        """Refuse a rubric with which no request could be answered."""

    @abstractmethod
    def verdicts(self, requests: Sequence[Request]) -> Iterator[list[Verdict]]:
        """In order, a few at a time. Raises `PreparationError` where it cannot go on."""


class ServedJudge(JudgeModel):
    def __init__(self, url: str, name: str, other_url: str | None = None) -> None:
        """The usual key belongs to the server at `other_url`, if the job also asks one."""
        has_own_key = _KEY_VARIABLE in os.environ or urlsplit(other_url or url)[:2] != urlsplit(url)[:2]
        self._url, self._name = url, name
        self._endpoint = Endpoint(url, name, key_variable=_KEY_VARIABLE if has_own_key else KEY_VARIABLE)
        self._options: dict[str, Any] = {"temperature": 0, "max_completion_tokens": _SERVED_TOKENS}

    def identity(self) -> object:
        return self._url, self._name, _SERVED_TOKENS

    def verdicts(self, requests: Sequence[Request]) -> Iterator[list[Verdict]]:
        bodies = [{"messages": [{"role": "user", "content": each.text}], **self._options} for each in requests]
        for number, reply in enumerate(self._endpoint.replies(bodies)):
            if "temperature" in reply.error and "temperature" in self._options:  # As hosted reasoning models say.
                say(f"{self._name} takes no temperature, so it judges at its own.")
                del self._options["temperature"]
                yield from self.verdicts(requests[number:])
                return
            yield [Verdict(reply.text, reply.is_cut_off, reply.error)]


class Judge(Reward):
    model: JudgeModel | None = None

    def __init__(self, name: str, rubric: Path, option: str) -> None:
        super().__init__(name, "judge", option)
        self._rubric = _read_rubric(rubric, option)
        self._kept: KeptAnswers | None = None
        self._judged = self._unread = 0
        self._has_answered = self._has_warned = False

    @property
    def needs_all_ranks(self) -> bool:
        return bool(self.model and self.model.ranks)

    def check(self, questions: Sequence[Question]) -> None:
        if not self.model:
            raise RefusedError(f"{self.option} {self.name} needs a model: add --judge MODEL.")
        self.model.check(request_for(self._rubric, Question("", [], None, {}, ""), "Yes."))

    def details(self, question: Question, score: float | None) -> dict[str, float | None]:
        return {"unread": float(score is None) if self.sees(question) else None}

    def scores(self, samples: Sequence[Sample]) -> list[float | None]:
        """An empty reply scores 0 without asking, since a judge may well find no fault in it."""
        requests = {
            number: request_for(self._rubric, sample.question, reply, sample.response.is_cut_off)
            for number, sample in enumerate(samples)
            if (reply := shown_reply(sample))
        }
        verdicts = dict(zip(requests, self._verdicts(list(requests.values())), strict=True))
        self._has_answered |= any(not each.error for each in verdicts.values())
        if verdicts and not self._has_answered:
            raise PreparationError(f"The judge takes none of the requests. The first: {verdicts[min(verdicts)].error}")
        scores = {number: score_in(verdict, requests[number].label) for number, verdict in verdicts.items()}
        self._count([(samples[n].question, verdicts[n]) for n, score in scores.items() if score is None], len(scores))
        return [scores.get(number, 0.0) for number in range(len(samples))]

    def _verdicts(self, requests: Sequence[Request]) -> list[Verdict]:
        assert self.model
        ranks, keys = self.model.ranks, [json_digest(each.text) for each in requests]
        if not self._kept and (not ranks or ranks.is_first):
            self._kept = KeptAnswers("verdicts", self.model.identity())
        stored = self._kept.get(keys) if self._kept else {}
        # Hosts have caches of their own, and all ranks must ask the same.
        found = {key: Verdict(*each) for key, each in (ranks.broadcast_object(stored) if ranks else stored).items()}
        if new := {key: request for key, request in zip(keys, requests, strict=True) if key not in found}:
            waiting, known = iter(new), len(found)
            with phase("judging", len(new), lambda: len(found) - known):
                for some in self.model.verdicts(list(new.values())):
                    arrived = dict(zip(islice(waiting, len(some)), some, strict=True))
                    found |= arrived
                    if self._kept:  # A refusal costs nothing, and another day's server may take the request.
                        self._kept.put({key: verdict for key, verdict in arrived.items() if not verdict.error})
        return [found[key] for key in keys]

    def _count(self, unread: Sequence[tuple[Question, Verdict]], judged: int) -> None:
        self._judged += judged
        self._unread += len(unread)
        if unread and not self._has_warned and self._unread > _SHARE_TO_WARN * self._judged:
            self._has_warned = True
            question, verdict = unread[0]
            cause = verdict.error or f"it wrote {verdict.text[-120:]!r}{', and was cut off' * verdict.is_cut_off}."
            warn(
                f"{self._unread:,} of the judge's first {self._judged:,} verdicts cannot be read, and are no score. "
                f"Use a rubric that scores from 0 to 1, or a stronger --judge. For {question.place}: {cause}"
            )


def _read_rubric(path: Path, option: str) -> str:
    try:
        if not path.is_file():
            raise RefusedError(f"The rubric {path} is no file. Write {option} judge:FILE, and the rubric in FILE.")
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_RUBRIC + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise RefusedError(f"Cannot read the rubric {path} as UTF-8 text: {error}") from None
    if len(text) > _LONGEST_RUBRIC:
        raise RefusedError(f"The rubric {path} is over {_LONGEST_RUBRIC:,} characters. Shorten it.")
    if not text.strip():
        raise RefusedError(f"The rubric {path} is empty. Say in it which replies earn 0, and which 1.")
    return text.strip()
