"""`eval`: a model's figures beside its base's. The two are loaded one after the other, the base first."""

import gc
import math
import sys
from pkgutil import resolve_name
from typing import Any

from tunefork._budget import Budget
from tunefork._devices import Device, Precision, choose_peak_flops
from tunefork._errors import RefusedError
from tunefork._evaluation import evaluate
from tunefork._jobs.reward_models import load_reward_models
from tunefork._jobs.rollouts import make_rollouts
from tunefork._jobs.using.frozen import frozen_policy, take_device
from tunefork._jobs.using.origin import base_name, open_base
from tunefork._jobs.using.preferences import Preferences, ReadOnce
from tunefork._jobs.using.request import EvalRequest
from tunefork._jobs.using.settings import EvalSettings
from tunefork._jobs.workload import Workload
from tunefork._meter import Meter
from tunefork._methods import METHODS
from tunefork._methods.preference import RewardSettings
from tunefork._methods.reinforcement import PpoSettings
from tunefork._models.memory import choose_plan
from tunefork._models.policy import Policy
from tunefork._models.reference import Reference
from tunefork._models.source import ModelSource
from tunefork._objectives.base import Objective
from tunefork._objectives.ppo import Ppo
from tunefork._objectives.reward import Reward
from tunefork._objectives.sft import Sft
from tunefork._parallel import Parallel
from tunefork._passes import Passes
from tunefork._ranks import ALONE
from tunefork._scout import ModelScout
from tunefork._terminal import say, warn

# The methods whose own loss can be had on each kind of judged data.
_OWN_LOSS = {"pairs": ("dpo", "kto"), "labels": ("kto",)}


def evaluate_model(asked: EvalSettings, request: EvalRequest) -> dict[str, Any]:
    inputs = request.inputs
    with take_device(asked, inputs.source) as (device, precision):
        if request.rewards:
            load_reward_models(request.rewards, inputs, device, precision, ALONE, asked.plain)
        examiner = _Examiner(request, device, precision)
        name = base_name(inputs.source, request.training)
        base = examiner.examine_base(name) if name else None
        say(f"Evaluating {asked.model}")
        model = {"name": asked.model, **examiner.examine(inputs.source, has_base=base is not None)}
    counts = inputs.dataset.counts
    return {
        "kind": request.kind,
        "data": {"names": asked.data, **vars(counts)},
        "device": str(device),
        "precision": precision.name,
        "model": model,
        "base": base,
    }


class _Examiner:
    """Its objectives outlive each model, and so remember the base's log-probabilities as their reference's."""

    def __init__(self, request: EvalRequest, device: Device, precision: Precision) -> None:
        self._request, self._device, self._precision = request, device, precision
        self._workload = Workload(request.inputs.dataset, request.settings, "pairs")
        self._objective = _objective_for(request)
        self._own: Objective[Any, Any] | None = None
        if (training := request.training) and training.method in _OWN_LOSS.get(request.kind, ()):
            self._own = resolve_name(METHODS[training.method].objective)(training.settings)

    def examine_base(self, name: str) -> dict[str, Any] | None:
        source = self._request.inputs.source
        try:
            base = open_base(name, source, self._request.training)
            if base.is_reward_model != source.is_reward_model:
                say(f"The base, {name}, is no reward model, so it has no figures.")
                return None
            say(f"Evaluating the base, {name}")
            figures = self.examine(base, has_base=True)
        except RefusedError as error:
            warn(f"Going on without the base model, {name}. {str(error).partition(' --model takes')[0]}")
            return None
        finally:
            # A policy's modules refer to each other, so its weights would outlast it.
            gc.collect()
            self._device.empty_cache()
        figures.pop("implicit_accuracy", None)
        return {"name": name, **figures}

    def examine(self, source: ModelSource, has_base: bool) -> dict[str, Any]:
        request, data = self._request, self._request.inputs.dataset
        policy = frozen_policy(source, self._device, self._precision, self._workload.text, request.settings.plain)
        scout = self._scout(policy)
        figures = evaluate(self._objective, scout, scout.passes, data)
        samples, loss = figures.pop("samples"), figures.pop("loss")
        del figures["records"]
        if request.kind == "replies":
            figures |= {"loss": loss, "perplexity": math.exp(loss) if loss < 700 else math.inf}
        elif request.kind == "scores":
            figures |= {"loss": loss}
        elif self._own and (has_base or not self._own.needs_reference):
            figures["loss"] = evaluate(self._own, scout, scout.passes, data)["loss"]
        if not has_base:
            figures.pop("implicit_accuracy", None)
        # JSON has no word for the others.
        figures = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        return figures | ({"samples": samples} if request.rewards else {})

    def _scout(self, policy: Policy) -> ModelScout:
        request, workload, settings = self._request, self._workload, self._request.settings
        parallel, rollouts = Parallel(policy, ALONE), None
        if request.kind in _OWN_LOSS:
            parallel.forward = ReadOnce(policy)
        if request.rewards and isinstance(settings, PpoSettings):
            rollouts = make_rollouts(policy, parallel, request.rewards, settings, request.inputs)
            rollouts.sampler.choose_path(workload.text, settings.plain)
        # Without gradients a pass keeps little, so it begins at full size and shrinks if it must.
        plan = choose_plan(settings, self._device, workload.largest_group, workload.sample, lambda _: sys.maxsize)
        budget = Budget(policy, ALONE, plan.micro_tokens.value)
        meter = Meter(policy, ALONE, choose_peak_flops(self._device, self._precision).value)
        return ModelScout(Passes(parallel, budget, meter), Reference([], on_host=False), rollouts)


def _objective_for(request: EvalRequest) -> Objective[Any, Any]:
    settings, training = request.settings, request.training
    if isinstance(settings, PpoSettings):
        return Ppo(settings)
    if request.kind == "scores":
        centering = getattr(training.settings, "centering", 0) if training else 0
        return Reward(RewardSettings.model_validate(settings.model_dump() | {"centering": centering}))
    return Sft(settings) if request.kind == "replies" else Preferences(settings)
