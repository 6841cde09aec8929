"""What a run would choose and hold, under its own settings or under changed ones."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch

from tunefork._checks.decoding import gathering_within
from tunefork._checks.fast_paths import layer_gaps, make_probe
from tunefork._config import TrainSettings
from tunefork._core.choices import ASKED_FOR
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import OutputKind, TokenSequence
from tunefork._data.templates.encoding import cut
from tunefork._devices import Device, Precision
from tunefork._distributed.mesh import Mesh
from tunefork._distributed.ranks import Ranks
from tunefork._generation.sampling.kv_budget import KvBudget
from tunefork._job.building import refuse_unfit_mesh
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
    Traffic,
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


class Cluster(NamedTuple):
    ranks: int
    on_host: int
    # The bytes that each rank has, before any model is loaded.
    free: int | None

    @classmethod
    def planned(cls, settings: TrainSettings, device: Device) -> Self:
        on_host = settings.nproc or len(settings.devices or [0])
        return cls(on_host * settings.nodes, on_host, free_for_each_rank(device, on_host))


class _Frozen(NamedTuple):
    """The bytes of a teacher or a reward model."""

    whole: int
    # What FSDP gathers at once: all outside the layers and a layer, each beside the buffer that it arrives in.
    gathered: int

    @classmethod
    def of(cls, model: Any, is_quantised: bool, precision: Precision) -> Self:
        def size(module: Any, packs: bool) -> int:
            each = (_NF4_BYTES if packs and weight.ndim > 1 else itemsize for weight in module.parameters())
            return round(sum(weight.numel() * one for weight, one in zip(module.parameters(), each, strict=True)))

        itemsize, layers = precision.dtype.itemsize, decoder_layers(model)
        root = size(model, False) - sum(size(layer, False) for layer in layers)
        by_layer = [size(layer, is_quantised) for layer in layers]
        return cls(root + sum(by_layer), 2 * (root + max(by_layer, default=0)))


@dataclass(frozen=True)
class Forecast:
    mesh: Mesh
    # None, like `micro_batch_tokens`, where the model's pass cannot be traced. `phases` are then only lower bounds.
    plan: MemoryPlan | None
    micro_batch_tokens: int | None
    # The peak of each phase of the run, in their order.
    phases: Mapping[str, Footprint]
    offloaded: int
    free: int | None
    checkpoint_bytes: int
    problem: str | None = None
    # What a rank keeps on the host for the largest micro-batch.
    offloaded_activations: int = 0
    # The most that a rank sends in the training passes of a step, by kind.
    sent: Mapping[str, int] = field(default_factory=dict)
    # Whether the token budget was chosen, and is more than the longest record needs.
    has_spare_budget: bool = False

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

    @property
    def is_enough(self) -> bool:
        """A token budget that was chosen fills whatever room there is, so a full device alone says nothing."""
        return self.fits_with_room or (bool(self.fits) and self.has_spare_budget)


class Forecaster:
    """Remembers its traces, since the search for advice asks for many alike."""

    def __init__(self, method: Method, job: TokenisedJob[TrainSettings], device: Device) -> None:
        settings = job.settings
        self._objective, self._head = method.objective(settings), method.head
        self.workload = workload = Workload(job.data, settings, method.takes_under(settings))
        self._job = job
        self._device = device
        self._reward_models = [
            (ModelFiles(each, torch.float32, device, score_head=True).load(empty=True), each.quantize == "nf4")
            for each in job.reward_models.values()
        ]
        judge = job.local_judge and job.local_judge.source
        self._judge = judge and (
            ModelFiles(judge, torch.float32, device, False).load(empty=True),
            judge.quantize == "nf4",
        )
        self._teacher = job.teacher and ModelFiles(job.teacher, torch.float32, device, False).load(empty=True)
        self._fake_models: dict[tuple[str, str], FakeModel] = {}
        self._traced: dict[Hashable, Any] = {}
        self._forecasts: dict[Hashable, tuple[TrainSettings, Precision, Forecast]] = {}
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

    def __call__(self, settings: TrainSettings, precision: Precision, cluster: Cluster) -> Forecast:
        """`settings` leave no part of the mesh open."""
        if (key := (settings.model_dump_json(), precision, cluster)) not in self._forecasts:
            self._device.attention_dtype = precision.dtype
            mesh, reduce_dtype = Mesh.of(settings, cluster.ranks), Precision(settings.reduce_precision).dtype
            self.refuse_unfit(settings, mesh)
            with self._fake_model(settings).on_mesh(mesh, precision, reduce_dtype) as policy:
                self._forecasts[key] = settings, precision, self._forecast(settings, policy, mesh, cluster.free)
        return self._forecasts[key][-1]

    def refuse_unfit(self, settings: TrainSettings, mesh: Mesh) -> None:
        """As the run would."""
        if not mesh.is_sharded:
            return
        fake_model = self._fake_model(settings)
        outline = fake_model.outline()
        outline.take_images(self._job.source)
        refuse_unfit_mesh(outline, mesh, settings.quantize == "nf4")
        if mesh.context > 1 and not fake_model.is_flat:
            reason = "--plain was asked for" if settings.plain else "this model cannot take it"
            raise RefusedError(f"--context-parallel needs the flat prefix forest, which is off: {reason}.")

    def least_bytes(self, settings: TrainSettings, precision: Precision, mesh: Mesh, with_host: bool = False) -> int:
        """What a rank needs to fit with room, as far as that is known without another trace, which takes seconds.

        That is its part of the models and the optimizer. At best, what an earlier pass held shrinks with a rank's
        tokens. `with_host` counts the activations that it offloaded.
        """
        whole = FootprintEstimator(self._fake_model(settings).size, settings, self._device, precision, mesh.ranks)
        own = 0 if settings.offload else whole.state().total - whole.state().gradients
        state = (own + sum(each.whole for each in self._frozen(precision))) // (mesh.shards or 1)
        tokens, passing = min(self._job.data.longest, settings.max_length or math.inf) / mesh.context, [0.0]
        for earlier, its_precision, forecast in self._forecasts.values():
            if its_precision == precision and _holds_no_more(earlier, forecast, settings, mesh):
                step = forecast.phases["training"]
                held = step.activations + step.temporaries + with_host * forecast.offloaded_activations
                passing.append(held * min(1, tokens * forecast.mesh.context / (forecast.micro_batch_tokens or 1)))
        return state + round(max(passing) / USABLE_SHARE)

    def _forecast(self, settings: TrainSettings, policy: Policy, mesh: Mesh, free: int | None) -> Forecast:
        fake_model, precision = self._fake_model(settings), policy.precision
        whole = FootprintEstimator(fake_model.size, settings, self._device, precision, mesh.ranks)
        estimator = replace(whole, model=fake_model.size_of(policy))
        if self._objective.needs_reference and estimator.keeps_reference(free and free - estimator.state().weights):
            estimator = replace(estimator, holds_reference=True)
        state = estimator.state()
        frozen = self._frozen(precision)
        frozen_bytes = sum(each.whole for each in frozen) // (mesh.shards or 1)
        frozen_bytes += _Frozen.of(*self._judge, precision).whole if self._judge else 0  # It is never sharded.
        if settings.lags_rollouts and self._device.is_host:
            frozen_bytes += state.gradients  # The weights of the rollout in flight.
        gathered = max((each.gathered for each in frozen if mesh.is_sharded), default=0)
        teacher = TeacherCost.of(self._teacher, policy) if self._teacher else None

        def with_other_models(own: Footprint, tokens: int = 0) -> Footprint:
            passing = (teacher.at(tokens, policy) if teacher else 0) + self._tower_bytes(policy, tokens) + gathered
            return replace(own, weights=own.weights + frozen_bytes, temporaries=own.temporaries + passing)

        def fitting(savings: Savings) -> int | None:
            if free is None:
                return None
            room = free - (0 if settings.offload else state.weights) - estimator.reserved() - frozen_bytes
            return fitting_tokens(policy, room, savings, partial(self._trace_kept, estimator, policy, savings), teacher)

        demand = self.workload.demand(policy)
        if settings.max_length != self.workload.settings.max_length:  # The advice tries shorter ones.
            sizes = (
                policy.held_tokens(item.sequences) for step in self._cut(self._heavy_steps, settings) for item in step
            )
            demand = demand._replace(longest=max(sizes))
        phases = {"loading": replace(whole.loading(), weights=estimator.at_rest().weights + frozen_bytes)}
        known = Forecast(mesh, None, None, phases, state.total * settings.offload, free, whole.checkpoint_bytes())
        try:
            plan = choose_plan(settings, demand, fitting, self._device)
            budget = TokenBudget(policy, Ranks(size=mesh.ranks), plan.micro_tokens.value)
            worst, micro_batches = _largest_micro_batch(budget, self._cut(self._heavy_steps, settings))
            held = self._trace_memory(estimator, policy, worst, plan.savings)
            phases["checks"] = self._checks(estimator, policy)
            phases["training"] = with_other_models(estimator.peak(held, micro_batches > 1), policy.held_tokens(worst))
            if any(held_out := list(self._cut([self._heavy_held_out], settings))):
                read, _ = _largest_micro_batch(budget, held_out)
                reading = estimator.without_gradients(self._trace_reading(estimator, policy, read, plan.savings))
                phases["evaluation"] = with_other_models(reading, policy.held_tokens(read))
            if samplings := list(self._samplings(estimator, policy, free and free - frozen_bytes, plan.savings)):
                phases["sampling"] = with_other_models(max(samplings, key=lambda each: each.total))
        except UntraceableError as error:
            phases["training"] = with_other_models(estimator.peak(MicroBatchBytes(0, 0, 0, 0), accumulates=False))
            return replace(known, problem=str(error))
        return replace(
            known,
            plan=plan,
            micro_batch_tokens=policy.computed_tokens(worst),
            offloaded_activations=held.sent[Traffic.OFFLOADED],
            sent=estimator.sent_in_a_step(held, micro_batches),
            has_spare_budget=plan.micro_tokens.reason != ASKED_FOR and plan.micro_tokens.value > demand.longest,
        )

    def _checks(self, estimator: FootprintEstimator, policy: Policy) -> Footprint:
        """The fullest of the plain pass and of the layer in fp32. They run before there is an optimizer."""
        settings, fake_model = estimator.settings, self._fake_model(estimator.settings)
        probe = self._as_text(make_probe(self.workload.text, policy))
        with fake_model.without_fast_paths(policy):
            savings = Savings(bool(settings.recompute or settings.offload_activations or whole_expert_bytes(policy)))
            plain = self._trace_memory(estimator, policy, [max(probe, key=len)], savings)
        # Alone, since DDP's buckets come later too.
        alone = estimator if estimator.is_sharded else replace(estimator, ranks=1)
        moments = [alone.backward_peak(plain, accumulates=True)]
        if estimator.precision.name != "fp32" and FastPath.LAYERS in policy.fast_paths:
            trace = partial(fake_model.trace_peak, policy, partial(layer_gaps, policy, probe), Savings())
            moments.append(alone.without_gradients(self._remembered(estimator, "one layer in fp32", [], trace)))
        weights = replace(estimator, holds_reference=False).at_rest().weights
        fullest = max(moments, key=lambda each: each.total)
        return replace(
            fullest, weights=weights, optimizer=0, temporaries=round(_CHECKS_ALLOWANCE * fullest.temporaries)
        )

    def _samplings(
        self, estimator: FootprintEstimator, policy: Policy, free: int | None, savings: Savings
    ) -> Iterator[Footprint]:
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
            prefill = estimator.without_gradients(self._trace_reading(estimator, policy, [prompt], savings))
            rows = math.ceil(prompts * group / estimator.ranks)
            room = free and free - estimator.at_rest().total
            layers = self._fake_model(settings).layer_bytes(policy)
            if room and estimator.is_sharded and gathering_within(room, layers, settings).value:
                room, prefill = room - layers, replace(prefill, temporaries=prefill.temporaries + layers)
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

    def _frozen(self, precision: Precision) -> list[_Frozen]:
        teachers = [(self._teacher, self._job.teacher.quantize == "nf4")] if self._job.teacher else []
        return [_Frozen.of(*each, precision) for each in (*teachers, *self._reward_models)]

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

    def _trace_kept(self, estimator: FootprintEstimator, policy: Policy, savings: Savings, probe: TokenSequence) -> int:
        # A recomputed layer keeps only its input, in tiles or not.
        savings = savings._replace(tile_mlps=savings.tile_mlps and not savings.recompute)
        trace = partial(self._fake_model(estimator.settings).trace_kept, policy, probe, savings)
        return self._remembered(estimator, ("kept", savings), [probe], trace)

    def _trace_reading(
        self, estimator: FootprintEstimator, policy: Policy, sequences: Sequence[TokenSequence], savings: Savings
    ) -> int:
        sequences = self._as_text(sequences)
        trace = partial(self._fake_model(estimator.settings).trace_peak, policy, partial(policy, sequences), savings)
        return self._remembered(estimator, ("without gradients", savings.tile_mlps), sequences, trace)

    def _as_text(self, sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
        """An image's tokens cost the decoder what those of text cost."""
        return [TokenSequence(each.ids % self._job.source.vocabulary_size, each.trained) for each in sequences]

    def _remembered(
        self, estimator: FootprintEstimator, kind: Hashable, sequences: Sequence[TokenSequence], trace: Callable[[], T]
    ) -> T:
        settings = estimator.settings
        tokens = tuple((each.ids.tobytes(), each.trained.tobytes()) for each in sequences)
        sharding = estimator.is_sharded and Mesh.of(settings, estimator.ranks)
        key = settings.adapter, settings.quantize, estimator.precision, sharding, kind, tokens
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


