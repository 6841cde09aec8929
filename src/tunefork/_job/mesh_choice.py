"""Choosing the mesh that the settings leave open: the simplest that fits. A run and a dry run follow the same rule."""

import math
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import torch

from tunefork._checks.configs import widths_of
from tunefork._config import TrainSettings
from tunefork._config.adapters import why_incompatible
from tunefork._core.choices import ASKED_FOR, Choice
from tunefork._core.errors import RefusedError
from tunefork._core.phases import phase
from tunefork._devices import Capability, Device, Precision
from tunefork._distributed.mesh import Mesh
from tunefork._job.forecast import Cluster, Forecast, Forecaster
from tunefork._job.hardware import Hardware
from tunefork._job.occupancy import why_ranks_idle
from tunefork._job.tokenised import TokenisedJob
from tunefork._models.loading import ModelFiles
from tunefork._models.memory.plan import free_for_each_rank
from tunefork._models.structure import decoder_layers
from tunefork._objectives.base import Method

# The settings that are filled in.
MESH_SETTINGS = "parallel", "context_parallel", "expert_parallel"
# A weight in fp32, its gradient, the copy that ranks exchange, AdamW's two moments, and a reference.
_TRAINED_BYTES = 24
# Generously, what a layer holds for a token in hidden sizes, and the head for a logit.
_LAYER_WIDTHS, _LOGIT_BYTES = 128, 32
# A run whose rough size is under this share of the memory is not traced.
_PLAIN_SHARE = 0.6
# A larger group sends more in every step, so where nothing fits it must save at least this share of the memory.
_WORTHWHILE_SAVING = 0.05


@phase("choosing the mesh")
def agree_on_mesh(
    method: Method, job: TokenisedJob[TrainSettings], hardware: Hardware, earlier: Mapping[str, Any] | None
) -> Choice[TrainSettings]:
    """The job's settings with the mesh filled in. Rank 0 chooses for all, and keeps that of the `earlier` run.json."""
    ranks, device, settings = hardware.ranks, hardware.device, job.settings
    on_hosts, frees = zip(
        *ranks.all_gather_object((ranks.local_size, free_for_each_rank(device, ranks.local_size))), strict=True
    )
    cluster = Cluster(ranks.size, math.gcd(*on_hosts), None if None in frees else min(frees))
    choice = Choice(settings, "")
    if ranks.is_first:
        choice = _kept(job, device, hardware.precision, cluster, earlier) or choose_mesh(
            job, device, hardware.precision, cluster, lambda: Forecaster(method, job, device)
        )
    # Only these, since the other settings may name each host's own files.
    filled, reason = ranks.broadcast_object((mesh_settings(choice.value), choice.reason))
    return Choice(settings.model_copy(update=filled), reason)


def mesh_settings(settings: TrainSettings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in MESH_SETTINGS}


def choose_mesh(
    job: TokenisedJob[TrainSettings],
    device: Device,
    precision: Precision,
    cluster: Cluster,
    forecaster: Callable[[], Forecaster],
) -> Choice[TrainSettings]:
    """`forecaster` is called only where the answer is not plain."""
    settings = job.settings
    if cluster.ranks == 1:
        return Choice(settings, "there is one rank")
    if settings.parallel == "auto" and (reason := why_not_sharded(settings, device)):
        return Choice(settings, f"FSDP is ruled out: {reason}")
    first, *others = _candidates(job, device, cluster)
    if not others:
        return Choice(first, ASKED_FOR)
    if cluster.free is None:
        return Choice(first, "the device does not report its free memory")
    if _rough_bytes(job, device, precision, Mesh.of(first, cluster.ranks)) <= _PLAIN_SHARE * cluster.free:
        return Choice(first, f"{'it was asked for, and ' * first.uses_fsdp}it fits with much to spare")
    return _search([first, *others], forecaster(), precision, cluster)


def why_not_sharded(settings: TrainSettings, device: Device) -> str | None:
    if settings.optimizer != "adamw":
        return f"--optimizer {settings.optimizer} needs whole weights"
    return why_incompatible(settings.adapter, settings.quantize, uses_fsdp=True) or device.lacks(Capability.FSDP)


def _candidates(job: TokenisedJob[TrainSettings], device: Device, cluster: Cluster) -> list[TrainSettings]:
    """All that keep what the user named, the simplest first. The model may yet refuse any but the first."""
    settings, ranks = job.settings, cluster.ranks
    if ranks == 1 or settings.parallel == "ddp" or why_not_sharded(settings, device):
        return [settings]
    contexts, experts = [settings.context_parallel], [settings.expert_parallel]
    if not settings.context_parallel:
        contexts += [size for size in range(2, ranks + 1) if ranks % size == 0]
    # Tokens travel to their experts in every layer, so that group stays within a host.
    in_host = math.gcd(cluster.on_host, settings.shard_size or ranks, widths_of(job.source.config).experts or 1)
    if not settings.expert_parallel and in_host > 1:
        experts.append(in_host)
    layouts = [dict(zip(MESH_SETTINGS, ("fsdp", *sizes), strict=True)) for sizes in product(contexts, experts)]
    return [settings] * (not settings.uses_fsdp) + [settings.model_copy(update=layout) for layout in layouts]


