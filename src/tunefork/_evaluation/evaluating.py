"""`eval`: a model's metrics beside its base's. The two are loaded one after the other, the base first."""

import gc
import math
import sys
from dataclasses import replace
from typing import Any, cast

from tunefork._config import ModelSettings
from tunefork._core.errors import RefusedError
from tunefork._core.phases import end_open_phases, phase
from tunefork._core.terminal import say, warn
from tunefork._data import Dataset
from tunefork._distributed.parallel import Parallel
from tunefork._evaluation.objectives import GeneratedRewards, Preferences, ReadOnce
from tunefork._evaluation.task import EvalTask
from tunefork._generation.rollout_generator import Sampling
from tunefork._job.building import build_generator, load_frozen_policy, load_reward_models
from tunefork._job.hardware import Hardware, take_hardware
from tunefork._models.location import UnreadableModelError
from tunefork._models.memory.plan import choose_plan
from tunefork._models.reference import Reference
from tunefork._models.source import ModelSource, open_model_source, rows_in_adapter
from tunefork._objectives.base import Objective
from tunefork._objectives.reward import RewardModeling, RewardSettings
from tunefork._objectives.sft import Sft
from tunefork._training.evaluation import evaluate
from tunefork._training.metrics import ThroughputMeter
from tunefork._training.micro_batching import MicroBatchRunner, TokenBudget
from tunefork._training.progress import headlines
from tunefork._training.step_context import PolicyStepContext
from tunefork._training.workload import Workload

# For each kind of judged data, what a method must take for its own loss to be defined on that data.
_JUDGED = {"pairs": ("pairs", "labels"), "labels": ("labels",)}


def evaluate_model(task: EvalTask, model_name: str) -> dict[str, Any]:
    job = task.job
    with take_hardware(job.settings, job.source, alone=True) as hardware:
        load_reward_models(job, hardware)
        end_open_phases()
        evaluator = _Evaluator(task, hardware)
        base_name = task.training.settings.model if task.training else job.source.adapter and job.source.base
        base = evaluator.evaluate_base(base_name) if base_name else None
        say(f"Evaluating {model_name}")
        model = {"name": model_name, **evaluator.evaluate(job.source, has_base=base is not None)}
    return {
        "kind": task.kind,
        "data": {"names": job.settings.data, **vars(job.data.counts), "trained_on": task.trained_count},
        "device": str(hardware.device),
        "precision": hardware.precision.name,
        "model": model,
        "base": base,
    }


