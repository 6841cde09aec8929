"""`--dry-run`: a run's steps, tokens and memory, worked out without its weights, and advice if it would not fit."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import takewhile
from typing import Any

from tunefork._config import TrainSettings, flag
from tunefork._core.errors import RefusedError
from tunefork._data import Dataset
from tunefork._devices import Capability, Device, Precision, choose_device, choose_precision, find_accelerators
from tunefork._devices.planned import PlannedCard
from tunefork._distributed.mesh import Mesh
from tunefork._job.forecast import Cluster, Forecast, Forecaster
from tunefork._job.hardware import refuse_impossible_sharding
from tunefork._job.launching import read_training_job
from tunefork._job.mesh_choice import choose_mesh, mesh_settings, why_not_sharded
from tunefork._job.occupancy import refuse_idle_ranks, why_ranks_idle
from tunefork._job.tokenised import TokenisedJob
from tunefork._models.memory.plan import MemoryPlan
from tunefork._objectives.methods import METHODS


def plan_run(method: str, settings: TrainSettings) -> dict[str, Any]:
    job, _ = read_training_job(method, settings)
    settings = job.settings
    device: Device
    if settings.memory:
        device = PlannedCard(settings.memory)
    else:  # The first of --devices stands for all of them.
        device = choose_device(settings.device, settings.devices[0] if settings.devices else None).value
    with device.in_use():
        cluster = Cluster.planned(settings, device)
        refuse_impossible_sharding(settings, device, cluster.ranks)
        precision = choose_precision(settings.precision, device).value
        forecaster = Forecaster(METHODS[method], job, device)
        chosen = choose_mesh(job, device, precision, cluster, lambda: forecaster)
        settings = chosen.value
        refuse_idle_ranks(forecaster.workload, Mesh.of(settings, cluster.ranks), is_resumed=False)
        forecast = forecaster(settings, precision, cluster)
        adviser = Adviser(forecaster, replace(job, settings=settings), precision, device, cluster)
        advice = adviser.options() if forecast.fits is False else []
    choices = asdict(forecast.plan) if forecast.plan else dict.fromkeys(MemoryPlan.__annotations__)
    return {
        "device": {
            "type": "accelerator" if settings.memory else device.type,
            "vendor": device.vendor,
            "name": device.name,
        },
        "precision": precision.name,
        "ranks": cluster.ranks,
        "parallel": ("fsdp" if settings.uses_fsdp else "ddp") if cluster.ranks > 1 or settings.offload else None,
        "context_parallel": forecast.mesh.context,
        "expert_parallel": forecast.mesh.experts,
        "mesh": {"value": str(forecast.mesh), "reason": chosen.reason},
        "steps": forecaster.steps,
        "tokens": forecaster.tokens,
        "trained_tokens": forecaster.trained_tokens,
        "tokens_are_upper_bounds": bool(settings.new_tokens),
        "images": len(job.data.images),
        "tower_weights": forecaster.tower_weights(settings) if job.source.needs_tower else 0,
        **choices,
        "largest_pass_tokens": forecast.micro_batch_tokens,
        "memory_bytes": {**asdict(forecast.memory), "total": forecast.memory.total},
        "fullest_phase": forecast.fullest_phase,
        "phase_bytes": {name: each.total for name, each in forecast.phases.items()},
        "why_no_activations": forecast.problem,
        "offloaded_bytes": forecast.offloaded,
        "offloaded_activation_bytes": forecast.offloaded_activations,
        "sent_bytes": dict(forecast.sent) or None,
        "checkpoint_bytes": forecast.checkpoint_bytes,
        "free_memory_bytes": forecast.free,
        "fits": forecast.fits,
        "advice": advice,
    }


Changes = dict[str, Any]
# The most devices that a host commonly has.
_RANKS_ON_A_LARGE_HOST = 8


@dataclass(frozen=True)
class Adviser:
    forecast: Forecaster
    # With the mesh that was chosen.
    job: TokenisedJob[TrainSettings]
    precision: Precision
    device: Device
    cluster: Cluster

    @property
    def settings(self) -> TrainSettings:
        return self.job.settings

    @property
    def data(self) -> Dataset:
        return self.job.data

    def options(self) -> list[dict[str, Any]]:
        """Each option is enough alone. Those that keep the run's result come first."""
        lean = self._lean()
        if lean and (found := self._first_to_fit([*({name: value} for name, value in lean.items()), lean])):
            return found
        if self.cluster.ranks > 1 and (found := self._first_to_fit(self._with_best_mesh(lean))):
            return found
        cheaper = self._cheaper()
        singles = [[{name: value}, {name: value, "recompute": True}] for name, value in cheaper.items()]
        found = self._best_of_each(lean, [*self._spreads(lean), *singles, self._shorter()])
        # Not everyone has more devices, so the search goes on until one device will do.
        if not cheaper or any("nproc" not in option["settings"] for option in found):
            return found
        cheapest = [lean | cheaper, *([lean | cheaper | {"quantize": "nf4"}] if "adapter" in cheaper else [])]
        ladders = [self._shorter()] if found else [*self._spreads(cheapest[-1]), self._shorter()]
        return found + (self._first_to_fit(cheapest) or self._best_of_each(cheapest[-1], ladders))

    def _lean(self) -> Changes:
        """The changes that only cost speed: the smallest token budget, and the savings that were turned down."""
        plan = self._under({}).plan
        changes: Changes = {}
        if plan and plan.micro_tokens.value > self.data.longest:
            changes["micro_tokens"] = self.data.longest
        if plan and not plan.recompute.value:
            changes["recompute"] = True
        refused = (name for name in ("tile_mlps", "offload_activations") if getattr(self.settings, name) is False)
        changes |= dict.fromkeys(refused, True)
        return changes

    def _cheaper(self) -> Changes:
        changes: Changes = {}
        if self.precision.name == "fp32" and not self.device.lacks(Capability.BF16):
            changes["precision"] = "bf16"
        if self.settings.adapter == "none":
            changes["adapter"] = "lora"
        elif self.settings.quantize == "none":
            changes["quantize"] = "nf4"
        return changes

    def _spreads(self, common: Changes) -> list[Iterable[Changes]]:
        # The CPU's ranks share one memory, so more of them gain nothing.
        if self.device.is_host or why_not_sharded(self.settings, self.device):
            return []
        most = max(len(find_accelerators()), _RANKS_ON_A_LARGE_HOST)
        now = self.cluster.on_host
        # --devices fixes the number of ranks.
        counts = (
            [] if self.settings.devices else [count for count in range(now + 1, most + 1) if count.bit_count() == 1]
        )
        more: list[Changes] = [{"nproc": count} for count in counts]
        if self.settings.shard_size:
            more = [each | {"shard_size": each["nproc"] * self.settings.nodes} for each in more]
            more.insert(0, {"shard_size": self.cluster.ranks})
        ladder = (changes for each in more for changes in self._with_best_mesh(common | each))
        return [ladder] if self.settings.offload else [ladder, [{"parallel": "fsdp", "offload": True}]]

    def _with_best_mesh(self, changes: Changes) -> Iterator[Changes]:
        """The changes, and the mesh that a run would choose under them if none were named."""
        settings, precision = self._changed(changes)
        if why_not_sharded(settings, self.device):
            return
        free = settings.model_copy(update={"parallel": "fsdp", "context_parallel": None, "expert_parallel": None})
        job, cluster = replace(self.job, settings=free), self._cluster_of(settings)
        with suppress(RefusedError):
            best = mesh_settings(choose_mesh(job, self.device, precision, cluster, lambda: self.forecast).value)
            yield {name: value or 1 for name, value in best.items() if value or getattr(settings, name)} | changes

    def _cluster_of(self, settings: TrainSettings) -> Cluster:
        """The free memory is not read again, since it varies."""
        return Cluster.planned(settings, self.device)._replace(free=self.cluster.free)

    def _shorter(self) -> Iterator[Changes]:
        """Powers of two, as long as most records keep a trained token."""
        if self.settings.new_tokens:
            return
        first_targets = sorted(int(example.sequences[0].trained.argmax()) for example in self.data)
        lengths = (2**power for power in range((self.data.longest - 1).bit_length() - 1, 0, -1))
        for length in takewhile(lambda length: length > first_targets[len(first_targets) // 2], lengths):
            has_budget = self.settings.micro_tokens or "micro_tokens" in self._lean()
            yield {"max_length": length} | ({"micro_tokens": length} if has_budget else {})

    def _best_of_each(self, common: Changes, ladders: Iterable[Iterable[Changes]]) -> list[dict[str, Any]]:
        return [found for ladder in ladders for found in self._first_to_fit(common | each for each in ladder)]

    def _first_to_fit(self, ladder: Iterable[Changes]) -> list[dict[str, Any]]:
        for changes in ladder:
            settings, precision = self._changed(changes)
            mesh = Mesh.of(settings, self._cluster_of(settings).ranks)
            if self.forecast.least_bytes(settings, precision, mesh) > (self.cluster.free or 0):
                continue
            if why_ranks_idle(self.forecast.workload, mesh):
                continue
            with suppress(RefusedError):
                if (forecast := self._under(changes)).fits_with_room:
                    return [{"flags": _flags(changes), "settings": changes, "total_bytes": forecast.memory.total}]
        return []

    def _under(self, changes: Changes) -> Forecast:
        settings, precision = self._changed(changes)
        return self.forecast(settings, precision, self._cluster_of(settings))

    def _changed(self, changes: Changes) -> tuple[TrainSettings, Precision]:
        return self.settings.model_copy(update=changes), Precision(changes.get("precision", self.precision.name))


def _flags(changes: Changes) -> str:
    return " ".join(flag(name) if value is True else f"{flag(name)} {value}" for name, value in changes.items())