def _kept(
    job: TokenisedJob[TrainSettings],
    device: Device,
    precision: Precision,
    cluster: Cluster,
    earlier: Mapping[str, Any] | None,
) -> Choice[TrainSettings] | None:
    """The free memory varies, and another mesh rounds differently."""
    if not earlier or (earlier["device"]["name"], earlier["device"]["count"]) != (device.name, cluster.ranks):
        return None
    # These change what fits, and --plain rules out context parallelism.
    if (earlier["choices"]["precision"]["value"], earlier["layout"]["plain"]) != (precision.name, job.settings.plain):
        return None
    candidates, layout = _candidates(job, device, cluster), earlier["layout"]
    before = layout["parallel"] == "fsdp", layout.get("context_parallel"), layout.get("expert_parallel")
    same = [each for each in candidates if (each.uses_fsdp, each.context_parallel, each.expert_parallel) == before]
    return Choice(same[0], "as before the run was resumed") if same and len(candidates) > 1 else None


def _rough_bytes(job: TokenisedJob[TrainSettings], device: Device, precision: Precision, mesh: Mesh) -> float:
    """More than a rank needs for the longest record, from the models' outlines alone."""
    settings, size = job.settings, precision.dtype.itemsize
    samples = settings.new_tokens or settings.eval_metric
    sources = [job.source, *filter(None, [job.teacher]), *job.reward_models.values()]
    longest = max(int(data.column("tokens").max()) for data in job.datasets) + settings.new_tokens
    tokens, total = max(longest, settings.micro_tokens or 0), 0.0
    if job.local_judge:  # Each rank holds all of it.
        judge = ModelFiles(job.local_judge.source, torch.float32, device, False).load(empty=True)
        total += size * sum(each.numel() for each in judge.parameters())
    for source in sources:
        model = ModelFiles(source, torch.float32, device, source.is_reward_model).load(empty=True)
        widths, layers = widths_of(source.config), decoder_layers(model)
        weights, *by_layer = (sum(each.numel() for each in module.parameters()) for module in (model, *layers))
        trained, kept_widths = 0.0, 0
        if source is job.source:
            is_whole = settings.adapter == "none" or settings.modules_to_save
            narrowest = min(widths.hidden, widths.expert_intermediate or widths.hidden)
            trained = 1 if is_whole else min(1, 2 * settings.rank / narrowest)
            kept_widths = len(layers) * (_LAYER_WIDTHS if settings.recompute is False else 1)
        gathered = weights if samples else weights - sum(by_layer) + 4 * max(by_layer, default=0)
        held = weights / (mesh.shards or 1) + mesh.is_sharded * gathered
        rows = tokens if settings.plain else min(tokens, device.head_chunk_elements // widths.vocabulary + 1)
        total += held * (size + trained * _TRAINED_BYTES) + rows * widths.vocabulary * _LOGIT_BYTES
        total += tokens * widths.hidden * (size * _LAYER_WIDTHS + 4 * kept_widths)
    return total


def _search(
    candidates: list[TrainSettings], forecaster: Forecaster, precision: Precision, cluster: Cluster
) -> Choice[TrainSettings]:
    """A trace takes seconds, so a mesh that cannot fit by what is already known gets none."""
    free, traced, skipped = cluster.free or 0, list[tuple[TrainSettings, Forecast]](), list[tuple[TrainSettings, int]]()
    reason, refusals = "it fits", []
    for settings in candidates:
        mesh = Mesh.of(settings, cluster.ranks)
        # Groups that share records anyway may as well be large enough for a step to occupy them.
        if settings.context_parallel != candidates[0].context_parallel and why_ranks_idle(forecaster.workload, mesh):
            continue
        needs = [
            _need(each) for own, each in traced if own.uses_fsdp and own.expert_parallel == settings.expert_parallel
        ]
        if len(needs) > 1 and needs[-1] > (1 - _WORTHWHILE_SAVING) * needs[-2]:
            continue  # The records are not what fills the memory.
        try:
            forecaster.refuse_unfit(settings, mesh)
            least = forecaster.least_bytes(settings, precision, mesh, with_host=not settings.offload_activations)
            forecast = None if least > free else forecaster(settings, precision, cluster)
        except RefusedError as error:
            refusals.append(error)
            continue
        if not forecast:
            skipped.append((settings, least))
            reason = f"with {mesh}, a rank would need over {_size(least)}, and {_size(free)} are free"
            continue
        traced.append((settings, forecast))
        # The ranks share a host's memory, and on another cluster its size is unknown.
        needs_host = forecast.offloaded_activations and not settings.offload_activations
        if forecast.fits is None:
            return Choice(settings, f"the weights fit, and the rest cannot be traced: {forecast.problem}")
        if forecast.is_enough and not needs_host:
            return Choice(settings, reason)
        need = "offloaded activations" if needs_host else f"{_size(forecast.memory.total)} and some room"
        reason = f"with {mesh}, a rank would need {need}, and {_size(free)} are free"
    for settings in [_simplest_near_the_least(skipped)] if skipped else ():
        try:
            traced.append((settings, forecaster(settings, precision, cluster)))
        except RefusedError as error:
            refusals.append(error)
    if not traced and not skipped:
        raise refusals[0]
    if not traced:
        return Choice(skipped[0][0], f"no mesh fits that the run can take. {refusals[-1]}".rstrip("."))
    fitting = [pair for pair in traced if pair[1].fits]
    settings = _simplest_near_the_least([(each, _need(forecast)) for each, forecast in fitting or traced])
    verdict = "every mesh is short of room" if fitting else "no mesh fits"
    return Choice(settings, f"{verdict}, and this one needs about the least")


def _need(forecast: Forecast) -> int:
    return forecast.memory.total + forecast.offloaded_activations


def _simplest_near_the_least(needs: list[tuple[TrainSettings, int]]) -> TrainSettings:
    least = min(need for _, need in needs)
    return next(settings for settings, need in needs if (1 - _WORTHWHILE_SAVING) * need <= least)


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
