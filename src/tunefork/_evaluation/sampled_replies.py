"""The replies of `predict` from a local model."""

import math
from collections.abc import Collection, Iterator
from itertools import islice

import numpy as np
import torch

from tunefork._distributed.parallel import Parallel
from tunefork._evaluation.choices import Chooser, Chosen
from tunefork._evaluation.predict_settings import PredictSettings
from tunefork._evaluation.prompt_rows import Answer, Row, Sample, answer_of
from tunefork._generation.rollout_generator import SamplingOptions
from tunefork._job.building import build_generator, frozen_context, load_frozen_policy, load_reward_models
from tunefork._job.hardware import Hardware
from tunefork._job.job import Job
from tunefork._training.evaluation import MIN_RECORDS_AT_ONCE


class SampledReplies:
    """Every rank makes the same calls, and gets the same answers."""

    def __init__(
        self, job: Job[PredictSettings], hardware: Hardware, text: np.ndarray, limit: int, stop_ids: Collection[int]
    ) -> None:
        """Loads the models, and checks their fast paths on `text`."""
        settings, ranks = job.settings, hardware.ranks
        limit = min(limit, job.source.context_length or limit)
        load_reward_models(job, hardware)
        policy, plan = load_frozen_policy(job.source, hardware, text, limit, bool(job.toolbox))
        sampling = SamplingOptions(limit, settings.temperature, settings.seed, settings.samples, settings.top_p)
        self._generator = build_generator(job, policy, Parallel(policy, ranks), plan, sampling, stop_ids)
        self._decode_batch = max(1, self._generator.sampler.most_rows * ranks.size // settings.samples)

    def __call__(self, rows: Iterator[Row]) -> Iterator[list[Answer]]:
        """The first lines come soon. Later parts are larger, so that new prompts take the slots of finished replies."""
        size = self._decode_batch
        while part := list(islice(rows, size)):
            yield self._answers(part)
            size = 3 * self._decode_batch

    def _answers(self, rows: list[Row]) -> list[Answer]:
        examples = [each for row in rows for each in row.examples]
        completions = self._generator.sample(examples, step=0) if examples else []
        scores = self._generator.score(examples, completions) if examples else []
        groups = (
            [Sample(score, completion.transcript) for score, completion in zip(*group, strict=True)]
            for group in zip(scores, completions, strict=True)
        )
        return [answer_of(row, list(islice(groups, len(row.examples)))) for row in rows]


class ChosenReplies:
    """Answers by the likeliest of --choices. All ranks get the same answers."""

    def __init__(self, job: Job[PredictSettings], hardware: Hardware, text: np.ndarray) -> None:
        load_reward_models(job, hardware)
        policy, _ = load_frozen_policy(job.source, hardware, text)
        self._context = frozen_context(Parallel(policy, hardware.ranks), policy, policy.device.saturating_tokens)
        self._chooser = Chooser(job.settings.choices or [], job.source.tokenizer, job.source.stop_ids)
        self._metrics, self._ranks = job.rewards, hardware.ranks

    def __call__(self, rows: Iterator[Row]) -> Iterator[list[Answer]]:
        while part := list(islice(rows, MIN_RECORDS_AT_ONCE * self._ranks.size)):
            examples = [each for row in part for each in row.examples]
            with torch.no_grad():
                chosen = iter(self._chooser(examples, self._context, self._metrics, self._ranks) if examples else ())
            yield [self._answer(row, next(chosen)) if row.examples else answer_of(row, []) for row in part]

    def _answer(self, row: Row, chosen: Chosen) -> Answer:
        shares = dict(zip(self._chooser.choices, map(math.exp, chosen.log_shares), strict=True))
        return Answer(row, Sample(chosen.score).keys | {"probabilities": shares})
