"""Reward models that judge a policy's completions."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from tunefork._adapters.building import load_frozen_model
from tunefork._adapters.cpt import policy_of
from tunefork._config import ModelSettings
from tunefork._data.scoring import ScoringEncoder
from tunefork._devices import Device, Precision
from tunefork._errors import PreparationError, RefusedError
from tunefork._forest import cut_micro_batches
from tunefork._jobs.inputs import Inputs
from tunefork._models.loading import move_to
from tunefork._models.source import ModelSource, open_source
from tunefork._models.startup_check import choose_fast_paths
from tunefork._ranks import Ranks
from tunefork._rewards import Rewards
from tunefork._sequences import Question, TokenSequence
from tunefork._terminal import warn


def open_reward_model(name: str, trust_remote_code: bool) -> ModelSource:
    try:
        source = open_source(ModelSettings(model=name, trust_remote_code=trust_remote_code))
    except RefusedError as error:
        raise RefusedError(f"--reward {name}: {str(error).replace('--model takes', '--reward takes')}") from None
    if not source.is_reward_model:
        raise RefusedError(f"--reward {name} is not a reward model. Train one with `tunefork reward`.")
    if type(source.config) in MODEL_FOR_MASKED_LM_MAPPING:
        raise RefusedError(f"--reward {name} is an encoder. Call it from a function: --reward FILE.py:FUNCTION.")
    return source


def load_reward_models(
    rewards: Rewards, inputs: Inputs, device: Device, precision: Precision, ranks: Ranks, plain: bool
) -> None:
    rewards.load_models(lambda name: RewardModel(inputs.reward_models[name], device, precision, ranks, plain))


class RewardModel:
    """Whole on each rank's device. It reads text, so its tokenizer need not be the policy's."""

    def __init__(self, source: ModelSource, device: Device, precision: Precision, ranks: Ranks, plain: bool) -> None:
        self._ranks, self._context = ranks, source.context_length
        self._encode = ScoringEncoder(source.tokenizer, source.stop_ids)
        self._policy = policy_of(load_frozen_model(source, device, precision), device, precision)
        move_to(self._policy, device)
        choose_fast_paths(self._policy, np.arange(40) % source.vocabulary_size, plain, ranks)

    @torch.no_grad()
    def __call__(self, questions: Sequence[Question], completions: Sequence[str]) -> list[float]:
        rank, size = self._ranks.rank, self._ranks.size
        own = slice(len(questions) * rank // size, len(questions) * (rank + 1) // size)
        sequences, failure = [], None
        try:
            sequences = [self._fitted(*each) for each in zip(questions[own], completions[own], strict=True)]
        except RefusedError as error:
            failure = str(error)
        # Only together can the ranks save the run.
        if failure := self._ranks.any_reason(failure):
            raise PreparationError(failure)
        scores = [0.0] * len(sequences)
        policy = self._policy
        for cut in cut_micro_batches([[each] for each in sequences], policy.device.saturating_tokens, policy.regime):
            for index, score in zip(cut, policy([sequences[index] for index in cut]).tolist(), strict=True):
                scores[index] = score
        return [score for share in self._ranks.gather(scores) for score in share]

    def _fitted(self, question: Question, completion: str) -> TokenSequence:
        sequence = self._encode(question, completion)
        if not self._context or len(sequence) <= self._context:
            return sequence
        warn(f"{question.place}: the reward model reads only the last {self._context:,} of {len(sequence):,} tokens.")
        return TokenSequence(sequence.ids[-self._context :], sequence.trained[-self._context :])