class _Evaluator:
    """Its objectives outlive each model, and so remember the base's log-probabilities as their reference's."""

    def __init__(self, task: EvalTask, hardware: Hardware) -> None:
        self._task, self._hardware = task, hardware
        self._workload = Workload(task.job.data, task.job.settings, "pairs")
        self._objective = _objective_for(task)
        self._own: Objective[Any, Any] | None = None
        if (training := task.training) and training.method.takes in _JUDGED.get(task.kind, ()):
            self._own = training.method.objective(training.settings)

    def evaluate_base(self, name: str) -> dict[str, Any] | None:
        source = self._task.job.source
        try:
            base = _open_base(name, self._task)
            if base.is_reward_model != source.is_reward_model:
                say(f"The base, {name}, is no reward model, so it has no figures.")
                return None
            say(f"Evaluating the base, {name}")
            metrics = self.evaluate(base, has_base=True)
        except RefusedError as error:
            # The advice on how to name a model does not help here, since the run has named this one.
            problem = error.problem if isinstance(error, UnreadableModelError) else error
            warn(f"Going on without the base model, {name}. {problem}")
            return None
        finally:
            # A policy's modules refer to each other, so its weights would outlast it.
            gc.collect()
            self._hardware.device.empty_cache()
        for each in (metrics, metrics.get("trained_on", {})):
            each.pop("implicit_accuracy", None)
        say(f"The base has {', '.join(headlines(metrics)) or 'been measured'}.")
        return {"name": name, **metrics}

    def evaluate(self, source: ModelSource, has_base: bool) -> dict[str, Any]:
        task, context = self._task, self._load(source)
        metrics = self._measure(task.data, context, has_base)
        return metrics | ({"trained_on": self._measure(task.trained_on, context, has_base)} if task.trained_on else {})

    def _measure(self, data: Dataset, context: PolicyStepContext, has_base: bool) -> dict[str, Any]:
        kind = self._task.kind
        metrics = evaluate(self._objective, context, context.runner, data)
        samples, loss = metrics.pop("samples"), metrics.pop("loss")
        del metrics["records"]
        if kind == "replies":
            metrics |= {"loss": loss, "perplexity": math.exp(loss) if loss < 700 else math.inf}
        elif kind == "scores":
            metrics |= {"loss": loss}
        elif self._own and (has_base or not self._own.needs_reference):
            metrics["loss"] = evaluate(self._own, context, context.runner, data)["loss"]
        if not has_base:
            metrics.pop("implicit_accuracy", None)
        if isinstance(self._objective, GeneratedRewards):
            others = {name: value for name, value in metrics.items() if not name.startswith("reward/")}
            shown = [{name.replace("reward/", "metric/"): value for name, value in each.items()} for each in samples]
            metrics = self._objective.take_metrics() | others | {"samples": shown}
        # JSON has no NaN and no infinity.
        return metrics | {
            name: None for name, value in metrics.items() if isinstance(value, float) and not math.isfinite(value)
        }

    def _load(self, source: ModelSource) -> PolicyStepContext:
        job, hardware, workload = self._task.job, self._hardware, self._workload
        settings, ranks = job.settings, hardware.ranks
        policy, plan = load_frozen_policy(source, hardware, workload.text, settings.new_tokens, bool(job.toolbox))
        parallel, generator = Parallel(policy, ranks), None
        if self._task.kind in _JUDGED:
            parallel.forward = ReadOnce(policy)
        if settings.new_tokens:
            generator = build_generator(job, policy, parallel, plan, cast(Sampling, settings), job.data.stop_ids)
        # Without gradients a micro-batch keeps little, so it begins at full size and shrinks if it must.
        memory = choose_plan(settings, workload.demand(policy), lambda _: sys.maxsize, policy.device)
        budget = TokenBudget(policy, ranks, memory.micro_tokens.value)
        meter = ThroughputMeter(policy, ranks, peak_flops=math.inf)  # No utilisation is reported.
        return PolicyStepContext(MicroBatchRunner(parallel, budget, meter), Reference([], on_host=False), generator)


@phase("opening the base model")
def _open_base(name: str, task: EvalTask) -> ModelSource:
    """The base as training began with it: with the trained model's tokenizer, and quantised if that model is."""
    source, training = task.job.source, task.training
    place: dict[str, Any] = {"revision": source.base_files.commit}
    if training:
        place = {"revision": training.settings.revision, "base": training.settings.base}
    if source.config_changes or (training and training.settings.context_length):
        place["context_length"] = source.context_length
    base = open_model_source(ModelSettings(model=name, trust_remote_code=source.trust_remote_code, **place))
    if training and base.digest() not in [each.digest for each in training.inputs.of("model", "weights")]:
        raise RefusedError("It has changed since the run began with it.")
    same = {each: getattr(source, each) for each in ("tokenizer", "processor", "quantize", "unquantised")}
    rows = max(base.vocabulary_size, source.vocabulary_size, max(rows_in_adapter(source), default=0) + 1)
    return replace(base, **same, vocabulary_size=rows)


def _objective_for(task: EvalTask) -> Objective[Any, Any]:
    settings, training = task.job.settings, task.training
    if task.kind == "rewards":
        return GeneratedRewards(settings)
    if task.kind == "scores":
        centering = getattr(training.settings, "centering", 0) if training else 0
        return RewardModeling(RewardSettings.model_validate(settings.model_dump() | {"centering": centering}))
    return Sft(settings) if task.kind == "replies" else Preferences(settings)
