"""What an objective may ask of the model while it prepares a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tunefork._meter import Purpose
from tunefork._models.reference import Reference
from tunefork._objectives.base import Group, sequences_of
from tunefork._passes import Passes, Work
from tunefork._rewards import Rewards
from tunefork._sampling import Request, Sampler
from tunefork._sequences import Completion, Example, Judgement, Question


@dataclass(frozen=True)
class Rollouts:
    """What only a method that samples has."""

    sampler: Sampler
    rewards: Rewards
    seed: int
    group_size: int
    text_of: Callable[[Completion], str]


@dataclass(frozen=True)
class ModelScout:
    passes: Passes
    reference: Reference | None = None
    rollouts: Rollouts | None = None

    def read(self, groups: Sequence[Group], temperature: float = 1.0) -> list[Tensor]:
        with self.passes.meter.phase("reading"):
            return self._read(groups, temperature)

    def read_reference(self, groups: Sequence[Group], temperature: float = 1.0) -> list[Tensor]:
        assert self.reference is not None, "the objective did not say that it needs a reference"
        with self.passes.meter.phase("reference"), self.reference.in_place():
            return self._read(groups, temperature)

    def sample(self, examples: Sequence[Example], step: int) -> list[list[Completion]]:
        assert self.rollouts is not None
        prompts = [example.sequences[0].ids for example in examples]
        rows = [example.row for example in examples]
        # A weight can bring a record twice into one step, and its second copy must not repeat the first's samples.
        keys = [(self.rollouts.seed, step, row, rows[:index].count(row)) for index, row in enumerate(rows)]
        requests = [Request(*each, self.rollouts.group_size) for each in zip(prompts, keys, strict=True)]
        with self.passes.meter.phase("sampling"):
            completions = self.rollouts.sampler(requests)
        groups = zip(prompts, completions, strict=True)
        self.passes.meter.count([[each.after(ids) for each in group] for ids, group in groups], Purpose.SAMPLING)
        return completions

    def judge(self, examples: Sequence[Example], completions: Sequence[Sequence[Completion]]) -> list[list[Judgement]]:
        assert self.rollouts is not None
        questions = [_question(example) for example, group in zip(examples, completions, strict=True) for _ in group]
        flat = [completion for group in completions for completion in group]
        texts, ids = [self.rollouts.text_of(each) for each in flat], [each.ids.tolist() for each in flat]
        with self.passes.meter.phase("rewards"):
            judgements = iter(self.rollouts.rewards.judge(questions, texts, ids, self.passes.parallel.ranks))
        return [list(islice(judgements, len(group))) for group in completions]

    def _read(self, groups: Sequence[Group], temperature: float) -> list[Tensor]:
        if not groups:
            return []
        parallel, sequences = self.passes.parallel, sequences_of(groups)
        number_of = {sequence: number for number, sequence in enumerate(sequences)}

        def read_own(work: Work[Group]) -> dict[int, np.ndarray]:
            results = [(each, parallel.forward(sequences_of(each.groups), temperature)) for each in work]
            own = [sequence for each, _ in results if each.weight for sequence in sequences_of(each.groups)]
            # The passes without weight come last, so what they gave is past the last split.
            values = torch.cat([result for _, result in results]).cpu().numpy()
            parts = np.split(values, np.cumsum([sequence.target_count for sequence in own], dtype=int))
            return {number_of[sequence]: part for sequence, part in zip(own, parts, strict=False)}

        shares = parallel.ranks.gather(self.passes.run(groups, read_own, Purpose.READING))
        found = {number: values for share in shares for number, values in share.items()}
        return [torch.from_numpy(found[number_of[sequence]]) for sequence in sequences]


def _question(example: Example) -> Question:
    assert example.question is not None
    return example.question
