"""Episodes with tools: the model replies, its calls are answered, and it replies again. All ranks do this alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefork._core.errors import PreparationError
from tunefork._core.sequences import Completion, Question, Response, TokenSequence, Transcript
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.messages import Message
from tunefork._data.templates.encoding import merge
from tunefork._data.templates.tool_turns import NextPrompt, ToolTurns
from tunefork._generation.first_rank import Peers, as_first_rank_has_it, on_first_rank
from tunefork._generation.sampling import SamplingRequest
from tunefork._generation.sampling.batching import SampleName
from tunefork._generation.toolbox import Outcome, Toolbox, failure

Sample = Callable[[Sequence[SamplingRequest]], list[list[Completion]]]

_UNREADABLE = failure("the tool call cannot be read.")
# No token is longer on average, so a result with more characters for each token left is not worth tokenising.
_CHARACTERS_A_TOKEN = 32


@dataclass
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


class EpisodeRunner:
    def __init__(self, toolbox: Toolbox, turns: ToolTurns, ranks: Peers) -> None:
        self._toolbox, self._parser, self._turns, self._ranks = toolbox, turns.parser, turns, ranks

    def __call__(
        self, sample: Sample, requests: Sequence[SamplingRequest], questions: Sequence[Question], max_new_tokens: int
    ) -> list[list[Completion]]:
        """`max_new_tokens`, or a request's lower `most_tokens`, counts the tools' results too.

        Raises `PreparationError` if the tools only ever fail.
        """
        completions = self._run(sample, requests, questions, max_new_tokens, None)
        as_first_rank_has_it(self._ranks, self._toolbox.raise_if_broken)
        return completions

    def in_chat(
        self, sample: Sample, request: SamplingRequest, question: Question, max_new_tokens: int, environment: Any
    ) -> Completion:
        """One episode, which goes on in the `environment` if there is one. The user sees any errors of the tools."""
        return self._run(sample, [request], [question], max_new_tokens, environment)[0][0]

    def _run(
        self,
        sample: Sample,
        requests: Sequence[SamplingRequest],
        questions: Sequence[Question],
        max_new_tokens: int,
        environment: Any,
    ) -> list[list[Completion]]:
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
        going = [episode for group in groups for episode in group]
        is_changed = environment is None and self._begin([each for each in going if not each.question.is_earlier_turn])
        for turn in range(1, self._toolbox.max_turns + 1):
            has_next = turn < self._toolbox.max_turns
            # The first turns of a group share their prompt, and have the noise that they would have without tools.
            asked = requests if turn == 1 and not is_changed else [_request(episode, turn) for episode in going]
            drawn = sample([replace(request, may_be_followed=has_next) for request in asked])
            names = [(request.key, number) for request in asked for number in range(request.count)]
            for episode, name, completion in zip(going, names, (each for own in drawn for each in own), strict=True):
                self._add_reply(episode, name, completion)
            going = [each for each in going if has_next and each.awaits_results and each.turns[-1].has_stopped]
            if not (going := self._answer(going) if going else []):
                break
        return [[_finished(episode) for episode in group] for group in groups]

    def _begin(self, episodes: Sequence[_Episode]) -> bool:
        """Whether an environment has changed any prompt."""

        def reset() -> list[str]:
            environments, texts = self._toolbox.begin([each.question for each in episodes])
            for episode, environment in zip(episodes, environments, strict=True):
                episode.environment = environment
            return texts

        texts = on_first_rank(self._ranks, reset, "The environments had not begun.")
        for episode, text in zip(episodes, texts, strict=True):
            if text:
                *earlier, last = episode.asked
                text = self._turns.as_text(text[: _CHARACTERS_A_TOKEN * episode.room])
                episode.asked = [*earlier, {**last, "content": last["content"] + text}]
                episode.prompt = np.array(self._turns.first_prompt(episode.question, episode.asked), np.int32)
                if episode.room < 1:
                    raise PreparationError(
                        f"What `reset` gave for {episode.question.place} fills --max-new-tokens or the model's context."
                    )
        return any(texts)

    def _add_reply(self, episode: _Episode, name: SampleName, completion: Completion) -> None:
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

    def _answer(self, episodes: Sequence[_Episode]) -> list[_Episode]:
        """Gives those that have room for another turn."""
        calls = [(each.environment, each.responses[-1].tool_calls) for each in episodes]
        answers = on_first_rank(self._ranks, lambda: self._toolbox.run(calls), "The tools had not answered.")
        return [
            each for each, own in zip(episodes, answers, strict=True) if self._add_results(each, own or [_UNREADABLE])
        ]

    def _add_results(self, episode: _Episode, outcomes: list[Outcome]) -> bool:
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


def _request(episode: _Episode, turn: int) -> SamplingRequest:
    key, number = episode.name
    return SamplingRequest(episode.prompt, (*key, number, turn), 1, episode.room, episode.latest)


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
