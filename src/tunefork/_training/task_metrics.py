"""`--eval-metric`: the scores of the model's own replies to the held-out prompts."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tunefork._core.sequences import Score
from tunefork._data import Dataset
from tunefork._generation.rollout_generator import RolloutGenerator
from tunefork._objectives.rollout import shown
from tunefork._training.metrics import Metrics

_PROMPTS_AT_ONCE = 1024
_SAMPLES = 6


@dataclass(frozen=True)
class TaskMetrics:
    generator: RolloutGenerator
    prompts: Dataset

    def __call__(self) -> Metrics:
        scores: list[Score] = []
        samples: list[dict[str, Any]] = []
        for start in range(0, len(self.prompts), _PROMPTS_AT_ONCE):
            examples = [self.prompts[row] for row in range(len(self.prompts))[start : start + _PROMPTS_AT_ONCE]]
            completions = self.generator.sample(examples, step=0)
            scores += [each for (each,) in self.generator.score(examples, completions)]
            for example, (each,), score in zip(
                examples[: _SAMPLES - len(samples)], completions, scores[start:], strict=False
            ):
                assert example.question is not None
                sample = {"prompt": example.question.prompt, **shown(each, score), "answer": example.question.answer}
                samples.append(sample | mean_scores([score]))
        return {**mean_scores(scores), "samples": samples}


def mean_scores(scores: Iterable[Score]) -> dict[str, float]:
    """As `metric/NAME`, over the replies on which each has an opinion."""
    values: defaultdict[str, list[float]] = defaultdict(list)
    for score in scores:
        for name, value in score.by_reward.items():
            values[name] += [] if value is None else [value]
    return {f"metric/{name}": fmean(each) if each else float("nan") for name, each in values.items()}
