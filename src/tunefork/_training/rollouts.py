"""When each rollout is drawn, and from which weights: in its own step, or with --rollout-lag one update earlier."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from time import monotonic

import torch
from torch import Tensor, nn

from tunefork._core.background import in_background
from tunefork._core.sequences import Example, ScoredGroups
from tunefork._core.terminal import warn
from tunefork._data import Dataset
from tunefork._generation.drawings import Drawing, Groups
from tunefork._generation.rewards.reward_set import Columns
from tunefork._generation.rollout_generator import RolloutGenerator
from tunefork._generation.settings import LagSettings
from tunefork._models.reference import Reference
from tunefork._training.metrics import Purpose, ThroughputMeter
from tunefork._training.schedule import Schedule

_SHARE_TO_WARN, _SECONDS_TO_WARN, _ROLLOUTS_BEFORE_WARNING = 1 / 3, 1, 3


class Rollouts:
    """Draws a rollout when it is asked for, from the policy as it is."""

    def __init__(self, generator: RolloutGenerator, meter: ThroughputMeter) -> None:
        self._generator, self._meter = generator, meter

    def take(self, examples: Sequence[Example], step: int) -> ScoredGroups:
        return self._draw_now(examples, step)

    def _draw_now(self, examples: Sequence[Example], step: int, attempt: int = 0) -> ScoredGroups:
        with self._meter.phase("sampling"):
            groups = self._generator.sample(examples, step, attempt)
        return self._scored(examples, groups)

    def _scored(self, examples: Sequence[Example], groups: Groups, own: Future[Columns] | None = None) -> ScoredGroups:
        prompts = [example.sequences[0].ids for example in examples]
        sampled = [
            [part for each in group for part in each.sequences_after(ids)]
            for ids, group in zip(prompts, groups, strict=True)
        ]
        self._meter.count(sampled, Purpose.SAMPLING)
        with self._meter.phase("rewards"):
            return examples, groups, self._generator.score(examples, groups, own)


@dataclass
class _InFlight:
    drawing: Drawing
    scores: Future[Columns]
    groups: Groups | None = None


class EarlierWeights(Reference):
    """The weights that train, as they were before the latest update. The next rollout is drawn from these.

    A checkpoint holds them, and a resumed run draws that rollout again. So a save never waits for tools or rewards.
    """

    def __init__(self, weights: Mapping[str, nn.Parameter]) -> None:
        super().__init__(weights.values(), on_host=True)
        self._named = weights

    def tensors(self) -> Iterator[tuple[str, nn.Parameter, Tensor]]:
        """As `Optimizer.tensors` gives them."""
        return (
            (f"earlier.{name}", each, part) for (name, each), part in zip(self._named.items(), self.parts, strict=True)
        )


class TrainingRollouts(Rollouts):
    """What is drawn from which weights follows from the step alone, and never from how long anything took."""

    def __init__(
        self,
        generator: RolloutGenerator,
        meter: ThroughputMeter,
        schedule: Schedule,
        data: Dataset,
        earlier: EarlierWeights | None,
    ) -> None:
        super().__init__(generator, meter)
        assert isinstance(schedule.settings, LagSettings)
        self._schedule, self._settings, self._data, self._earlier = schedule, schedule.settings, data, earlier
        self._next: _InFlight | None = None
        self._began = self._seconds_waited = 0.0
        self._taken, self._has_warned = 0, False

    def take(self, examples: Sequence[Example], step: int) -> ScoredGroups:
        """Step 0 is an evaluation, which has no lag."""
        if not step:
            return self._draw_now(examples, step)
        if self._taken >= _ROLLOUTS_BEFORE_WARNING:
            self.warn_of_waiting()
        if self._taken < 2:  # The first rollout also starts the workers, so it counts only if it is the only one.
            self._began, self._seconds_waited = monotonic(), 0
        self._taken += 1
        with self._counting_waits():
            return self._take_lagged(examples, step) if self._earlier else self._draw_now(examples, step)

    def spare(self, step: int, attempt: int) -> ScoredGroups:
        """A further batch of prompts for the step. It is needed at once, so it has no lag."""
        with self._counting_waits():
            return self._draw_now([self._data[row] for row in self._schedule.spare_rows(step, attempt)], step, attempt)

    @contextmanager
    def _counting_waits(self) -> Iterator[None]:
        """An evaluation's are left out, since no lag would hide them."""
        before = self._generator.hosts.seconds_waited
        yield
        self._seconds_waited += self._generator.hosts.seconds_waited - before

    def _take_lagged(self, examples: Sequence[Example], step: int) -> ScoredGroups:
        assert self._earlier
        if not self._next:  # The first of the run, or of a resumed one.
            with self._earlier.in_place():
                self._begin(examples, step)
        groups, flight, self._next = self._finish_sampling(), self._next, None
        assert flight
        # The next rollout is sampled while this one's rewards come in, unless spare batches need the sampler first.
        if not self._settings.spare_batches:
            self._begin_after(step, flight.scores)
        return self._scored(examples, groups, flight.scores)

    def before_update(self, step: int) -> None:
        """Call it once the step's batch is prepared. Until then the run may fail, and save the step before."""
        if self._earlier:
            if not self._next:
                self._begin_after(step)
            self._earlier.take_present_values()

    def before_evaluation(self) -> None:
        """An evaluation needs the samplers and the rewards for itself."""
        if self._next:
            self._finish_sampling()
            scores = [self._next.scores]
            self._generator.hosts.each(lambda: len(wait(scores).done), "The rewards had not answered.")

    def _begin_after(self, step: int, earlier_scores: Future[Columns] | None = None) -> None:
        if following := self._schedule.start_of_next_batch(step):
            self._begin([self._data[row] for row in self._schedule.rows(following)], following, earlier_scores)

    def _begin(self, examples: Sequence[Example], step: int, earlier_scores: Future[Columns] | None = None) -> None:
        @torch.no_grad()
        def score() -> Columns:
            own = drawing.own.result()
            if earlier_scores:  # A reward function gets the rollouts one at a time, and in order.
                earlier_scores.result()
            return self._generator.score_own(examples, own)

        with self._meter.phase("sampling"):
            drawing = self._generator.begin(examples, step)
            drawing.get_ahead()
        self._next = _InFlight(drawing, in_background(score))

    def _finish_sampling(self) -> Groups:
        flight = self._next
        assert flight
        assert self._earlier
        if flight.groups is None:
            weights = self._earlier.in_place() if flight.drawing.needs_policy else nullcontext()
            with self._meter.phase("sampling"), weights:
                flight.groups = self._generator.finish(flight.drawing)
        return flight.groups

    def warn_of_waiting(self) -> None:
        share = self._seconds_waited / (monotonic() - self._began)
        if self._has_warned or share <= _SHARE_TO_WARN or self._seconds_waited < _SECONDS_TO_WARN:
            return
        self._has_warned, episodes = True, self._generator.episodes
        advice = "--rollout-lag 1 hides no more than one update's time of that."
        if not self._earlier:
            advice = "With --rollout-lag 1, they work during the update."
        if reason := episodes and episodes.toolbox.why_in_this_process:
            advice += f" The tools also have no worker processes, since {reason}."
        warn(f"The device has waited {share:.0%} of the time for rewards, tools or a server. {advice}")

    def close(self) -> None:
        """Abandons the rollout in flight."""
        if self._next:
            self._next.drawing.close()
