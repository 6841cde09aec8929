"""Episodes with tools: the model replies, its calls are answered, and it replies again. All ranks do this alike."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tunefork._core.background import already
from tunefork._core.errors import PreparationError
from tunefork._core.sequences import Completion, Question, Response, TokenSequence, Transcript
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.messages import Message
from tunefork._data.templates.encoding import merge
from tunefork._data.templates.tool_turns import NextPrompt, ToolTurns
from tunefork._generation.hosts import Hosts
from tunefork._generation.sampling import SamplingRequest
from tunefork._generation.sampling.batching import SampleName
from tunefork._generation.toolbox import Outcome, Toolbox, failure
from tunefork._generation.workers.channel import is_lost

Sample = Callable[[Sequence[SamplingRequest]], list[list[Completion]]]
Draw = Callable[[Sequence[SamplingRequest]], list[Future[list[Completion]]]]
T = TypeVar("T")

_QUIET_SECONDS, _LONGEST_WAIT_FOR_A_BATCH = 0.2, 2
_UNREADABLE = failure("the tool call cannot be read.")
# No token is longer on average, so a result with more characters for each token left is not worth tokenising.
_CHARACTERS_A_TOKEN = 32


@dataclass(eq=False)
class _Episode:
    question: Question
    name: SampleName
    # Those of the record, with what the environment has added.
    asked: list[Message]
    # For the next turn.
    prompt: NDArray[np.int32]
    # The length at which a sequence is cut off.
    limit: int
    tokens_left: int
    environment: Any = None
    latest: SampleName | None = None
    messages: list[Message] = field(default_factory=list)
    turns: list[Completion] = field(default_factory=list)
    sequences: list[TokenSequence] = field(default_factory=list)
    responses: list[Response] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    shown: list[str] = field(default_factory=list)

    @property
    def room(self) -> int:
        return min(self.tokens_left, self.limit - len(self.prompt))

    @property
    def is_calling(self) -> bool:
        return bool(self.responses[-1].tool_calls) or self.responses[-1].is_malformed

    @property
    def awaits_results(self) -> bool:
        """An earlier turn of a record is one reply, whose calls are compared and never run."""
        return self.is_calling and not self.question.is_earlier_turn


class _Turn(NamedTuple):
    request: SamplingRequest
    # One for each of the request's samples.
    episodes: Sequence[_Episode]


class Episodes:
    """A rollout's episodes. Each goes on as soon as its own calls are answered."""

    def __init__(self, runner: "EpisodeRunner", groups: Sequence[Sequence[_Episode]], first: Sequence[_Turn]) -> None:
        self._runner, self._groups, self._ready = runner, groups, list(first)
        self._episodes = [episode for group in groups for episode in group]
        self._own = {episode for group in groups[runner.hosts.share(len(groups))] for episode in group}
        self._drawing: dict[Future[list[Completion]], _Turn] = {}
        # Those that wait for their tools, and on the rank that runs them, their answers to come.
        self._calling: set[_Episode] = set()
        self._answers: dict[int, Future[list[Outcome]]] = {}
        self._finished: SimpleQueue[Future[Any]] = SimpleQueue()

    def advance(self, draw: Draw, may_pause: bool = False) -> list[list[Completion]] | None:
        """With `may_pause`, it gives None once all that is left waits for slow tools. Call it again to go on."""
        try:
            while self._ready or self._drawing or self._calling:
                if ready := self._ready:
                    self._drawing |= zip(self._watched(draw([each.request for each in ready])), ready, strict=True)
                    self._ready = []
                calling = self._take_replies()
                if (self._drawing or self._calling) and not self._take_answers(calling) and may_pause:
                    return None
        except BaseException:
            self._runner.toolbox.caller.abandon_calls()
            raise
        return [[_finished(episode) for episode in group] for group in self._groups]

    def _watched(self, futures: list[Future[T]]) -> list[Future[T]]:
        for each in futures:
            each.add_done_callback(self._finished.put)
        return futures

    def _take_replies(self) -> set[_Episode]:
        """Gives the episodes whose new replies call tools."""
        calling = set()
        for future in [each for each in self._drawing if each.done()]:
            request, episodes = self._drawing.pop(future)
            for number, (episode, completion) in enumerate(zip(episodes, future.result(), strict=True)):
                self._runner.add_reply(episode, (request.key, number), completion)
                if request.may_be_followed and episode.awaits_results and completion.has_stopped:
                    calling.add(episode)
        self._calling |= calling
        return calling

    def _take_answers(self, calling: set[_Episode]) -> bool:
        """Starts the calls of `calling`, and waits a while. Gives whether any episode has had its answers."""

        def own_answers() -> dict[int, list[Outcome]]:
            own = {n: each for n, each in enumerate(self._episodes) if each in calling and each in self._own}
            calls = [(each.environment, each.responses[-1].tool_calls) for each in own.values()]
            started = self._watched(self._runner.toolbox.submit(calls))
            self._answers |= zip(own, started, strict=True)
            if self._answers or self._drawing:
                self._wait(set(started) if self._runner.draws_in_batches else set())
            return {n: self._answers.pop(n).result() for n in sorted(self._answers) if self._answers[n].done()}

        by_host = self._runner.hosts.each(own_answers, "The tools had not answered.")
        for number, outcomes in (each for own in by_host for each in own.items()):
            self._calling.remove(episode := self._episodes[number])
            if self._runner.add_results(episode, outcomes or [_UNREADABLE]):
                self._ready.append(self._runner.next_turn(episode))
        return any(by_host)

    def _wait(self, batch: set[Future[Any]]) -> None:
        """Until anything finishes, and then for all of the `batch` while its answers keep coming.

        So episodes with quick tools share a decode batch, whose rounding then does not depend on timing.
        """
        deadline = monotonic() + _LONGEST_WAIT_FOR_A_BATCH
        with suppress(Empty):
            batch.discard(self._finished.get(timeout=_QUIET_SECONDS))
            while batch and monotonic() < deadline:
                batch.discard(self._finished.get(timeout=_QUIET_SECONDS))


