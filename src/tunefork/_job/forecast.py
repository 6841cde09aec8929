"""What a run would choose and hold, under its own settings or under changed ones."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from tunefork._config import TrainSettings
from tunefork._core.sequences import OutputKind, TokenSequence
from tunefork._data.templates.encoding import cut
from tunefork._devices import Device, Precision
from tunefork._distributed.ranks import Ranks
from tunefork._job.tokenised import TokenisedJob
from tunefork._models.adapters.building import load_trainable_model, policy_of
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.loading import ModelFiles
from tunefork._models.memory.fake_model import FakeModel, UntraceableError
from tunefork._models.memory.footprint import Footprint, FootprintEstimator, MicroBatchBytes
from tunefork._models.memory.plan import (
    USABLE_SHARE,
    MemoryPlan,
    TeacherCost,
    choose_plan,
    fitting_tokens,
    free_for_each_rank,
)
from tunefork._models.policy import Policy
from tunefork._models.structure import decoder_layers, vision_weights
from tunefork._models.vision import CACHE_BYTES
from tunefork._objectives.base import BatchItem, Method, sequences_of
from tunefork._training.micro_batching import TokenBudget
from tunefork._training.schedule import Schedule
from tunefork._training.workload import Workload

# The worst micro-batch is looked for in this many steps with the most tokens, and in one with the longest record.
_HEAVY_STEPS = 32
# Four bits, and a 64th of an fp32 scale.
_NF4_BYTES = 0.5625
# What a layer of a tower holds for a patch beside its MLP's, in hidden sizes.
_TOWER_WIDTHS = 8


@dataclass(frozen=True)
class Forecast:
    ranks: int
    # None, like `micro_batch_tokens`, where the model's pass cannot be traced. `memory` is then only a lower bound.
    plan: MemoryPlan | None
    micro_batch_tokens: int | None
    memory: Footprint
    offloaded: int
    free: int | None
    problem: str | None = None

    @property
    def fits(self) -> bool | None:
        if self.free is None:
            return None
        return False if self.memory.total > self.free else None if self.problem else True

    @property
    def fits_with_room(self) -> bool:
        """With the allowance for an allocator's waste that the token budget also makes."""
        passing = self.memory.activations + self.memory.temporaries
        return bool(self.fits) and self.memory.total - passing + passing / USABLE_SHARE <= (self.free or 0)


def ranks_on_host(settings: TrainSettings) -> int:
    return settings.nproc or len(settings.devices or [0])


