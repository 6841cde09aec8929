"""`eval`: a model's metrics beside its base's and others'. They are loaded one after the other, the base first."""

import gc
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from tunefork._config import ModelSettings
from tunefork._core.errors import RefusedError
from tunefork._core.heads import Head
from tunefork._core.kept import KeptAnswers
from tunefork._core.phases import end_open_phases, phase
from tunefork._core.terminal import say, warn
from tunefork._distributed.parallel import Parallel
from tunefork._evaluation.head_metrics import NDCG
from tunefork._evaluation.measuring import Findings, Measurer, ReadOnce
from tunefork._evaluation.page import refuse_unfit_page, write_page
from tunefork._evaluation.task import EvalTask, Records
from tunefork._evaluation.verdict import Evaluated, result_of
from tunefork._generation.rollout_generator import Sampling
from tunefork._job.building import build_generator, frozen_context, load_frozen_policy, load_reward_models
from tunefork._job.hardware import Hardware, take_hardware
from tunefork._models.location import UnreadableModelError
from tunefork._models.memory.plan import choose_plan
from tunefork._models.source import ModelSource, open_model_source, rows_in_adapter
from tunefork._training.progress import headlines
from tunefork._training.step_context import PolicyStepContext
from tunefork._training.workload import Workload

if TYPE_CHECKING:
    from tunefork._evaluation.benchmarks.running import Benchmarks


def evaluate_models(
    task: EvalTask, others: Sequence[EvalTask], benchmarks: "Benchmarks | None", report: Path | None
) -> dict[str, Any]:
    job, records = task.job, task.records
    if benchmarks:
        for each in (task, *others):
            benchmarks.refuse_unfit(each.job.source)
    if report:
        paths = {path for each in (task, *others) for path in each.job.inputs().paths()}
        refuse_unfit_page(report, paths | (benchmarks.paths if benchmarks else set()))
    with take_hardware(job.settings, job.source, alone=True) as hardware:
        evaluator = _Evaluator(hardware, benchmarks)
        base, model = evaluator.evaluate_with_base(task)
        against = [evaluator.evaluate_alone(each, like=task) for each in others]
    result = {
        "kind": records.kind if records else "benchmarks",
        "data": records and _describe(records),
        "device": str(hardware.device),
        "precision": hardware.precision.name,
        **result_of(records.kind if records else "benchmarks", model, base, against, benchmarks),
    }
    if report:
        write_page(report, result, records, model, [*filter(None, [base]), *against])
        result["report"] = str(report)
    for kept in evaluator.kept:
        kept.forget()
    return result


def _describe(records: Records) -> dict[str, Any]:
    whole, kept = (
        vars(records.job.data.counts),
        sum(each.counts.kept for each in (records.data, records.trained_on) if each),
    )
    counts = whole if kept == whole["kept"] else vars(records.data.counts) | {"kept": kept, "rows": kept}
    return {"names": records.job.settings.data, **counts, "trained_on": records.trained_count}


