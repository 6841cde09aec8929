"""Loading tasks and running them with lm-evaluation-harness, as its `simple_evaluate` would, but quietly."""

import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any
from unittest.mock import patch

import datasets
import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate

from tunefork._core.errors import RefusedError, TuneforkError, first_line
from tunefork._core.phases import phase
from tunefork._core.terminal import say
from tunefork._evaluation.benchmarks.generating import Generation
from tunefork._evaluation.benchmarks.settings import BenchmarkSettings
from tunefork._evaluation.benchmarks.task_files import GENERATED_CODE, TaskFiles

_ALLOWS_CODE = "HF_ALLOW_CODE_EVAL"


class Harness:
    def __init__(self, settings: BenchmarkSettings) -> None:
        self._settings = settings
        # Some tasks shuffle their choices with the global generators, and every model must get the same prompts.
        self._chance: Any = (
            random.Random(DEFAULT_RANDOM_SEED).getstate(),
            np.random.RandomState(DEFAULT_OTHER_SEED).get_state(),
        )
        with self._in_use():
            files = TaskFiles(settings.benchmark or [])
            self._refuse_code(files.risks)
            with phase("loading the benchmarks"), _refusing(", ".join(settings.benchmark or [])):
                loaded = files.manager.load(files.specs)
            self._chance = random.getstate(), np.random.get_state()
            self.paths, self.tasks, self.groups = files.paths, loaded["tasks"], loaded["groups"]
            if not self.tasks:
                raise RefusedError("--benchmark names no task. A group lists its members under `task`.")
            # A task that is a Python class says so only now.
            self._refuse_code(
                {name: GENERATED_CODE for name, task in self.tasks.items() if getattr(task, "UNSAFE_CODE", False)}
            )
            self.new_tokens = max([self._prepare(name, task) for name, task in self.tasks.items()])
            if limit := settings.benchmark_limit:
                sizes = [len(task.eval_docs) for task in self.tasks.values()]
                say(f"The benchmarks use {sum(min(size, limit) for size in sizes):,} of {sum(sizes):,} documents.")

    def run(self, model: Any) -> dict[str, Any]:
        """The harness's results, with every document's."""
        settings = self._settings
        with self._in_use(), phase("running the benchmarks"):
            for task in self.tasks.values():
                task.set_fewshot_seed(DEFAULT_OTHER_SEED)
            return evaluate(
                lm=model,
                task_dict={"tasks": self.tasks, "groups": self.groups},
                limit=settings.benchmark_limit,
                bootstrap_iters=0,
                apply_chat_template=settings.benchmark_chat,
                fewshot_as_multiturn=True,
                confirm_run_unsafe_code=settings.benchmark_runs_code,
            )

    def _prepare(self, name: str, task: Any) -> int:
        """Sets the shots, and tries the first document. Gives the most tokens that the task generates."""
        if getattr(task, "MULTIMODAL", False):
            raise RefusedError(f"The benchmark {name} has images or sound, and --benchmark runs tasks on text only.")
        own, asked = task.get_config("num_fewshot"), self._settings.benchmark_shots
        if own == 0 and asked:
            say(f"The benchmark {name} takes no shots, so it runs without.")
        task.set_config("num_fewshot", (own or 0) if asked is None or own == 0 else asked)
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        with _refusing(name):
            task.build_all_requests(limit=1)
            generating = [each for each in task.instances if each.request_type == "generate_until"]
            return max((Generation.of(each).most_tokens for each in generating), default=0)

    def _refuse_code(self, risks: dict[str, str]) -> None:
        if risks and not self._settings.benchmark_runs_code:
            name, risk = next(iter(risks.items()))
            raise RefusedError(
                f"The benchmark {name} {risk}, on this machine and with no sandbox. "
                "To allow that, add --benchmark-runs-code, at best inside a container."
            )

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """The harness works through global state, all of which is put back."""
        with ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            random.setstate(self._chance[0])
            np.random.set_state(self._chance[1])
            logger = logging.getLogger("lm_eval")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            if datasets.is_progress_bar_enabled():
                stack.callback(datasets.enable_progress_bars)
                datasets.disable_progress_bars()
            # It has a bar for each task, and no switch for that.
            stack.enter_context(patch("lm_eval.api.task.tqdm", lambda items, **_: items))
            # The library would report even the loading of a local file to its makers' server.
            stack.enter_context(patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False))
            allowed = str(int(self._settings.benchmark_runs_code))
            stack.enter_context(patch.dict(os.environ, {_ALLOWS_CODE: allowed}))
            stack.enter_context(redirect_stdout(sys.stderr))  # A task's `print` would spoil --json.
            yield


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    """A task's templates, functions and data set can raise anything."""
    try:
        yield
    except TuneforkError:
        raise
    except Exception as error:
        advice = "Check the task's file and --benchmark-shots."
        if isinstance(error, OSError | datasets.exceptions.DatasetsError) or "httpx" in type(error).__module__:
            advice = (
                "A data set on the hub needs a connection or a copy in the cache, and a gated one needs HF_TOKEN. "
                "A relative path in a task's file starts at the working directory."
            )
        elif isinstance(error, ImportError):
            advice = "Install the library that the task needs."
        problem = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
        raise RefusedError(f"Cannot load the benchmark {name} ({problem}). {advice}") from error