def _holds_no_more(earlier: TrainSettings, forecast: Forecast, settings: TrainSettings, mesh: Mesh) -> bool:
    """Whether the pass of the `earlier` settings holds no more for a token than that of `settings` on `mesh` would."""
    if not forecast.plan or (earlier.adapter, earlier.quantize) != (settings.adapter, settings.quantize):
        return False
    saves_as_much = all(
        is_on or getattr(settings, name) is False for name, is_on in forecast.plan.savings._asdict().items()
    )
    before = forecast.mesh
    return saves_as_much and (not before.is_sharded or (before.shards, before.experts) == (mesh.shards, mesh.experts))


def _largest_micro_batch(budget: TokenBudget, steps: Iterable[list[BatchItem]]) -> tuple[list[TokenSequence], int]:
    """The one with the most tokens, and the most that any rank runs in a step."""
    shares = [share for step in steps for share in budget.cut(step)]
    micro_batches = [sequences_of(items) for share in shares for items in share]
    worst = max(micro_batches, key=lambda sequences: (budget.policy.held_tokens(sequences), _counts(sequences)))
    return worst, max(map(len, shares))


def _counts(sequences: Sequence[TokenSequence]) -> tuple[int, int, int]:
    """Tokens, trained tokens, and the greatest length."""
    return sum(map(len, sequences)), sum(each.target_count for each in sequences), max(map(len, sequences))
