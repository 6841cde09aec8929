"""`Plan`: every automatic choice of a job, with its reason. The checks decide it, and the job is then built from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from tunefork._checks.cache import CheckCache, describe_setup
from tunefork._checks.decoding import choose_decoding, choose_gathering
from tunefork._checks.fast_paths import FastPathCheck, ForwardPlan
from tunefork._checks.kernel_choice import Trials, best_known_kernels, choose_kernels
from tunefork._checks.nf4_advice import with_nf4_advice
from tunefork._config import TrainSettings
from tunefork._config.types import read_kernels
from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError
from tunefork._core.phases import phase
from tunefork._core.terminal import say
from tunefork._devices import Capability, choose_peak_flops
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import local_part
from tunefork._generation.sampling.sampler import DecodingPlan
from tunefork._job.hardware import Hardware
from tunefork._models.memory.plan import MemoryPlan, TeacherCost, place_reference, plan_memory, still_kept
from tunefork._models.policy import Policy
from tunefork._models.source import ModelSource
from tunefork._training.workload import Workload

_RESUMED = "as before the run was resumed"
_CHECKING = "checking the fast paths"


@dataclass(frozen=True)
class Plan:
    hardware: Mapping[str, Choice[Any]]
    forward: ForwardPlan
    # None for a job that does not sample in this process.
    decoding: DecodingPlan | None = None
    # The rest is for training.
    memory: MemoryPlan | None = None
    reference_on_host: Choice[bool] | None = None
    peak_flops: Choice[float] | None = None

    def choices(self) -> dict[str, Choice[Any]]:
        """As run.json lists them."""
        forward = self.forward
        found = {
            **self.hardware,
            **{path.value: choice for path, choice in forward.paths.items()},
            "fused_layer_count": forward.fused_layer_count,
            **{f"{operator}_kernel": choice for operator, choice in forward.kernels.items()},
            "shared_decoding": self.decoding and self.decoding.is_shared,
            "joined_weights": self.decoding and self.decoding.joins_weights,
            "kept_turns": self.decoding and self.decoding.keeps_turns,
            "gathered_sampling": self.decoding and self.decoding.gathers_once,
            **(vars(self.memory) if self.memory else {}),
            "reference_on_host": self.reference_on_host,
            "peak_flops": self.peak_flops,
        }
        return {name: choice for name, choice in found.items() if choice}

    def say_what_is_off(self) -> None:
        choices = self.choices()
        for name in (*self.forward.paths, "shared_decoding", "kept_turns"):
            if name in choices and not choices[name].value:
                say(f"{name.replace('_', ' ')} is off: {choices[name].reason}")


@dataclass(frozen=True)
class KeptChoices:
    """What a run keeps of its plan when it is resumed on the same hardware, since another choice rounds differently."""

    kernels: Mapping[str, str] | None = None
    joins_weights: bool | None = None
    # The values of the `MemoryPlan`. They follow from the free memory, which varies.
    budget: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, choices: Mapping[str, Any], budget: Mapping[str, Any] | None) -> Self:
        """`choices` are run.json's. `budget` is that of the checkpoint, if there is one."""
        values = {name: choice["value"] for name, choice in choices.items()}
        budget = budget or {name: values[name] for name in MemoryPlan.__annotations__ if name in values}
        return cls(kernels_among(choices), values.get("joined_weights"), budget)


def kernels_among(choices: Mapping[str, Any]) -> dict[str, str]:
    """By operator, from run.json's `choices`."""
    return {name.removesuffix("_kernel"): each["value"] for name, each in choices.items() if name.endswith("_kernel")}


