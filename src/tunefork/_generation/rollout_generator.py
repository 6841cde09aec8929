"""Rollouts: each prompt's completions from the sampler, and their scores from the rewards."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from tunefork._core.choices import Choice
from tunefork._core.sequences import Completion, Example, Question, Response, Score, without_images
from tunefork._core.terminal import say
from tunefork._data.templates.responses import ResponseParser
from tunefork._data.templates.tool_turns import ToolTurns
from tunefork._distributed.parallel import Parallel
from tunefork._generation.episodes import EpisodeRunner
from tunefork._generation.first_rank import on_first_rank
from tunefork._generation.rewards import RewardSet
from tunefork._generation.sampling import Sampler, SamplingRequest
from tunefork._generation.sampling.sampler import DecodingPlan
from tunefork._generation.sampling.server import ServerSampler
from tunefork._generation.settings import ServerSettings
from tunefork._generation.toolbox import Toolbox
from tunefork._models.policy import Policy
from tunefork._models.source import ModelSource, vllm_context_options


class Sampling(Protocol):
    @property
    def max_new_tokens(self) -> int: ...
    @property
    def temperature(self) -> float: ...
    @property
    def seed(self) -> int: ...
    @property
    def group_size(self) -> int: ...


class SamplingOptions(NamedTuple):
    max_new_tokens: int
    temperature: float = 0
    seed: int = 0
    group_size: int = 1
    top_p: float = 1


class RolloutGenerator:
    """Every rank makes the same calls, and gets the same answers."""

    def __init__(
        self,
        policy: Policy,
        parallel: Parallel,
        rewards: RewardSet,
        settings: Sampling,
        source: ModelSource,
        stop_ids: Collection[int],
        toolbox: Toolbox | None,
        decoding: DecodingPlan,
    ) -> None:
        """The `rewards` have their models loaded. `stop_ids` are the data's, beside the model's own."""
        stops = {*source.stop_ids, *stop_ids}
        self.episodes = self._server = None
        if toolbox:
            turns = ToolTurns(source.tokenizer, source.stop_ids)
            self.episodes = EpisodeRunner(toolbox, turns, parallel.ranks)
            stops.add(turns.stop_of_call(toolbox.schemas))
        if isinstance(settings, ServerSettings) and settings.sampler:
            if options := vllm_context_options(source):
                say(f"For the extended context, the server needs: {shlex.join(options)}")
            self._server = ServerSampler(policy, parallel, stops, settings.temperature, settings, source)
        # A method that trains on its samples needs them from the whole distribution.
        top_p = settings.top_p if isinstance(settings, SamplingOptions) else 1
        self.sampler = Sampler(policy, parallel, stops, settings.max_new_tokens, settings.temperature, decoding, top_p)
        self._rewards, self._settings, self._context_length = rewards, settings, source.context_length
        self._parser, self._ranks = ResponseParser(source.tokenizer, source.stop_ids), parallel.ranks

    def check_server(self, text_ids: np.ndarray) -> dict[str, Choice[bool]]:
        """Refuses a --sampler that does not serve this model. All ranks call it."""
        return {"sampler": self._server.check(text_ids)} if self._server else {}

    def sample(self, examples: Sequence[Example], step: int) -> list[list[Completion]]:
        rows = [example.row for example in examples]
        # A weight can bring a record twice into one step, and its second copy must not repeat the first's samples.
        keys = [(self._settings.seed, step, row, rows[:index].count(row)) for index, row in enumerate(rows)]
        requests = [
            SamplingRequest(ids, key, self._settings.group_size, self._room_after(len(ids)))
            for ids, key in zip((example.sequences[0].ids for example in examples), keys, strict=True)
        ]
        sampler = self._server or self.sampler
        with sampler.with_one_policy():
            if server := self._server:

                def sampler(asked):
                    return on_first_rank(self._ranks, lambda: [f.result() for f in list(map(server.submit, asked))], "")

            if not self.episodes:
                return sampler(requests)
            return self.episodes(sampler, requests, list(map(_question, examples)), self._settings.max_new_tokens)

    def _room_after(self, prompt_length: int) -> int | None:
        """None where the model's context has room for the longest completion."""
        room = self._context_length and self._context_length - prompt_length
        return room if room and room < self._settings.max_new_tokens else None

    def score(self, examples: Sequence[Example], completions: Sequence[Sequence[Completion]]) -> list[list[Score]]:
        questions = [_question(example) for example, group in zip(examples, completions, strict=True) for _ in group]
        responses = [each for pair in zip(examples, completions, strict=True) for each in self.responses(*pair)]
        ids = [each.ids.tolist() for group in completions for each in group]
        transcripts = [each.transcript for group in completions for each in group]
        scores = iter(self._rewards.score(questions, responses, ids, self._ranks, transcripts))
        return [list(islice(scores, len(group))) for group in completions]

    def responses(self, example: Example, completions: Sequence[Completion]) -> list[Response]:
        if self.episodes:
            return [each.transcript.response for each in completions if each.transcript]
        question, prompt = _question(example), self._parser.decode(without_images(example.sequences[0].ids).tolist())
        texts = (self._parser.decode(each.ids[: len(each.ids) - each.has_stopped].tolist()) for each in completions)
        parsed = (
            self._parser(text, prompt, question.prefill, question.tools, question.template_args) for text in texts
        )
        return [replace(own, is_cut_off=not each.has_stopped) for own, each in zip(parsed, completions, strict=True)]


def _question(example: Example) -> Question:
    assert example.question is not None
    return example.question
