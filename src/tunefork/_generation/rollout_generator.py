"""Rollouts: each prompt's completions from the sampler, and their scores from the rewards."""

from collections.abc import Collection, Sequence
from itertools import islice

from tunefork._core.sequences import Completion, Example, Question, Score
from tunefork._distributed.parallel import Parallel
from tunefork._generation.rewards import RewardSet
from tunefork._generation.sampling import Sampler, SamplingRequest
from tunefork._generation.settings import RolloutSettings
from tunefork._models.policy import Policy
from tunefork._models.source import ModelSource


class RolloutGenerator:
    """Every rank makes the same calls, and gets the same answers."""

    def __init__(
        self,
        policy: Policy,
        parallel: Parallel,
        rewards: RewardSet,
        settings: RolloutSettings,
        source: ModelSource,
        stop_ids: Collection[int],
    ) -> None:
        """The `rewards` have their models loaded. `stop_ids` are the data's, beside the model's own."""
        stops = {*source.stop_ids, *stop_ids}
        self.sampler = Sampler(policy, parallel, stops, settings.max_new_tokens, settings.temperature)
        self._rewards, self._settings = rewards, settings
        self._tokenizer, self._ranks = source.tokenizer, parallel.ranks

    def sample(self, examples: Sequence[Example], step: int) -> list[list[Completion]]:
        rows = [example.row for example in examples]
        # A weight can bring a record twice into one step, and its second copy must not repeat the first's samples.
        keys = [(self._settings.seed, step, row, rows[:index].count(row)) for index, row in enumerate(rows)]
        requests = [
            SamplingRequest(example.sequences[0].ids, key, self._settings.group_size)
            for example, key in zip(examples, keys, strict=True)
        ]
        return self.sampler(requests)

    def score(self, examples: Sequence[Example], completions: Sequence[Sequence[Completion]]) -> list[list[Score]]:
        questions = [_question(example) for example, group in zip(examples, completions, strict=True) for _ in group]
        flat = [completion for group in completions for completion in group]
        texts, ids = [self._text_of(each) for each in flat], [each.ids.tolist() for each in flat]
        scores = iter(self._rewards.score(questions, texts, ids, self._ranks))
        return [list(islice(scores, len(group))) for group in completions]

    def _text_of(self, completion: Completion) -> str:
        ids = completion.ids[:-1] if completion.has_stopped else completion.ids
        return self._tokenizer.decode(ids.tolist(), skip_special_tokens=True)


def _question(example: Example) -> Question:
    assert example.question is not None
    return example.question
