"""Calling a user's reward function, by TRL's convention."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import compress, groupby
from typing import Any, Self

from tunefork._config.functions import given_function
from tunefork._core.cleanup import at_end_of_command
from tunefork._core.errors import PreparationError, RefusedError, did_you_mean
from tunefork._core.sequences import Question
from tunefork._core.stopping import is_stop
from tunefork._core.terminal import warn
from tunefork._core.user_files import Importer, Outline, describe_error, function_in, outline
from tunefork._generation.event_loop import awaited
from tunefork._generation.rewards.base import Reward, Sample, checked_scores
from tunefork._generation.workers.channel import is_lost
from tunefork._generation.workers.pool import OverdueError, Worker, why_in_this_process

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "parsed", "environments")


class FunctionOpener:
    """Opens a job's reward functions. Those from files share one worker process, and so each file's state."""

    def __init__(self, settings: object = None, importer: Importer | None = None, why_here: str | None = None) -> None:
        """With a reason in `why_here`, all run in this process."""
        self._importer, self._why_here = importer or Importer(), why_here
        self._workers, self._seconds = getattr(settings, "workers", None), getattr(settings, "reward_timeout", None)
        self._worker = Worker()
        at_end_of_command(self._worker.close)

    def __call__(self, name: str, option: str) -> "Function":
        file, _, own = name.rpartition(":")
        if not (reason := self._why_here or why_in_this_process(name, self._workers)):
            self._worker.add(file, option)
            return Function.in_worker(name, self._worker, self._seconds if option == "reward" else None)
        if self._seconds and option == "reward":
            raise RefusedError(f"--reward-timeout cannot end a function in tunefork's own process, and {reason}.")
        given = given_function(name, option)
        return Function.in_this_process(
            name, function_in(self._importer(file, option), own) if given is None else given
        )


class Function(Reward):
    def __init__(self, name: str, known: Outline, function: Callable[[dict[str, Any]], Any]) -> None:
        super().__init__(name, name.rpartition(":")[2])
        self._function = function
        self._parameters, self._file, line = known
        self._who = f"The reward {self.label}" + (f" ({self._file}, line {line})" if self._file else "")
        # A step is given every column of the data, also those that its own records lack.
        self._columns: set[str] = set()

    @classmethod
    def in_this_process(cls, name: str, function: Callable[..., Any]) -> Self:
        def call(given: dict[str, Any]) -> Any:
            result = function(**given)
            return awaited(result, "rewards") if inspect.isawaitable(result) else result

        return cls(name, outline(function), call)

    @classmethod
    def in_worker(cls, name: str, worker: Worker, seconds: float | None) -> Self:
        """The `worker` has been given the function's file."""
        file, _, own = name.rpartition(":")

        def call(given: dict[str, Any]) -> Any:
            try:
                return worker.call("score", file, own, given, seconds=seconds)
            except OverdueError:
                raise PreparationError(
                    f"The reward {own} gave no answer within --reward-timeout {seconds:g}."
                ) from None

        return cls(name, Outline(*worker.call("outline", file, own)), call)

    def check(self, questions: Sequence[Question]) -> None:
        columns = {name for question in questions for name in question.columns}
        self._columns |= columns
        has_answers = any(question.answer is not None for question in questions)
        given = [*_ALWAYS_GIVEN, *sorted(columns | {"answer"} if has_answers else columns)]
        for each in self._parameters:
            if each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                continue
            if each.kind is each.POSITIONAL_ONLY:
                raise RefusedError(f"{self._who} must take `{each.name}` by keyword.")
            if each.name not in given:
                raise RefusedError(
                    f"{self._who} takes `{each.name}`, which is no column of the data beside the prompt. "
                    f"It can take {', '.join(given)}.{did_you_mean(each.name, given)}"
                )

    def reads_column(self, name: str) -> bool:
        return any(each.name == name or each.kind is each.VAR_KEYWORD for each in self._parameters)

    def scores(self, samples: Sequence[Sample]) -> list[float | None]:
        """An environment that was lost with its worker cannot be read, so its completion gets no score."""
        kept = [not (self.reads_column("environments") and is_lost(_environment(each))) for each in samples]
        if not all(kept):
            warn(
                f"{kept.count(False):,} episodes lost their environment with its worker, and get no {self.label} score."
            )
        scores = iter(self._scores(list(compress(samples, kept))) if any(kept) else ())
        return [next(scores) if is_kept else None for is_kept in kept]

    def _scores(self, samples: Sequence[Sample]) -> list[float | None]:
        try:
            result = self._call(samples)
        except BaseException as error:
            if is_stop(error) or isinstance(error, PreparationError):
                raise
            raise PreparationError(self._explain(error, samples)) from None
        return checked_scores(result, samples, self._who)

    def _call(self, samples: Sequence[Sample]) -> Any:
        questions = [sample.question for sample in samples]
        columns = self._columns.union(*(question.columns for question in questions))
        given = {name: [question.columns.get(name) for question in questions] for name in sorted(columns)}
        if any(each.name == "answer" for each in self._parameters):
            # Without a column of that name, the answer is the reply that was taken off the record.
            own = ((question.columns.get("answer"), question.answer) for question in questions)
            given["answer"] = [reply if column is None else column for column, reply in own]
        given["prompts"] = [question.prompt for question in questions]
        given["completions"] = list(map(_completion, samples))
        given["completion_ids"] = [[int(token) for token in sample.ids] for sample in samples]
        # Only on request: a function may pass its other keywords on, or treat them all as columns.
        if any(each.name == "parsed" for each in self._parameters):
            given.setdefault("parsed", [sample.response for sample in samples])
        if not any(each.kind is each.VAR_KEYWORD for each in self._parameters):
            given = {each.name: given[each.name] for each in self._parameters if each.name in given}
        # Copies, so that what a function does to them reaches no other completion, reward or step.
        given = {name: list(map(deepcopy, values)) for name, values in given.items()}
        environments = list(map(_environment, samples))
        is_named = any(each.name == "environments" for each in self._parameters)
        if is_named or (self.reads_column("environments") and any(each is not None for each in environments)):
            given.setdefault("environments", environments)
        return self._function(given)

    def _explain(self, error: BaseException, samples: Sequence[Sample]) -> str:
        """An error does not say which record it is about, so each is tried alone."""
        for place, own in groupby(samples, key=lambda sample: sample.question.place):
            try:
                self._call(list(own))
            except BaseException as again:
                if is_stop(again):
                    raise
                if type(again).__name__ == type(error).__name__:
                    return f"The reward {self.label} failed on {place}: {describe_error(again, self._file)}."
        return (
            f"The reward {self.label} failed on the records that begin with {samples[0].question.place}, "
            f"though on none of them alone: {describe_error(error, self._file)}."
        )


def _environment(sample: Sample) -> Any:
    return sample.transcript and sample.transcript.environment


def _completion(sample: Sample) -> str | list[dict[str, Any]]:
    if sample.transcript:
        return sample.transcript.messages
    return sample.text if isinstance(sample.question.prompt, str) else [{"role": "assistant", "content": sample.text}]
