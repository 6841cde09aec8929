"""What the methods that sample share: sampled and scored completions, their metrics, and the clipped surrogate loss."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import stdev
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tunefork._core.lazy import torch
from tunefork._core.sequences import Completion, Example, Score
from tunefork._core.terminal import warn
from tunefork._generation.settings import RolloutSettings
from tunefork._objectives.base import Batch, BatchItem, Objective, StepContext, upload

if TYPE_CHECKING:
    from torch import Tensor


_PROMPTS_SHOWN = 2
_COMPLETIONS_SHOWN = 4
_ROLLOUTS_BEFORE_WARNING = 3
_LARGEST_WEIGHT = 2.0

S = TypeVar("S", bound=RolloutSettings)


@dataclass(frozen=True, eq=False)
class Episode(BatchItem):
    """One completion after its prompt."""

    # By name, a number for each of its tokens.
    per_token: Mapping[str, Tensor]


def make_episodes(items: Sequence[BatchItem], per_token: Mapping[str, Sequence[Tensor]]) -> list[Episode]:
    """Under each name, `per_token` has a tensor for each item."""
    return [
        Episode(item.sequences, {name: values[number] for name, values in per_token.items()})
        for number, item in enumerate(items)
    ]


def per_token_on(device: torch.device, episodes: Sequence[Episode]) -> dict[str, Tensor]:
    """The episodes' `per_token`, each joined into one tensor of (completion tokens,), in one copy to the device."""
    names = list(episodes[0].per_token)
    table = torch.stack([torch.cat([episode.per_token[name] for episode in episodes]) for name in names])
    return dict(zip(names, upload(table, device), strict=True))


@dataclass(frozen=True)
class Rollout:
    examples: Sequence[Example]
    completions: Sequence[Sequence[Completion]]
    scores: Sequence[Sequence[Score]]

    @classmethod
    def generate(cls, examples: Sequence[Example], context: StepContext, step: int) -> Self:
        return cls(*context.rollout(examples, step))

    def tied(self, masks_cut_off: bool) -> list[bool]:
        """For each group, whether it has nothing to learn from: its rewards are all equal, or all of it is masked."""
        return [
            len({each.reward for each in scores} - {None}) < 2
            or (masks_cut_off and not any(each.has_stopped for each in completions))
            for _, completions, scores in self._groups()
        ]

    def with_ties_replaced(self, spare: Rollout, masks_cut_off: bool) -> Rollout:
        """By those of the `spare` groups that do not tie, as far as they go."""
        useful = (
            group for group, is_tied in zip(spare._groups(), spare.tied(masks_cut_off), strict=True) if not is_tied
        )
        groups = [
            next(useful, own) if is_tied else own
            for own, is_tied in zip(self._groups(), self.tied(masks_cut_off), strict=True)
        ]
        return Rollout(*zip(*groups, strict=True))

    def _groups(self) -> Iterator[tuple[Example, Sequence[Completion], Sequence[Score]]]:
        return zip(self.examples, self.completions, self.scores, strict=True)

    def cut_off(self) -> list[bool]:
        """For each of `items`."""
        return [not each.has_stopped for completions in self.completions for each in completions]

    def items(self) -> list[BatchItem]:
        """One for each completion, prompt after prompt."""
        return [
            BatchItem(completion.sequences_after(example.sequences[0].ids))
            for example, completions in zip(self.examples, self.completions, strict=True)
            for completion in completions
        ]

    def sampled_logprobs(self) -> list[Tensor]:
        """For each of `items`, what the sampler gave its tokens."""
        return [torch.from_numpy(each.logprobs) for completions in self.completions for each in completions]

    def rewards(self) -> Tensor:
        """A row for each prompt, with NaN where no reward had an opinion."""
        rows = [[torch.nan if each.reward is None else each.reward for each in row] for row in self.scores]
        return torch.tensor(rows, dtype=torch.float32)

    def batch(
        self, episodes: Sequence[Episode], counts: Mapping[str, float], known: Mapping[str, float]
    ) -> Batch[Episode]:
        """A method's own items and sums, with the rollout's metrics and samples."""
        # The tokens were drawn from the whole distribution, so their mean surprise estimates its entropy.
        logprobs = torch.cat(self.sampled_logprobs())
        counts, known = {"entropy": len(logprobs), **counts}, {"entropy": -float(logprobs.sum()), **known}
        return self._with_metrics(episodes, counts, known)

    def _with_metrics(
        self, episodes: Sequence[Episode], counts: Mapping[str, float], known: Mapping[str, float]
    ) -> Batch[Episode]:
        metrics: dict[str, list[float]] = defaultdict(list)
        for _, name, value in self.metrics():
            if value is not None:
                metrics[name].append(value)
        return Batch(
            episodes,
            {name: len(values) for name, values in metrics.items()} | dict(counts),
            {name: float(sum(values)) for name, values in metrics.items()} | dict(known),
            list(self._samples()),
        )

    def as_evaluation(self) -> Batch[Episode]:
        rewards = [each.reward for row in self.scores for each in row if each.reward is not None]
        observations = [(name, row, value, 1) for row, name, value in self.metrics() if value is not None]
        return replace(
            self._with_metrics([], {"loss": len(rewards)}, {"loss": 0.0 - sum(rewards)}), observations=observations
        )

    def metrics(self) -> Iterator[tuple[int, str, float | None]]:
        """Each value after its record's row and its name."""
        for example, completions, scores in self._groups():
            yield from ((example.row, *each) for each in _metrics_of(completions, scores))

    def _samples(self) -> Iterator[dict[str, Any]]:
        for example, completions, scores in zip(
            self.examples[:_PROMPTS_SHOWN], self.completions, self.scores, strict=False
        ):
            assert example.question is not None
            for each, score in zip(completions, scores[:_COMPLETIONS_SHOWN], strict=False):
                yield {"prompt": example.question.prompt, **shown(each, score), **_rewards_by_name(score)}


