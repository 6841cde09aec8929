"""An objective's loss and figures on held-out records."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from tunefork._data import Dataset
from tunefork._meter import Purpose
from tunefork._objectives.base import Group, Objective, Scout
from tunefork._passes import Passes, Work
from tunefork._tally import Tally, figures_of

# Not a function of the hardware, since a method's batch statistics depend on it.
_FEWEST_RECORDS_AT_ONCE = 64


@torch.no_grad()
def evaluate(objective: Objective[Any, Any], scout: Scout, passes: Passes, data: Dataset) -> dict[str, Any]:
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    samples: list[Mapping[str, Any]] = []
    size = max(_FEWEST_RECORDS_AT_ONCE, objective.settings.batch_size)
    for start in range(0, len(data), size):
        batch = objective.prepare_evaluation([data[row] for row in range(len(data))[start : start + size]], scout)
        counts.update(batch.counts)
        sums.update(batch.known)
        if batch.groups:
            sums.update(passes.run(batch.groups, partial(_add_up, objective, passes), Purpose.EVALUATION))
        samples = samples or list(batch.samples)
    return {**figures_of(objective.weights, sums, counts), "records": len(data), "samples": samples}


def _add_up(objective: Objective[Any, Any], passes: Passes, work: Work[Group]) -> dict[str, float]:
    tally = Tally(passes.budget.policy.device)
    for each in work:
        tally.add(objective.sums(passes.parallel.forward, each.groups), each.weight)
    return tally.read(passes.parallel.ranks)
