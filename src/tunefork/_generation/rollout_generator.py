"""Rollouts: each prompt's completions from the sampler, and their scores from the rewards."""

import shlex
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, Protocol

import numpy as np

from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Completion, Example, Response, Score, without_images
from tunefork._core.terminal import say
from tunefork._data.templates.responses import ResponseParser
from tunefork._data.templates.tool_turns import ToolTurns
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import ALONE, Ranks
from tunefork._generation.drawings import Drawing, Groups, LocalDrawing, ServedDrawing
from tunefork._generation.episodes import EpisodeRunner, Episodes
from tunefork._generation.hosts import Hosts
from tunefork._generation.rewards import RewardSet
from tunefork._generation.rewards.base import Sample
from tunefork._generation.rewards.reward_set import Columns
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
        self.hosts = Hosts(parallel.ranks)
        is_served = isinstance(settings, ServerSettings) and bool(settings.sampler)
        if toolbox:
            turns = ToolTurns(source.tokenizer, source.stop_ids)
            # With servers, a host runs its episodes without the other ranks.
            self.episodes = EpisodeRunner(toolbox, turns, Hosts(ALONE) if is_served else self.hosts, not is_served)
            self._start_tools(toolbox, parallel.ranks)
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

    def _start_tools(self, toolbox: Toolbox, ranks: Ranks) -> None:
        refusal = None
        try:
            if ranks.rank in ranks.first_on_hosts:
                toolbox.caller.start()
        except RefusedError as error:
            refusal = str(error)
        if refusal := ranks.any_reason(refusal):
            raise RefusedError(refusal)

    def check_server(self, text_ids: np.ndarray) -> dict[str, Choice[bool]]:
        """Refuses a --sampler that does not serve this model. All ranks call it."""
        return {"sampler": self._server.check(text_ids)} if self._server else {}

    def sample(self, examples: Sequence[Example], step: int, attempt: int = 0) -> Groups:
        """With the seed, `step` decides the noise. `attempt` tells the further batches of one step apart."""
        return self.finish(self.begin(examples, step, attempt))

    def begin(self, examples: Sequence[Example], step: int, attempt: int = 0) -> Drawing:
        rows = [example.row for example in examples]
        # A weight can bring a record twice into one step, and its second copy must not repeat the first's samples.
        copies = [rows[:index].count(row) + attempt * len(rows) for index, row in enumerate(rows)]
        settings, prompts = self._settings, [example.sequences[0].ids for example in examples]
        requests = [
            SamplingRequest(ids, (settings.seed, step, row, copy), settings.group_size, self._room_after(len(ids)))
            for ids, row, copy in zip(prompts, rows, copies, strict=True)
        ]

        def begin_episodes(part: slice) -> Episodes | None:
            if not self.episodes:
                return None
            return self.episodes.begin(requests[part], [each.asked for each in examples[part]], settings.max_new_tokens)

        if self._server:
            return ServedDrawing(self._server, self.hosts, requests, begin_episodes)
        return LocalDrawing(self.sampler, self.hosts, requests, begin_episodes)

    def finish(self, drawing: Drawing) -> Groups:
        """Raises `PreparationError` if the tools only ever fail."""
        groups = drawing.finish()
        if self.episodes:
            self.hosts.each(self.episodes.toolbox.raise_if_broken, "")
        return groups

    def _room_after(self, prompt_length: int) -> int | None:
        """None where the model's context has room for the longest completion."""
        room = self._context_length and self._context_length - prompt_length
        return room if room and room < self._settings.max_new_tokens else None

    def score(
        self, examples: Sequence[Example], groups: Sequence[Sequence[Completion]], own: Future[Columns] | None = None
    ) -> list[list[Score]]:
        """`own` is `score_own` of this host's share, if that has been started already."""
        samples = self._samples(examples, groups)
        on_host = list(chain(*samples[self.hosts.share(len(samples))]))
        work = own.result if own else partial(self._rewards.on_host, on_host)
        by_host = self.hosts.each(work, self._rewards.if_stopped) if self._rewards.any_on_host else []
        scores = iter(self._rewards.combine(list(chain(*samples)), by_host, self._ranks))
        return [list(islice(scores, len(group))) for group in groups]

    def score_own(self, examples: Sequence[Example], own: Groups) -> Columns:
        """Of all the `examples`, this host has the `own` groups. It asks no other rank, so any thread may call it."""
        return self._rewards.on_host(list(chain(*self._samples(examples[self.hosts.share(len(examples))], own))))

    def _samples(self, examples: Sequence[Example], groups: Sequence[Sequence[Completion]]) -> list[list[Sample]]:
        return [
            [
                Sample(example.asked, response, each.ids.tolist(), each.transcript)
                for each, response in zip(group, self.responses(example, group), strict=True)
            ]
            for example, group in zip(examples, groups, strict=True)
        ]

    def responses(self, example: Example, completions: Sequence[Completion]) -> list[Response]:
        if self.episodes:
            return [each.transcript.response for each in completions if each.transcript]
        question, prompt = example.asked, self._parser.decode(without_images(example.sequences[0].ids).tolist())
        texts = (self._parser.decode(each.ids[: len(each.ids) - each.has_stopped].tolist()) for each in completions)
        parsed = (
            self._parser(text, prompt, question.prefill, question.tools, question.template_args) for text in texts
        )
        return [replace(own, is_cut_off=not each.has_stopped) for own, each in zip(parsed, completions, strict=True)]