class Planner:
    """Runs the checks on one loaded policy, which is afterwards as it was. All ranks make the same calls.

    Results are remembered for this hardware, these library versions and this model, so a second run repeats no check.
    """

    def __init__(
        self, policy: Policy, parallel: Parallel, source: ModelSource, hardware: Hardware, text: np.ndarray
    ) -> None:
        """`text` is tokens of real data."""
        self._policy, self._parallel, self._hardware, self._text = policy, parallel, hardware, text
        self._cache = CheckCache(_describe(policy, parallel, source), hardware.ranks)
        self._check = FastPathCheck(policy, parallel, text, self._cache)

    @phase(_CHECKING)
    def for_inference(self, new_tokens: int = 0, runs_tools: bool = False, has_kernels: bool = False) -> Plan:
        """With `new_tokens`, the job samples. With `has_kernels`, the kernels on the device are kept."""
        forward = self._check.choose_paths(self._hardware.is_plain)
        if not has_kernels and not self._hardware.is_plain:
            forward = best_known_kernels(self._policy, self._parallel, self._check, forward)
            forward = with_nf4_advice(self._policy, forward)
        with forward.applied(self._policy):
            return Plan(self._hardware.choices, forward, self._decoding(new_tokens, runs_tools, None))

    @phase(_CHECKING)
    def forward_for_training(self, settings: TrainSettings, trials: Trials, kept: KeptChoices) -> ForwardPlan:
        """The paths are checked with the reference kernels, and the kernels then on the paths that passed."""
        paths = self._check.choose_paths(self._hardware.is_plain)
        if self._policy.context.size > 1 and (reason := paths.why_not_flat):
            raise RefusedError(f"--context-parallel needs the flat prefix forest, which is off: {reason}.")
        forward = choose_kernels(self._policy, self._parallel, settings, self._check, paths, trials, kept.kernels)
        return forward if self._hardware.is_plain else with_nf4_advice(self._policy, forward)

    @phase("planning the memory")
    def for_training(
        self,
        forward: ForwardPlan,
        workload: Workload,
        kept: KeptChoices,
        needs_reference: bool,
        teacher: Policy | None,
    ) -> Plan:
        """The teacher and the reward models must be on the device, since the token budget is what they leave free."""
        policy, ranks, settings = self._policy, self._hardware.ranks, workload.settings
        budget = still_kept(kept.budget, settings)
        own_tokens = 0 if getattr(settings, "sampler", None) else settings.new_tokens
        new_tokens = max(own_tokens, settings.metric_tokens if settings.eval_metric else 0)
        is_reference = read_kernels(settings.kernels)[0] == "reference"
        with forward.applied(policy):
            decoding = self._decoding(new_tokens, bool(settings.tool_functions), kept.joins_weights, is_reference)
            if decoding and self._parallel.mesh.is_sharded:
                decoding = replace(decoding, gathers_once=choose_gathering(policy, self._parallel, settings))
            on_host = place_reference(policy, settings, ranks) if needs_reference else None
            # The reference, and the weights of a lagged rollout, are each a copy of the weights that train.
            copies = int(bool(on_host and (policy.device.is_host or not on_host.value)))
            copies += settings.lags_rollouts and policy.device.is_host
            memory = plan_memory(
                policy,
                settings.model_copy(update=budget),
                workload.demand(policy),
                ranks,
                copies * sum(local_part(weight).nbytes for weight in policy.trainable().values()),
                TeacherCost.of(teacher.language_model, policy) if teacher else None,
                self._cache.verdict,
            )
        memory = replace(memory, **{name: Choice(value, _RESUMED) for name, value in budget.items()})
        return Plan(self._hardware.choices, forward, decoding, memory, on_host, self.peak_flops())

    def peak_flops(self) -> Choice[float]:
        def measure() -> tuple[float, str]:
            choice = self._hardware.ranks.broadcast_object(
                choose_peak_flops(self._policy.device, self._policy.precision)
            )
            return choice.value, choice.reason

        return Choice(*self._cache.verdict(["peak FLOP/s", torch.get_num_threads()], measure))

    def _decoding(
        self, new_tokens: int, runs_tools: bool, joined: bool | None, is_reference: bool = False
    ) -> DecodingPlan | None:
        if not new_tokens:
            return None
        if self._hardware.is_plain:
            return DecodingPlan.reference("--plain was asked for")
        return choose_decoding(
            self._policy, self._parallel, self._text, self._cache, new_tokens, runs_tools, joined, is_reference
        )


def _sorted(value: object) -> str:
    """peft keeps some names in sets, whose order differs from one process to the next."""
    return repr(sorted(value) if isinstance(value, set) else value)


def _describe(policy: Policy, parallel: Parallel, source: ModelSource) -> object | None:
    """On rank 0, all that a check's result may depend on. None elsewhere, and for remote code, which can change."""
    device = policy.device
    withdrawn = [device.lacks(each) for each in (Capability.SDPA, Capability.CAUSAL_FLAG)]
    setups = parallel.ranks.all_gather_object(
        [describe_setup(device, policy.precision), withdrawn, sorted(device.proven)]
    )
    if not parallel.ranks.is_first or source.trust_remote_code:
        return None
    adapter = getattr(policy.model, "active_peft_config", None)
    return {
        "devices": setups,
        "mesh": str(parallel.mesh) if parallel.in_lockstep else None,
        # Not the shapes alone: a weight that is zero in one model could hide a fault that another model shows.
        "stored weights": source.digest(),
        "config changes": source.config_changes,
        "adapter": {name: _sorted(value) for name, value in vars(adapter).items()} if adapter else None,
        "modules": [(name, type(module).__name__) for name, module in policy.named_modules()],
        "weights": [
            (name, tuple(each.shape), each.dtype, each.requires_grad) for name, each in policy.named_parameters()
        ],
        "takes images": bool(policy.vision),
    }
