"""Sending metrics to Weights & Biases, TensorBoard and MLflow, through their own clients."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, Protocol

from tunefork._core.errors import RefusedError, first_line
from tunefork._core.terminal import warn

_SILENT_SECONDS = 300
_SECONDS_AFTER_A_FAILURE = 30


class _Client(Protocol):
    def log(self, step: int, values: Mapping[str, float], when: float) -> None: ...

    def close(self, has_failed: bool) -> None: ...


class _Wandb:
    def __init__(self, folder: Path, run_id: str, name: str, config: Mapping[str, Any], steps_done: int) -> None:
        import wandb

        self._run = wandb.init(
            id=run_id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "tunefork"),
            name=os.environ.get("WANDB_NAME", name),
            dir=folder,
            config=dict(config),
            # A resumed run may be on other hardware, and the caller may have a run of its own open.
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
        # W&B's own step only goes forward, and a resumed run does some steps again.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float], when: float) -> None:
        self._run.log({"step": step, **values})

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


class _TensorBoard:
    def __init__(self, folder: Path, run_id: str, name: str, config: Mapping[str, Any], steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides what an earlier stretch logged after its last checkpoint.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1, flush_secs=20)

    def log(self, step: int, values: Mapping[str, float], when: float) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step, when)

    def close(self, has_failed: bool) -> None:
        self._writer.close()


class _Mlflow:
    """Its store is MLFLOW_TRACKING_URI, or else its own default, which `mlflow ui` opens."""

    def __init__(self, folder: Path, run_id: str, name: str, config: Mapping[str, Any], steps_done: int) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        # MLflow lets no parameter change, so each is logged only once.
        params = [Param(key, str(value)[:500]) for key, value in config.items()]
        if given := os.environ.get("MLFLOW_RUN_ID"):
            self._id, known = given, client.get_run(given).data.params
            client.update_run(given, status="RUNNING")
            client.log_batch(given, params=[each for each in params if each.key not in known])
            return
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", "tunefork")
        found = client.get_experiment_by_name(title)
        experiment = found.experiment_id if found else client.create_experiment(title)
        if earlier := client.search_runs([experiment], f"tags.tunefork_id = '{run_id}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
            return
        self._id = client.create_run(experiment, tags={"tunefork_id": run_id}, run_name=name).info.run_id
        client.log_batch(self._id, params=params)

    def log(self, step: int, values: Mapping[str, float], when: float) -> None:
        from mlflow.entities import Metric

        now = round(when * 1000)
        metrics = [Metric(re.sub(r"[^\w./-]", "_", name), value, now, step) for name, value in values.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def close(self, has_failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if has_failed else "FINISHED")


_CLIENTS: dict[str, Callable[..., _Client]] = {"wandb": _Wandb, "tensorboard": _TensorBoard, "mlflow": _Mlflow}


def refuse_absent_trackers(names: Sequence[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise RefusedError(f"--track {name} needs its client. Install it with `pip install {name}`.")


class Trackers:
    """One that fails is named and left out, one that is slow falls behind, and training goes on."""

    def __init__(
        self, names: Sequence[str], folder: Path, run_id: str, config: Mapping[str, Any], steps_done: int
    ) -> None:
        self._senders: list[_Sender] = []
        for name in dict.fromkeys(names):
            try:
                folder.mkdir(exist_ok=True)
                client = _CLIENTS[name](folder, run_id, folder.parent.name, config, steps_done)
            except Exception as error:  # noqa: BLE001 (a client can raise anything, and the user is told)
                _warn_of(name, first_line(error))
            else:
                self._senders.append(_Sender(name, client))

    def log(self, metrics: Mapping[str, Any]) -> None:
        values = dict(_flattened(metrics["split"], {key: value for key, value in metrics.items() if key != "step"}))
        for sender in self._senders:
            sender.log(metrics["step"], values)

    def close(self, has_failed: bool) -> None:
        for sender in self._senders:
            sender.close(has_failed)


class _Sender:
    """Makes a client's calls, in order, on a thread of its own."""

    def __init__(self, name: str, client: _Client) -> None:
        self._name, self._client = name, client
        # A line's step, values and time. In the end, whether the run has failed.
        self._queue: SimpleQueue[tuple[int, Mapping[str, float], float] | bool] = SimpleQueue()
        self._has_failed = False
        self._thread = Thread(target=self._send_all, name=f"tunefork-{name}", daemon=True)
        self._thread.start()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._queue.put((step, values, time.time()))

    def close(self, has_failed: bool) -> None:
        """Waits as long as the client gets on. After a failure it waits only briefly, since a restart may be due."""
        self._queue.put(has_failed)
        while True:
            left = self._queue.qsize()
            self._thread.join(_SECONDS_AFTER_A_FAILURE if has_failed else _SILENT_SECONDS)
            if not self._thread.is_alive():
                return
            if has_failed or self._queue.qsize() == left:
                self._has_failed = True
                _warn_of(self._name, "it did not answer in time")
                return

    def _send_all(self) -> None:
        while not isinstance(line := self._queue.get(), bool):
            if not self._has_failed:
                with self._surviving():
                    self._client.log(*line)
        with self._surviving():
            self._client.close(has_failed=line)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 (as above)
            self._has_failed = True
            _warn_of(self._name, first_line(error))


def _warn_of(name: str, problem: str) -> None:
    warn(f"{name} failed and gets no more metrics: {problem}. metrics.jsonl has them all.")


def _flattened(prefix: str, metrics: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _flattened(f"{prefix}/{key}", value)
        elif isinstance(value, int | float):
            yield f"{prefix}/{key}", float(value)
