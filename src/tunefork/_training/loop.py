"""The one training loop. `Loop._step` is a whole step of any method, in the order in which it happens."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tunefork._core.errors import PreparationError, RunFailedError
from tunefork._core.terminal import warn
from tunefork._data import Dataset
from tunefork._distributed.ranks import ALONE
from tunefork._objectives.base import Batch, BatchItem, Objective, StepContext, sequences_of
from tunefork._training.checkpoint_manager import CheckpointManager
from tunefork._training.evaluation import evaluate
from tunefork._training.metrics import MetricAccumulator, Metrics, Purpose, mean_metrics
from tunefork._training.micro_batching import MicroBatch, MicroBatchRunner
from tunefork._training.optimizer import Optimizer
from tunefork._training.rollouts import TrainingRollouts
from tunefork._training.router_loss import ROUTER_TERM, RouterLoss
from tunefork._training.run_logger import Callbacks
from tunefork._training.schedule import Schedule

MOST_SKIPS_IN_A_ROW = 3


@dataclass
class Loop:
    objective: Objective[Any, Any]
    context: StepContext
    runner: MicroBatchRunner
    optimizer: Optimizer
    schedule: Schedule
    data: Dataset
    eval_data: Dataset | None
    checkpoint_manager: CheckpointManager
    log: Callable[[Metrics], None]
    task_metrics: Callable[[], Metrics] | None = None
    callbacks: Callbacks = field(default_factory=lambda: Callbacks([], ALONE))
    router_loss: RouterLoss | None = None
    rollouts: TrainingRollouts | None = None
    _batch: Batch[BatchItem] | None = field(init=False, default=None)
    _steps_done: int = field(init=False)

    def run(self, steps_done: int = 0) -> int:
        """Gives the last step that was taken."""
        self._steps_done = steps_done
        try:
            if not self.checkpoint_manager.has_evaluated(steps_done):
                self.checkpoint_manager.note_evaluation(steps_done, self._evaluate_if_due(steps_done))
            while not self._has_ended():
                self._step(self._steps_done + 1)
            if self.rollouts:
                self.rollouts.warn_of_waiting()
            # A run that a callback has ended is evaluated as one that took all its steps.
            if self.eval_data and not self.checkpoint_manager.has_evaluated(step := self._steps_done):
                self.checkpoint_manager.note_evaluation(step, self._evaluate(step, self.eval_data))
        except PreparationError as error:
            self.checkpoint_manager.save_and_fail(self._steps_done, error)
        return self._steps_done

    def _has_ended(self) -> bool:
        if self._batch is not None and not self.schedule.ends_batch(self._steps_done):
            return False
        is_asked = self.callbacks.end_the_run()
        return is_asked or self._steps_done >= self.schedule.steps or self.checkpoint_manager.is_out_of_patience

    def _step(self, step: int) -> None:
        meter, optimizer = self.runner.meter, self.optimizer
        meter.restart()

        # Prepare. GRPO and PPO sample and score, and DPO runs its reference model. A rollout may serve several steps.
        starts_batch = self.schedule.ends_batch(step - 1)
        if starts_batch or self._batch is None:
            with meter.phase("data"):
                examples = [self.data[row] for row in self.schedule.rows(step)]
            with torch.no_grad():
                self._batch = self.objective.prepare(examples, self.context, step)
                if self.rollouts:
                    self.rollouts.before_update(step)
        batch, weights = self._batch, dict(self.objective.loss_weights)
        counts = dict(batch.counts)
        if self.router_loss:
            weights[ROUTER_TERM], counts[ROUTER_TERM] = (
                self.router_loss.weight,
                sum(map(len, sequences_of(batch.items))),
            )

        # Forward, backward and reduce. There is a second attempt, with smaller micro-batches, only if memory runs out.
        with optimizer.dropout.in_place(step):
            for attempt in self.runner.attempts(batch.items, Purpose.TRAINING):
                with attempt as micro_batches:
                    sums, grad_norm, loss_scale = self._forward_backward(micro_batches, weights, counts)
        self._raise_if_loss_failed()
        metrics: Metrics = mean_metrics(weights, {**sums, **batch.precomputed}, counts)
        metrics |= {"grad_norm": grad_norm, "lr": self.schedule.lr(step)}

        # Clip and update.
        if math.isfinite(metrics["loss"]) and math.isfinite(grad_norm):
            with meter.phase("optimizer"):
                optimizer.unscale_and_clip(grad_norm, loss_scale)
                optimizer.step(metrics["lr"], loss_scale)
        else:
            optimizer.skip()
            metrics["skipped"] = True
        optimizer.zero_grad()

        # Log.
        samples = batch.samples if starts_batch else ()
        self._log({"step": step, "split": "train", **metrics, "samples": samples, **meter.read()})
        self._steps_done = step
        self._fail_after_repeated_skips(step)

        # Evaluate and save. A run that was asked to stop does so in `after_step`.
        if self.schedule.ends_batch(step):
            self.checkpoint_manager.after_step(step, self._evaluate_if_due(step))

    def _forward_backward(
        self, micro_batches: Iterable[MicroBatch[BatchItem]], weights: Mapping[str, float], counts: Mapping[str, float]
    ) -> tuple[dict[str, float], float, float]:
        """Accumulates the step's gradients. Gives its sums and gradient norm, over all ranks, and the loss scale."""
        parallel, meter, router_loss = self.runner.parallel, self.runner.meter, self.router_loss
        if router_loss:
            router_loss.begin_step(micro_batches)
        # One round, unless fp16 gradients overflow.
        for loss_scale in self.optimizer.loss_scales():
            self.optimizer.zero_grad()
            accumulator = MetricAccumulator(self.runner.device)
            for micro_batch in micro_batches:
                with parallel.gradient_sync(micro_batch.is_last):
                    with meter.phase("forward"):
                        loss_sums = partial(self.objective.loss_sums, parallel.forward, micro_batch.items)
                        sums = router_loss.added_to(loss_sums, micro_batch) if router_loss else loss_sums()
                        # The counts are the whole step's, so how the step is cut cannot change its loss.
                        terms = [sums[term] * (weight / max(counts[term], 1)) for term, weight in weights.items()]
                    with meter.phase("backward"):
                        loss = torch.stack(terms).sum() * (0.0 if micro_batch.is_filler else loss_scale)
                        loss.backward()
                accumulator.add(sums, is_counted=micro_batch.is_counted)

            self.optimizer.dropout.mask_gradients()

            # Reduce. DDP or FSDP has summed the gradients by now, which leaves the sums and the norm.
            # Where several ranks hold the same gradients, one of them answers for the norm.
            accumulator.add(
                {"squared_norm": self.optimizer.squared_gradient_norm()}, is_counted=parallel.is_first_replica
            )
            totals = accumulator.all_reduce(parallel.ranks)
            squared_norm = totals.pop("squared_norm")
            # No lower scale fixes a loss that is not finite.
            if math.isfinite(squared_norm) or not all(math.isfinite(totals[term]) for term in weights):
                break
        return totals, math.sqrt(squared_norm) / loss_scale, loss_scale

    def _evaluate_if_due(self, step: int) -> Metrics | None:
        return self._evaluate(step, self.eval_data) if self.eval_data and self.schedule.evaluates_after(step) else None

    def _evaluate(self, step: int, data: Dataset) -> Metrics:
        self.runner.meter.restart()
        if self.rollouts:
            self.rollouts.before_evaluation()
        metrics = evaluate(self.objective, self.context, self.runner, data)
        self._raise_if_loss_failed()
        if self.task_metrics:
            with self.runner.meter.phase("sampling"):
                scored = self.task_metrics()
            metrics |= scored | {"by_record": metrics["by_record"] | scored["by_record"]}
        self._log({"step": step, "split": "eval", **metrics, **self.runner.meter.read()})
        return metrics

    def _log(self, line: Metrics) -> None:
        self.log(line)
        self.callbacks({name: value for name, value in line.items() if name not in ("samples", "by_record")})
        # All that is rank 0's work. The others must not wait for it in a device's collective, which soon times out.
        self.runner.parallel.ranks.barrier()

    def _raise_if_loss_failed(self) -> None:
        objective = self.objective
        if objective.runs_users_code and (failure := self.runner.parallel.ranks.any_reason(objective.failure)):
            raise PreparationError(failure)

    def _fail_after_repeated_skips(self, step: int) -> None:
        if skips := self.optimizer.counters.skips_in_a_row:
            warn(f"Step {step} changed no weight: its loss or gradient is not finite.")
        if skips >= min(MOST_SKIPS_IN_A_ROW, self.schedule.steps):
            raise RunFailedError(
                f"The loss or gradient was not finite in {skips} steps in a row, up to step {step}. "
                "Try a lower --lr, or in half precision --precision fp32."
            )