class _Evaluator:
    def __init__(self, hardware: Hardware, benchmarks: "Benchmarks | None") -> None:
        self._hardware, self._benchmarks = hardware, benchmarks
        # What a command that is stopped leaves for the next.
        self.kept: list[KeptAnswers] = []

    def evaluate_with_base(self, task: EvalTask) -> tuple[Evaluated | None, Evaluated]:
        source = task.job.source
        load_reward_models(task.job, self._hardware)
        end_open_phases()
        measurer = Measurer(task.records, task.training) if task.records else None
        base_name = task.training.settings.model if task.training else source.adapter and source.base
        base = self._evaluate_base(base_name, task, measurer) if base_name else None
        say(f"Evaluating {task.name}")
        return base, self._evaluate(task, source, measurer, has_base=base is not None)

    def evaluate_alone(self, task: EvalTask, like: EvalTask) -> Evaluated:
        """It is scored by the metrics of the task that it is `like`, whose models are loaded already."""
        say(f"Evaluating {task.name}")
        records = task.records and replace(task.records, job=replace(task.records.job, rewards=like.job.rewards))
        measurer = Measurer(records, None) if records else None
        return self._evaluate(replace(task, records=records), task.job.source, measurer, has_base=False)

    def _evaluate_base(self, name: str, task: EvalTask, measurer: Measurer | None) -> Evaluated | None:
        try:
            source = _open_base(name, task)
            if head := task.job.source.head:
                # Any model can be pooled, but only one with the same head has scores or labels.
                if head.kind != "vector" and not head.has_outputs_of(source.saved_head):
                    say(f"The base, {name}, is not {head.name} with the same outputs, so it has no figures.")
                    return None
                if head.kind == "vector" and (own := source.saved_head) and own.kind == "vector":
                    head = head.model_copy(update={"pooling": own.pooling})
                source = replace(source, head=head)
            elif source.is_reward_model != task.job.source.is_reward_model:
                say(f"The base, {name}, is no reward model, so it has no figures.")
                return None
            say(f"Evaluating the base, {name}")
            base = self._evaluate(replace(task, name=name), source, measurer, has_base=True)
            if head and head.kind == "vector":
                base = self._at_its_best(base, task, source, measurer)
        except RefusedError as error:
            # The advice on how to name a model does not help here, since the run has named this one.
            problem = error.problem if isinstance(error, UnreadableModelError) else error
            warn(f"Going on without the base model, {name}. {problem}")
            return None
        for each in filter(None, (base.findings, base.trained_on)):
            each.measures.pop("implicit_accuracy", None)
        values = {name: each.value for name, each in base.findings.measures.items()}
        say(f"The base has {', '.join(headlines(values)) or 'been measured'}.")
        return base

    def _at_its_best(
        self, base: Evaluated, task: EvalTask, source: ModelSource, measurer: Measurer | None
    ) -> Evaluated:
        """An embedding model's `base` has had the run's prompts, and gets its own too. Either alone could flatter the
        run: a base may not know the run's prompts, or may need them although its files name none.
        """
        own = source.saved_head or Head(kind="vector")
        assert source.head
        assert task.records
        if all(own.prompt_for(role) == source.head.prompt_for(role) for role in ("query", "document")):
            return base
        records = task.records.as_read_by(
            own.model_copy(update={"kind": "vector", "max_length": source.head.max_length})
        )
        other = self._evaluate(replace(task, name=base.name, records=records), source, measurer, has_base=True)
        with_own, with_runs = (each.findings.measures[NDCG].value for each in (other, base))
        say(
            f"The base has {NDCG} {with_own:.4f} with {'its own' if own.prompts else 'no'} prompts, and "
            f"{with_runs:.4f} with the run's. The better one is compared."
        )
        return other if with_own >= with_runs else base

    def _evaluate(self, task: EvalTask, source: ModelSource, measurer: Measurer | None, has_base: bool) -> Evaluated:
        findings, trained_on, records = Findings(), None, task.records
        self._free_memory()
        self.kept.append(kept := self._kept_for(task, source))
        if records and measurer:
            context = self._load(records, source, kept)
            findings = measurer(records.data, context, kept, has_base)
            trained_on = measurer(records.trained_on, context, kept, has_base) if records.trained_on else None
            del context
        if self._benchmarks:
            self._free_memory()
            findings.add(self._benchmarks.measure(source, self._hardware, kept))
        is_all_trained = bool(records and records.trained_count and not records.trained_on)
        return Evaluated(task.name, findings, trained_on, is_all_trained)

    def _free_memory(self) -> None:
        """A policy's modules refer to each other, so its weights would outlast it."""
        if self.kept:
            gc.collect()
            self._hardware.device.empty_cache()

    def _kept_for(self, task: EvalTask, source: ModelSource) -> KeptAnswers:
        # A checkpoint's model is in a new temporary folder each time.
        settings = task.job.settings.model_dump(mode="json", exclude={"model", "base", "micro_tokens", "workers"})
        inputs = [each.digest for each in task.job.inputs().items]
        weights = source.digest(), source.quantize, self._hardware.precision.name
        kept = KeptAnswers("evaluations", [version("tunefork"), len(self.kept), weights, settings, inputs])
        if kept.path.exists():
            say("Going on from what an earlier eval had done when it was stopped.")
        return kept

    def _load(self, records: Records, source: ModelSource, kept: KeptAnswers) -> PolicyStepContext:
        job, hardware = records.job, self._hardware
        settings, ranks = job.settings, hardware.ranks
        new_tokens = settings.new_tokens * (records.kind == "rewards")
        workload = Workload(job.data, settings, "pairs")
        policy, plan = load_frozen_policy(source, hardware, workload.text, new_tokens, bool(job.toolbox))
        parallel, generator = Parallel(policy, ranks), None
        if new_tokens:
            generator = build_generator(job, policy, parallel, plan, cast(Sampling, settings), job.data.stop_ids)
        else:
            parallel.forward = ReadOnce(policy, kept)
        # Without gradients a micro-batch keeps little, so it begins at full size and shrinks if it must.
        memory = choose_plan(settings, workload.demand(policy), lambda _: sys.maxsize, policy.device)
        return frozen_context(parallel, policy, memory.micro_tokens.value, generator)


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