class Forecaster:
    """Remembers its traces, since the search for advice asks for many alike."""

    def __init__(self, method: Method, job: TokenisedJob[TrainSettings], device: Device) -> None:
        settings = job.settings
        self._objective, self._head = method.objective(settings), method.head
        self._workload = workload = Workload(job.data, settings, method.takes_under(settings))
        self._job = job
        self._device = device
        sources = job.reward_models.values()
        models = (ModelFiles(each, torch.float32, device, score_head=True).load(empty=True) for each in sources)
        self._reward_weights = sum(weight.numel() for model in models for weight in model.parameters())
        self._teacher = job.teacher and ModelFiles(job.teacher, torch.float32, device, False).load(empty=True)
        self._fake_models: dict[tuple[str, str], FakeModel] = {}
        self._traced: dict[Hashable, MicroBatchBytes] = {}
        data = job.data
        schedule = Schedule(settings, len(data))
        counts = np.stack([data.column(name) for name in ("tokens", "trained_tokens", "longest")], axis=1)
        if settings.new_tokens:  # With every completion as long as it can be.
            group = settings.completions_per_prompt
            counts = (counts.astype(np.int64) + settings.new_tokens) * [group, group, 1]
        by_step = (counts[schedule.rows(step)] for step in range(1, schedule.steps + 1))
        tokens, trained, longest = np.array([(*step[:, :2].sum(0), step[:, 2].max()) for step in by_step]).T
        self.steps, self.tokens, self.trained_tokens = schedule.steps, int(tokens.sum()), int(trained.sum())
        heavy = sorted({*np.argsort(tokens)[-_HEAVY_STEPS:].tolist(), int(longest.argmax())})
        self._heavy_steps = [
            [item for row in schedule.rows(index + 1) for item in workload.items(data[row])] for index in heavy
        ]

    def __call__(self, settings: TrainSettings, precision: Precision) -> Forecast:
        self._device.attention_dtype = precision.dtype
        fake_model, ranks = self._fake_model(settings), ranks_on_host(settings) * settings.nodes
        estimator = FootprintEstimator(fake_model.size, settings, self._device, precision, ranks)
        free = free_for_each_rank(self._device, ranks_on_host(settings))
        if self._objective.needs_reference and estimator.keeps_reference(free and free - estimator.state().weights):
            estimator = replace(estimator, holds_reference=True)
        state = estimator.state()
        offloaded = state.total if settings.offload else 0
        policy = fake_model.policy(precision, casts_all=estimator.is_sharded)
        trace_memory = partial(self._trace_memory, estimator, policy)
        frozen_bytes = self._reward_weights * precision.dtype.itemsize + self._teacher_bytes(precision)
        teacher = TeacherCost.of(self._teacher, policy) if self._teacher else None

        def peak(worst: MicroBatchBytes, accumulates: bool, tokens: int = 0) -> Footprint:
            own = estimator.peak(worst, accumulates)
            passing = (teacher.at(tokens, policy) if teacher else 0) + self._tower_bytes(policy, tokens)
            return replace(own, weights=own.weights + frozen_bytes, temporaries=own.temporaries + passing)

        def fitting(recompute: bool) -> int | None:
            if free is None:
                return None
            room = free - (0 if settings.offload else state.weights) - estimator.reserved() - frozen_bytes
            return fitting_tokens(policy, room, lambda sequence: trace_memory([sequence], recompute).kept, teacher)

        demand = self._workload.demand(policy)
        if settings.max_length != self._workload.settings.max_length:  # The advice tries shorter ones.
            sizes = (policy.held_tokens(item.sequences) for step in self._cut_steps(settings) for item in step)
            demand = demand._replace(longest=max(sizes))
        try:
            plan = choose_plan(settings, demand, fitting)
            worst, accumulates = self._largest_micro_batch(policy, settings, ranks, plan.micro_tokens.value)
            memory = peak(trace_memory(worst, plan.recompute.value), accumulates, policy.held_tokens(worst))
        except UntraceableError as error:
            least = peak(MicroBatchBytes(0, 0, 0, 0), accumulates=False)
            return Forecast(ranks, None, None, least, offloaded, free, problem=str(error))
        return Forecast(ranks, plan, policy.computed_tokens(worst), memory, offloaded, free)

    def tower_weights(self, settings: TrainSettings) -> int:
        return sum(weight.numel() for weight in vision_weights(self._fake_model(settings).model))

    def _tower_bytes(self, policy: Policy, tokens: int) -> int:
        """What the tower holds beside its weights. One that trains keeps all of it, for each image of a micro-batch."""
        if not len(images := self._job.data.images):
            return 0
        config, size = policy.language_model.config, policy.precision.dtype.itemsize
        vision, largest = config.vision_config, images[images["patches"].argmax()]
        layer = int(largest["patches"]) * (_TOWER_WIDTHS * vision.hidden_size + 2 * vision.intermediate_size) * size
        if any(weight.requires_grad for weight in vision_weights(policy.model)):
            depth = getattr(vision, "depth", None) or vision.num_hidden_layers
            return layer * depth * min(len(images), max(1, tokens // int(largest["tokens"])))
        levels = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
        features = levels * int(images["tokens"].sum()) * config.get_text_config().hidden_size * size
        return layer + (min(features, CACHE_BYTES) if self._device.is_host else 0)

    def _teacher_bytes(self, precision: Precision) -> int:
        if not (self._teacher and self._job.teacher):
            return 0
        layers = decoder_layers(self._teacher) if self._job.teacher.quantize == "nf4" else []
        packed = sum(weight.numel() for layer in layers for weight in layer.parameters() if weight.ndim > 1)
        whole = sum(weight.numel() for weight in self._teacher.parameters()) - packed
        return round(packed * _NF4_BYTES) + whole * precision.dtype.itemsize

    def _fake_model(self, settings: TrainSettings) -> FakeModel:
        if (kind := (settings.adapter, settings.quantize)) not in self._fake_models:
            score_head = self._head is OutputKind.SCORE
            source, data, fp32 = self._job.source, self._job.data, Precision("fp32")
            model = load_trainable_model(
                ModelSpec(source, settings, data, self._device, fp32, empty=True, score_head=score_head)
            )
            self._fake_models[kind] = FakeModel(model, self._device, settings.plain, policy_of)
        return self._fake_models[kind]

    def _trace_memory(
        self, estimator: FootprintEstimator, policy: Policy, sequences: Sequence[TokenSequence], recompute: bool
    ) -> MicroBatchBytes:
        # An image's tokens cost the decoder what those of text cost.
        rows = self._job.source.vocabulary_size
        sequences = [TokenSequence(each.ids % rows, each.trained) for each in sequences]
        tokens = tuple((each.ids.tobytes(), each.trained.tobytes()) for each in sequences)
        key = (
            estimator.settings.adapter,
            estimator.settings.quantize,
            estimator.precision,
            estimator.is_sharded,
            recompute,
            tokens,
        )
        if key not in self._traced:
            self._traced[key] = self._fake_model(estimator.settings).trace_memory(policy, sequences, recompute)
        return self._traced[key]

    def _largest_micro_batch(
        self, policy: Policy, settings: TrainSettings, ranks: int, micro_tokens: int
    ) -> tuple[list[TokenSequence], bool]:
        """The one with the most tokens, and whether any rank runs more than one in a step."""
        budget = TokenBudget(policy, Ranks(size=ranks), micro_tokens)
        shares = [share for step in self._cut_steps(settings) for share in budget.cut(step)]
        micro_batches = [sequences_of(items) for share in shares for items in share]
        worst = max(micro_batches, key=lambda sequences: (policy.held_tokens(sequences), _counts(sequences)))
        return worst, any(len(share) > 1 for share in shares)

    def _cut_steps(self, settings: TrainSettings) -> Iterator[list[BatchItem]]:
        for step in self._heavy_steps:
            shorter = ([cut(each, settings.max_length) or each for each in item.sequences] for item in step)
            limit = (settings.max_length or math.inf) + settings.new_tokens
            yield [BatchItem(sequences) for sequences in shorter if max(map(len, sequences)) <= limit]


def _counts(sequences: Sequence[TokenSequence]) -> tuple[int, int, int]:
    """Tokens, trained tokens, and the greatest length."""
    return sum(map(len, sequences)), sum(each.target_count for each in sequences), max(map(len, sequences))
