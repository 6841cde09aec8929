"""What a run would choose and hold, under its own settings or under changed ones."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from tunefork._checks.fast_paths import layer_gaps, make_probe
from tunefork._config import TrainSettings
from tunefork._core.sequences import OutputKind, TokenSequence
from tunefork._data.templates.encoding import cut
from tunefork._devices import Device, Precision
from tunefork._distributed.ranks import Ranks
from tunefork._generation.sampling.kv_budget import KvBudget
from tunefork._job.tokenised import TokenisedJob
from tunefork._models.adapters.building import load_trainable_model, policy_of
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.fast.patches import FastPath
from tunefork._models.fast.savings import Savings
from tunefork._models.loading import ModelFiles
from tunefork._models.memory.fake_model import FakeModel, UntraceableError
from tunefork._models.memory.footprint import (
    Footprint,
    FootprintEstimator,
    MicroBatchBytes,
    whole_expert_bytes,
)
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

T = TypeVar("T")

# The worst micro-batch is looked for in this many steps with the most tokens, and in one with the longest record.
_HEAVY_STEPS = 32
# The worst micro-batch of an evaluation is looked for among this many held-out records with the most tokens.
_HEAVY_RECORDS = 64
# For what the checks hold beside their traced passes: samples of gradients, and each kernel's own trial.
_CHECKS_ALLOWANCE = 1.1
# Four bits, and a 64th of an fp32 scale.
_NF4_BYTES = 0.5625
# What a layer of a tower holds for a patch beside its MLP's, in hidden sizes.
_TOWER_WIDTHS = 8


@dataclass(frozen=True)
class Forecast:
    ranks: int
    # None, like `micro_batch_tokens`, where the model's pass cannot be traced. `phases` are then only lower bounds.
    plan: MemoryPlan | None
    micro_batch_tokens: int | None
    # The peak of each phase of the run, in their order.
    phases: Mapping[str, Footprint]
    offloaded: int
    free: int | None
    problem: str | None = None

    @property
    def fullest_phase(self) -> str:
        return max(self.phases, key=lambda name: self.phases[name].total)

    @property
    def memory(self) -> Footprint:
        return self.phases[self.fullest_phase]

    @property
    def fits(self) -> bool | None:
        if self.free is None:
            return None
        return False if self.memory.total > self.free else None if self.problem else True

    @property
    def fits_with_room(self) -> bool:
        """With the allowance for an allocator's waste that the token budget also makes."""
        passing = ((each.total, each.activations + each.temporaries) for each in self.phases.values())
        return bool(self.fits) and all(total - own + own / USABLE_SHARE <= (self.free or 0) for total, own in passing)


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
        self._traced: dict[Hashable, Any] = {}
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
        self._heavy_held_out: list[BatchItem] = []
        if held_out := job.eval_data:
            rows = {*np.argsort(held_out.column("tokens"))[-_HEAVY_RECORDS:], held_out.column("longest").argmax()}
            self._heavy_held_out = [item for row in sorted(rows) for item in workload.items(held_out[int(row)])]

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

        def with_other_models(own: Footprint, tokens: int = 0) -> Footprint:
            passing = (teacher.at(tokens, policy) if teacher else 0) + self._tower_bytes(policy, tokens)
            return replace(own, weights=own.weights + frozen_bytes, temporaries=own.temporaries + passing)

        def fitting(savings: Savings) -> int | None:
            if free is None:
                return None
            room = free - (0 if settings.offload else state.weights) - estimator.reserved() - frozen_bytes
            return fitting_tokens(policy, room, savings, lambda each: trace_memory([each], savings).kept, teacher)

        demand = self._workload.demand(policy)
        if settings.max_length != self._workload.settings.max_length:  # The advice tries shorter ones.
            sizes = (
                policy.held_tokens(item.sequences) for step in self._cut(self._heavy_steps, settings) for item in step
            )
            demand = demand._replace(longest=max(sizes))
        loading = estimator.loading()
        phases = {"loading": replace(loading, weights=loading.weights + frozen_bytes)}
        try:
            plan = choose_plan(settings, demand, fitting, self._device)
            budget = TokenBudget(policy, Ranks(size=ranks), plan.micro_tokens.value)
            worst, accumulates = _largest_micro_batch(budget, self._cut(self._heavy_steps, settings))
            step = estimator.peak(trace_memory(worst, plan.savings), accumulates)
            phases["checks"] = self._checks(estimator, policy)
            phases["training"] = with_other_models(step, policy.held_tokens(worst))
            if any(held_out := list(self._cut([self._heavy_held_out], settings))):
                read, _ = _largest_micro_batch(budget, held_out)
                reading = estimator.without_gradients(self._trace_reading(estimator, policy, read))
                phases["evaluation"] = with_other_models(reading, policy.held_tokens(read))
            if samplings := list(self._samplings(estimator, policy, free and free - frozen_bytes)):
                phases["sampling"] = with_other_models(max(samplings, key=lambda each: each.total))
        except UntraceableError as error:
            phases["training"] = with_other_models(estimator.peak(MicroBatchBytes(0, 0, 0, 0), accumulates=False))
            return Forecast(ranks, None, None, phases, offloaded, free, problem=str(error))
        return Forecast(ranks, plan, policy.computed_tokens(worst), phases, offloaded, free)

    def _checks(self, estimator: FootprintEstimator, policy: Policy) -> Footprint:
        """The fullest of the plain pass and of the layer in fp32. They run before there is an optimizer."""
        settings, fake_model = estimator.settings, self._fake_model(estimator.settings)
        probe = self._as_text(make_probe(self._workload.text, policy))
        with fake_model.without_fast_paths(policy):
            savings = Savings(bool(settings.recompute or settings.offload_activations or whole_expert_bytes(policy)))
            plain = self._trace_memory(estimator, policy, [max(probe, key=len)], savings)
        # Alone, since DDP's buckets come later too.
        alone = estimator if estimator.is_sharded else replace(estimator, ranks=1)
        moments = [alone.backward_peak(plain, accumulates=True)]
        if estimator.precision.name != "fp32" and FastPath.LAYERS in policy.fast_paths:
            trace = partial(fake_model.trace_peak, policy, partial(layer_gaps, policy, probe))
            moments.append(alone.without_gradients(self._remembered(estimator, "one layer in fp32", [], trace)))
        weights = replace(estimator, holds_reference=False).at_rest().weights
        fullest = max(moments, key=lambda each: each.total)
        return replace(
            fullest, weights=weights, optimizer=0, temporaries=round(_CHECKS_ALLOWANCE * fullest.temporaries)
        )

    def _samplings(self, estimator: FootprintEstimator, policy: Policy, free: int | None) -> Iterator[Footprint]:
        """For the rollouts and for `--eval-metric`: a decode batch beside the pass over the longest prompt."""
        settings, job = estimator.settings, self._job
        uses = []
        if settings.new_tokens and not getattr(settings, "sampler", None):
            prompts = min(settings.batch_size, len(job.data))
            uses.append((job.data, prompts, settings.completions_per_prompt, settings.new_tokens))
        if job.metric_prompts:
            uses.append((job.metric_prompts, len(job.metric_prompts), 1, settings.metric_tokens))
        for data, prompts, group, new_tokens in uses:
            ids = data[int(data.column("longest").argmax())].sequences[0].ids
            prompt = TokenSequence(ids, np.arange(len(ids)) == len(ids) - 1)
            prefill = estimator.without_gradients(self._trace_reading(estimator, policy, [prompt]))
            rows = math.ceil(prompts * group / estimator.ranks)
            room = free and free - estimator.at_rest().total
            batch = KvBudget(policy, Ranks(), new_tokens).at_full_length(len(ids), group, rows, room)
            yield replace(prefill, kv_cache=batch.kv_cache, temporaries=prefill.temporaries + batch.temporaries)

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
        self, estimator: FootprintEstimator, policy: Policy, sequences: Sequence[TokenSequence], savings: Savings
    ) -> MicroBatchBytes:
        sequences = self._as_text(sequences)
        trace = partial(self._fake_model(estimator.settings).trace_memory, policy, sequences, savings)
        return self._remembered(estimator, (frozenset(policy.fast_paths), savings), sequences, trace)

    def _trace_reading(self, estimator: FootprintEstimator, policy: Policy, sequences: Sequence[TokenSequence]) -> int:
        sequences = self._as_text(sequences)
        trace = partial(self._fake_model(estimator.settings).trace_peak, policy, partial(policy, sequences))
        return self._remembered(estimator, "without gradients", sequences, trace)

    def _as_text(self, sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
        """An image's tokens cost the decoder what those of text cost."""
        return [TokenSequence(each.ids % self._job.source.vocabulary_size, each.trained) for each in sequences]

    def _remembered(
        self, estimator: FootprintEstimator, kind: Hashable, sequences: Sequence[TokenSequence], trace: Callable[[], T]
    ) -> T:
        settings = estimator.settings
        tokens = tuple((each.ids.tobytes(), each.trained.tobytes()) for each in sequences)
        key = settings.adapter, settings.quantize, estimator.precision, estimator.is_sharded, kind, tokens
        if key not in self._traced:
            self._traced[key] = trace()
        return self._traced[key]

    @staticmethod
    def _cut(steps: Sequence[list[BatchItem]], settings: TrainSettings) -> Iterator[list[BatchItem]]:
        """As they would be under the `max_length` of these settings."""
        for step in steps:
            shorter = ([cut(each, settings.max_length) or each for each in item.sequences] for item in step)
            limit = (settings.max_length or math.inf) + settings.new_tokens
            yield [BatchItem(sequences) for sequences in shorter if max(map(len, sequences)) <= limit]


def _largest_micro_batch(budget: TokenBudget, steps: Iterable[list[BatchItem]]) -> tuple[list[TokenSequence], bool]:
    """The one with the most tokens, and whether any rank runs more than one in a step."""
    shares = [share for step in steps for share in budget.cut(step)]
    micro_batches = [sequences_of(items) for share in shares for items in share]
    worst = max(micro_batches, key=lambda sequences: (budget.policy.held_tokens(sequences), _counts(sequences)))
    return worst, any(len(share) > 1 for share in shares)


def _counts(sequences: Sequence[TokenSequence]) -> tuple[int, int, int]:
    """Tokens, trained tokens, and the greatest length."""
    return sum(map(len, sequences)), sum(each.target_count for each in sequences), max(map(len, sequences))