class EpisodeRunner:
    """Begins episodes, and writes each turn into its episode."""

    def __init__(self, toolbox: Toolbox, turns: ToolTurns, hosts: Hosts, draws_in_batches: bool = True) -> None:
        self.toolbox, self.hosts, self.draws_in_batches = toolbox, hosts, draws_in_batches
        self._parser, self._turns = turns.parser, turns

    def begin(
        self,
        requests: Sequence[SamplingRequest],
        questions: Sequence[Question],
        max_new_tokens: int,
        environment: Any = None,
    ) -> Episodes:
        """`max_new_tokens`, or a request's lower `most_tokens`, counts the tools' results too.

        The episodes go on in the `environment`, if there is one.
        """
        groups = [
            [
                _Episode(
                    question,
                    (each.key, n),
                    question.messages,
                    each.prompt,
                    len(each.prompt) + (each.most_tokens or max_new_tokens),
                    each.most_tokens or max_new_tokens,
                    environment,
                )
                for n in range(each.count)
            ]
            for each, question in zip(requests, questions, strict=True)
        ]
        if environment is None:
            self._reset([[each for each in group if not each.question.is_earlier_turn] for group in groups])
        first: list[_Turn] = []
        for request, group in zip(requests, groups, strict=True):
            # The first turns of a group share their prompt, and have the noise that they would have without tools.
            shared = _Turn(replace(request, may_be_followed=self.toolbox.max_turns > 1), group)
            first += [shared] if all(each.prompt is request.prompt for each in group) else map(self.next_turn, group)
        return Episodes(self, groups, first)

    def in_chat(
        self, sample: Sample, request: SamplingRequest, question: Question, max_new_tokens: int, environment: Any
    ) -> Completion:
        """One episode. The user sees any errors of the tools, so none of them ends the chat."""
        episodes = self.begin([request], [question], max_new_tokens, None if is_lost(environment) else environment)
        groups = episodes.advance(at_once(sample))
        assert groups
        return groups[0][0]

    def next_turn(self, episode: _Episode) -> _Turn:
        (key, number), turn = episode.name, len(episode.turns) + 1
        has_next = turn < self.toolbox.max_turns
        return _Turn(
            SamplingRequest(episode.prompt, (*key, number, turn), 1, episode.room, episode.latest, has_next), [episode]
        )

    def _reset(self, groups: Sequence[Sequence[_Episode]]) -> None:
        """Gives each episode its environment, which may add to the prompt."""

        def reset_own() -> list[str]:
            own = [each for group in groups[self.hosts.share(len(groups))] for each in group]
            environments, texts = self.toolbox.begin([each.question for each in own])
            for episode, environment in zip(own, environments, strict=True):
                episode.environment = environment
            return texts

        texts = chain(*self.hosts.each(reset_own, "The environments had not begun."))
        for episode, text in zip(chain(*groups), texts, strict=True):
            if text:
                *earlier, last = episode.asked
                text = self._turns.as_text(text[: _CHARACTERS_A_TOKEN * episode.room])
                episode.asked = [*earlier, {**last, "content": last["content"] + text}]
                episode.prompt = np.array(self._turns.first_prompt(episode.question, episode.asked), np.int32)
                if episode.room < 1:
                    raise PreparationError(
                        f"What `reset` gave for {episode.question.place} fills --max-new-tokens or the model's context."
                    )

    def add_reply(self, episode: _Episode, name: SampleName, completion: Completion) -> None:
        question, decode = episode.question, self._parser.decode
        prefill = "" if episode.turns else question.prefill
        text = decode(completion.ids[: len(completion.ids) - completion.has_stopped].tolist())
        response = self._parser(text, decode(episode.prompt.tolist()), prefill, question.tools, question.template_args)
        response = replace(response, is_cut_off=not completion.has_stopped)
        episode.messages.append(self._turns.reply(response, len(episode.turns), prefill))
        episode.sequences.append(completion.after(episode.prompt))
        episode.turns.append(completion)
        episode.responses.append(response)
        episode.shown.append(text)
        episode.latest, episode.tokens_left = name, episode.tokens_left - len(completion.ids)

    def add_results(self, episode: _Episode, outcomes: list[Outcome]) -> bool:
        """Gives whether there is room for another turn."""
        most = _CHARACTERS_A_TOKEN * max(episode.limit - len(episode.sequences[-1]), 1)
        texts, reply = [each.text[:most] for each in outcomes], episode.messages[-1]
        results = self._turns.results(reply, texts)
        episode.outcomes += outcomes
        episode.shown += [f"[tool] {each['content']}" for each in results]
        prompt = self._next_prompt(episode, reply, results)
        episode.messages += results
        if prompt is None or any(len(each.text) > most for each in outcomes):
            return False
        before = episode.sequences[-1].ids[: None if prompt.follows_reply else 0]
        episode.prompt = np.concatenate([before, prompt.ids]).astype(np.int32)
        return episode.room > 0

    def _next_prompt(self, episode: _Episode, reply: Message, results: list[Message]) -> NextPrompt | None:
        """Some templates have no form for two calls at once, or for a result without a call. They get plain words."""
        earlier = [*episode.asked, *episode.messages[:-1]]
        in_words = (
            {"role": "assistant", "content": episode.responses[-1].text},
            [{"role": "user", "content": "\n".join(each["content"] for each in results)}],
        )
        for own_reply, own_results in ((reply, results), in_words):
            try:
                prompt = self._turns.next_prompt(
                    episode.question, earlier, own_reply, own_results, int(episode.turns[-1].ids[-1])
                )
            except BadRecordError:
                continue
            episode.messages[-1], results[:] = own_reply, own_results
            return prompt
        return None


def at_once(sample: Sample) -> Draw:
    """For the local sampler, which has drawn all of a batch when it returns."""
    return lambda requests: list(map(already, sample(requests)))


def _finished(episode: _Episode) -> Completion:
    last, calls = episode.responses[-1], [call for each in episode.responses for call in each.tool_calls]
    # A number in a call is no answer.
    response = replace(replace(last, final="", answer="") if episode.is_calling else last, tool_calls=calls)
    failed = sum(each.has_failed for each in episode.outcomes)
    counts = {"turns": len(episode.turns), "tool_calls": len(episode.outcomes), "failed_calls": failed}
    transcript = Transcript(
        tuple(merge(episode.sequences)),
        episode.asked,
        episode.messages,
        response,
        "\n".join(episode.shown),
        counts,
        episode.environment,
    )
    ids, logprobs = (np.concatenate([getattr(turn, name) for turn in episode.turns]) for name in ("ids", "logprobs"))
    return Completion(ids, logprobs, episode.turns[-1].has_stopped and not episode.awaits_results, transcript)
