"""The replies of `predict` from a local model."""

from collections.abc import Collection, Iterator
from itertools import islice

import numpy as np

from tunefork._distributed.parallel import Parallel
from tunefork._evaluation.predict_settings import PredictSettings
from tunefork._evaluation.prompt_rows import Answer, Row, Sample, answer_of
from tunefork._generation.rollout_generator import SamplingOptions
from tunefork._job.building import build_generator, load_frozen_policy, load_reward_models
from tunefork._job.hardware import Hardware
from tunefork._job.job import Job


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
