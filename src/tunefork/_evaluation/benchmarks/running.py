"""What `eval` asks of the benchmarks. lm-evaluation-harness is an extra, so it is imported only here, and late."""

from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tunefork._core.errors import RefusedError
from tunefork._core.kept import KeptAnswers
from tunefork._core.phases import phase
from tunefork._core.terminal import warn
from tunefork._evaluation.benchmarks.settings import BenchmarkSettings
from tunefork._job.hardware import Hardware
from tunefork._models.source import ModelSource
from tunefork._runs.intervals import Measure


class Benchmarks:
    """It loads the tasks and their data once, for all the models."""

    def __init__(self, settings: BenchmarkSettings) -> None:
        if not find_spec("lm_eval"):
            raise RefusedError("--benchmark needs lm-evaluation-harness: pip install 'tunefork[benchmarks]'")
        if int(version("datasets").partition(".")[0]) < 4:
            raise RefusedError(
                "--benchmark needs datasets 4 or later, since older versions run code from a data set's repository: "
                "pip install --upgrade datasets"
            )
        with phase("importing lm-evaluation-harness"):
            from tunefork._evaluation.benchmarks.harness import Harness

        self._settings, self._harness = settings, Harness(settings)
        # The local files that the tasks read.
        self.paths: set[Path] = self._harness.paths
        members = {name: group.get_all_tasks() for name, group in self._harness.groups.items()}
        in_groups = {task.task_name for tasks in members.values() for task in tasks}
        in_groups |= {each.name for group in self._harness.groups.values() for each in group.get_all_groups()}
        self._parts = in_groups - {*(settings.benchmark or ())}
        members |= {name: [task] for name, task in self._harness.tasks.items()}
        self._lower_is_better = {
            f"benchmark/{name}/{metric}"
            for name, tasks in members.items()
            for task in tasks
            for metric, is_higher in task.higher_is_better().items()
            if is_higher is False
        }

    def lower_is_better(self, name: str) -> bool:
        return not self._lower_is_better.isdisjoint([name, name.rpartition("/")[0]])

    def is_part(self, name: str) -> bool:
        """Whether the score is that of a group's member, which the user did not name."""
        return name.split("/")[1] in self._parts

    def refuse_unfit(self, source: ModelSource) -> None:
        """Needs no weights."""
        if source.is_reward_model:
            raise RefusedError("--benchmark needs a language model, and this is a reward model.")
        if source.tokenizer.eos_token_id is None:
            raise RefusedError("--benchmark needs a tokenizer with an end-of-text token. Give one as --tokenizer.")
        if self._settings.benchmark_chat and not source.tokenizer.chat_template:
            raise RefusedError("--benchmark-chat needs a chat template, and this model has none. Add --chat-template.")

    def measure(self, source: ModelSource, hardware: Hardware, kept: KeptAnswers) -> dict[str, Measure]:
        """By `benchmark/TASK/METRIC`, and `/FILTER` where a task has several. The rows are the task's documents."""
        from tunefork._evaluation.benchmarks.measures import measures_of
        from tunefork._evaluation.benchmarks.model import ForestModel

        self.refuse_unfit(source)
        harness = self._harness
        model = ForestModel(source, hardware, kept, self._settings, harness.new_tokens)
        results = harness.run(model)
        if count := model.cut_count:
            warn(f"{count:,} of the benchmarks' prompts lost their start, to fit in {model.max_length:,} tokens.")
        if count := model.without_system_count:
            warn(f"{count:,} of the benchmarks' prompts lost their system message, which the chat template refuses.")
        return measures_of(results, harness.tasks, harness.groups)
