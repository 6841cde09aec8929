"""CPT's loss, as peft has it: each record's targets and, once for each record, the labels in the context."""

from collections.abc import Sequence
from typing import Any

from tunefork._config import TrainSettings
from tunefork._models.context_policy import ContextPolicy, WithContextLabels
from tunefork._models.policy import Policy
from tunefork._objectives.base import Batch, Group, Objective, Scout, sequences_of
from tunefork._objectives.sft import Sft
from tunefork._sequences import Example


class Cpt(Sft):
    def __init__(self, settings: TrainSettings, context_labels: int) -> None:
        super().__init__(settings)
        self._context_labels = context_labels

    def prepare(self, examples: Sequence[Example], scout: Scout, step: int) -> Batch[Group]:
        plain = super().prepare(examples, scout, step)
        groups = [Group([WithContextLabels(each.ids, each.trained)]) for each in sequences_of(plain.groups)]
        return Batch(groups, {"nll": plain.counts["nll"] + len(groups) * self._context_labels})

    def prepare_evaluation(self, examples: Sequence[Example], scout: Scout) -> Batch[Group]:
        """The context's labels are trained, so they have no part in a held-out loss."""
        return super().prepare(examples, scout, step=0)


def suited_to(policy: Policy, objective: Objective[Any, Any]) -> Objective[Any, Any]:
    """A tuned context brings its own loss."""
    if isinstance(policy, ContextPolicy):
        return Cpt(objective.settings, policy.labelled_context.target_count)
    return objective