class RolloutObjective(Objective[S, Episode]):
    _rollouts = 0
    _has_had_signal = False

    def note_signal(self, has_signal: bool) -> None:
        """Call it for each training rollout, with whether its rewards prefer any completion to another."""
        self._rollouts += 1
        self._has_had_signal |= has_signal
        if self._rollouts == _ROLLOUTS_BEFORE_WARNING and not self._has_had_signal:
            masked = ", or --mask-cut-off left the completions out" * self.settings.mask_cut_off
            warn(
                f"{self._rollouts} rollouts in a row gave nothing to learn from: the rewards were equal or None"
                f"{masked}. Read samples.jsonl, and try a reward that the model can earn, or more --max-new-tokens."
            )

    def prepare_evaluation(self, examples: Sequence[Example], context: StepContext) -> Batch[Episode]:
        """Every evaluation has the same noise, so a change in the reward is a change in the model."""
        return Rollout.generate(examples, context, step=0).as_evaluation()


def shown(completion: Completion, score: Score) -> dict[str, Any]:
    """For samples.jsonl."""
    episode = completion.transcript
    return {"completion": episode.text, **episode.counts} if episode else {"completion": score.text}


def _metrics_of(completions: Sequence[Completion], scores: Sequence[Score]) -> Iterator[tuple[str, float | None]]:
    for completion, score in zip(completions, scores, strict=True):
        yield from _rewards_by_name(score).items()
        yield "no_reward", score.reward is None if score.by_reward else None
        yield from completion.transcript.counts.items() if completion.transcript else ()
        yield "completion_length", len(completion.ids)
        yield "cut_off", not completion.has_stopped
    rewards = [each.reward for each in scores if each.reward is not None]
    yield "reward_spread", stdev(rewards) if len(rewards) > 1 else None


def _rewards_by_name(score: Score) -> dict[str, float | None]:
    if not score.by_reward:
        return {}
    parts = score.by_reward if len(score.by_reward) > 1 else {}
    return {"reward": score.reward, **{f"reward/{name}": value for name, value in parts.items()}}


def clipped_surrogate(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Each token's loss, and where clipping has taken its gradient away. All are (tokens,).

    PPO's objective (Schulman et al. 2017, arXiv:1707.06347), with DAPO's separate upper bound.
    """
    ratios = log_ratios.exp()
    free, clipped = ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages
    return -torch.minimum(free, clipped), clipped < free


def truncated_weights(log_ratios: Tensor) -> tuple[Tensor, Tensor]:
    """Importance weights for tokens that were drawn off policy, and how many were truncated (Ionides 2008)."""
    ratios = log_ratios.detach().exp()
    return ratios.clamp(max=_LARGEST_WEIGHT), (ratios > _LARGEST_WEIGHT).sum(dtype=torch.float32)


def by_item(items: Sequence[BatchItem], by_sequence: Sequence[Tensor]) -> list[Tensor]:
    """An episode's branches are joined."""
    parts = iter(by_sequence)
    return [torch.cat([next(parts) for _ in item.sequences]) for item in items]
