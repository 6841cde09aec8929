"""Reward models that score a policy's completions."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from tunefork._config import ModelSettings
from tunefork._core.errors import PreparationError, RefusedError
from tunefork._core.forest import cut_micro_batches
from tunefork._core.sequences import Question, TokenSequence
from tunefork._data.templates.encoding import PairEncoder, ScoringEncoder
from tunefork._distributed.ranks import Ranks
from tunefork._models.policy import Policy
from tunefork._models.source import ModelSource, open_other_model

# The ranks of a sharded model must all make as many passes.
_FILLER = TokenSequence(np.zeros(2, np.int32), np.array([False, True]))


def open_reward_model(name: str, option: str, trust_remote_code: bool) -> ModelSource:
    source = open_other_model(option, ModelSettings(model=name, trust_remote_code=trust_remote_code))
    if not (source.is_reward_model or (source.head and source.head.kind == "relevance")):
        raise RefusedError(f"{option} {name} is not a reward model. Train one with `tunefork reward`.")
    if type(source.config) in MODEL_FOR_MASKED_LM_MAPPING and not source.head:
        raise RefusedError(f"{option} {name} is an encoder of another family. Call it from {option} FILE.py:FUNCTION.")
    return source


class RewardModel:
    """Each rank scores a share. It reads text, so its tokenizer need not be the policy's."""

    def __init__(
        self, policy: Policy, encode: ScoringEncoder | PairEncoder, context_length: int | None, ranks: Ranks
    ) -> None:
        self._policy, self._encode, self._context, self._ranks = policy, encode, context_length, ranks

    @torch.no_grad()
    def __call__(self, questions: Sequence[Question], completions: Sequence[str]) -> list[float]:
        rank, size = self._ranks.rank, self._ranks.size
        own = slice(len(questions) * rank // size, len(questions) * (rank + 1) // size)
        sequences, failure = [], None
        try:
            sequences = [self._encoded(*each) for each in zip(questions[own], completions[own], strict=True)]
        except RefusedError as error:
            failure = str(error)
        # Only together can the ranks save the run.
        if failure := self._ranks.any_reason(failure):
            raise PreparationError(failure)
        scores = [0.0] * len(sequences)
        policy = self._policy
        items, size_of = [[each] for each in sequences], None if policy.shares_prefixes else policy.held_tokens
        cuts = cut_micro_batches(items, policy.device.saturating_tokens, policy.rope_regime, size_of)
        fillers = policy.max_calls_over_ranks(len(cuts)) - len(cuts)
        for cut in cuts:
            for index, score in zip(cut, policy([sequences[index] for index in cut]).tolist(), strict=True):
                scores[index] = score
        for _ in range(fillers):
            policy([_FILLER])
        return [score for share in self._ranks.all_gather_object(scores) for score in share]

    def _encoded(self, question: Question, completion: str) -> TokenSequence:
        sequence = self._encode(question, completion)
        if self._context and len(sequence) > self._context:
            raise RefusedError(
                f"The reward model reads at most {self._context:,} tokens, and {question.place} has {len(sequence):,} "
                "with its completion. Name a reward model with a longer context, or start again with a lower "
                "--max-new-tokens or --max-length."
            )
        return sequence
