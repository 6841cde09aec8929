"""`eval`: a model's metrics beside its base's. The two are loaded one after the other, the base first."""

import gc
import math
import sys
from typing import Any

from tunefork._commands.common.inference import frozen_policy, take_device
from tunefork._commands.common.origin import base_name, open_base
from tunefork._commands.eval.objectives import GeneratedRewards, Preferences, ReadOnce
from tunefork._commands.eval.plan import EvalPlan
from tunefork._commands.eval.settings import EvalSettings
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import say, warn
from tunefork._devices import Device, Precision, choose_peak_flops
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import ALONE
from tunefork._generation.rewards.models import load_reward_models
from tunefork._generation.rollout_generator import RolloutGenerator
from tunefork._generation.settings import RolloutSettings
from tunefork._models.memory.plan import choose_plan
from tunefork._models.policy import Policy
from tunefork._models.reference import Reference
from tunefork._models.source import ModelSource, UnreadableModelError
from tunefork._objectives.base import Objective
from tunefork._objectives.reward.objective import RewardModeling
from tunefork._objectives.reward.settings import RewardSettings
from tunefork._objectives.sft.objective import Sft
from tunefork._training.evaluation import evaluate
from tunefork._training.micro_batching import MicroBatchRunner, TokenBudget
from tunefork._training.step_context import PolicyStepContext
from tunefork._training.throughput import ThroughputMeter
from tunefork._training.workload import Workload

# The methods whose own loss can be had on each kind of judged data.
_OWN_LOSS = {"pairs": ("dpo", "kto"), "labels": ("kto",)}


def evaluate_model(asked: EvalSettings, plan: EvalPlan, model_name: str) -> dict[str, Any]:
    inputs = plan.inputs
    with take_device(asked, inputs.source) as (device, precision):
        if plan.rewards:
            load_reward_models(plan.rewards, inputs.reward_models, device, precision, ALONE, asked.plain)
        evaluator = _Evaluator(plan, device, precision)
        name = base_name(inputs.source, plan.training)
        base = evaluator.evaluate_base(name) if name else None
        say(f"Evaluating {model_name}")
        model = {"name": model_name, **evaluator.evaluate(inputs.source, has_base=base is not None)}
    counts = inputs.dataset.counts
    return {
        "kind": plan.kind,
        "data": {"names": asked.data, **vars(counts)},
        "device": str(device),
        "precision": precision.name,
        "model": model,
        "base": base,
    }


class _Evaluator:
    """Its objectives outlive each model, and so remember the base's log-probabilities as their reference's."""

    def __init__(self, plan: EvalPlan, device: Device, precision: Precision) -> None:
        self._plan, self._device, self._precision = plan, device, precision
        self._workload = Workload(plan.inputs.dataset, plan.settings, "pairs")
        self._objective = _objective_for(plan)
        self._own: Objective[Any, Any] | None = None
        if (training := plan.training) and training.method in _OWN_LOSS.get(plan.kind, ()):
            self._own = training.settings.build_objective()

    def evaluate_base(self, name: str) -> dict[str, Any] | None:
        source = self._plan.inputs.source
        try:
            base = open_base(name, source, self._plan.training)
            if base.is_reward_model != source.is_reward_model:
                say(f"The base, {name}, is no reward model, so it has no figures.")
                return None
            say(f"Evaluating the base, {name}")
            metrics = self.evaluate(base, has_base=True)
        except RefusedError as error:
            # How to name a model is no way out here: the run has named it.
            problem = error.problem if isinstance(error, UnreadableModelError) else error
            warn(f"Going on without the base model, {name}. {problem}")
            return None
        finally:
            # A policy's modules refer to each other, so its weights would outlast it.
            gc.collect()
            self._device.empty_cache()
        metrics.pop("implicit_accuracy", None)
        return {"name": name, **metrics}

    def evaluate(self, source: ModelSource, has_base: bool) -> dict[str, Any]:
        plan, data = self._plan, self._plan.inputs.dataset
        policy = frozen_policy(source, self._device, self._precision, self._workload.text, plan.settings.plain)
        context = self._step_context(policy)
        metrics = evaluate(self._objective, context, context.runner, data)
        samples, loss = metrics.pop("samples"), metrics.pop("loss")
        del metrics["records"]
        if plan.kind == "replies":
            metrics |= {"loss": loss, "perplexity": math.exp(loss) if loss < 700 else math.inf}
        elif plan.kind == "scores":
            metrics |= {"loss": loss}
        elif self._own and (has_base or not self._own.needs_reference):
            metrics["loss"] = evaluate(self._own, context, context.runner, data)["loss"]
        if not has_base:
            metrics.pop("implicit_accuracy", None)
        if isinstance(self._objective, GeneratedRewards):
            metrics = self._objective.take_metrics() | metrics
        # JSON has no word for the others.
        metrics |= {
            name: None for name, value in metrics.items() if isinstance(value, float) and not math.isfinite(value)
        }
        return metrics | ({"samples": samples} if plan.rewards else {})

    def _step_context(self, policy: Policy) -> PolicyStepContext:
        plan, workload, settings = self._plan, self._workload, self._plan.settings
        parallel, generator = Parallel(policy, ALONE), None
        if plan.kind in _OWN_LOSS:
            parallel.forward = ReadOnce(policy)
        if plan.rewards and isinstance(settings, RolloutSettings):
            generator = RolloutGenerator(
                policy,
                parallel,
                plan.rewards,
                settings,
                plan.inputs.source,
                plan.inputs.dataset.stop_ids,
                plan.inputs.toolbox,
            )
            generator.choose_paths(workload.text, settings.plain)
        # Without gradients a micro-batch keeps little, so it begins at full size and shrinks if it must.
        memory = choose_plan(settings, workload.demand(policy), lambda _: sys.maxsize)
        budget = TokenBudget(policy, ALONE, memory.micro_tokens.value)
        meter = ThroughputMeter(policy, ALONE, choose_peak_flops(self._device, self._precision).value)
        return PolicyStepContext(MicroBatchRunner(parallel, budget, meter), Reference([], on_host=False), generator)


def _objective_for(plan: EvalPlan) -> Objective[Any, Any]:
    settings, training = plan.settings, plan.training
    if plan.kind == "rewards":
        return GeneratedRewards(settings)
    if plan.kind == "scores":
        centering = getattr(training.settings, "centering", 0) if training else 0
        return RewardModeling(RewardSettings.model_validate(settings.model_dump() | {"centering": centering}))
    return Sft(settings) if plan.kind == "replies" else Preferences(settings)
