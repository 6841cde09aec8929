"""The replies of `predict` from an OpenAI-compatible server. Nothing here opens the model that it serves."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice, tee
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

from tunefork._core.errors import PreparationError, RunFailedError
from tunefork._core.files import json_digest
from tunefork._core.phases import phase
from tunefork._core.sequences import Question, Response
from tunefork._core.terminal import warn
from tunefork._data.schema.messages import Message
from tunefork._data.templates.rendering import think_block
from tunefork._data.templates.responses import parse_response
from tunefork._evaluation.predict_settings import PredictSettings
from tunefork._evaluation.prompt_rows import Answer, Row, Sample, answer_of
from tunefork._generation.endpoint import Endpoint, Reply
from tunefork._generation.rewards import RewardSet, open_rewards
from tunefork._generation.rewards.functions import FunctionOpener
from tunefork._generation.toolbox import read_schemas
from tunefork._job.inputs import Inputs, of_model, of_named_files, of_records, of_served_model
from tunefork._job.job import Job, open_judge, scoring_encoder
from tunefork._job.prompt_format import PromptFormat
from tunefork._job.sources import check_first_record, open_sources

T = TypeVar("T")

# If a server refuses so many records in a row, the fault is not theirs. Some do so once the credit is used up.
_REFUSALS_IN_A_ROW = 16


class ServedJob(Job[PredictSettings]):
    """A job without a `source`. Its only local models are those that score."""

    @phase("reading the input files")
    def inputs(self) -> Inputs:
        items = [each for name, source in self.reward_models.items() for each in of_model("metric", name, source)]
        if judge := self.settings.judge:
            local = self.local_judge
            items += of_model("judge", judge, local.source) if local else [of_served_model("judge", judge)]
        items += [of_records("data", each) for each in self.data_sources]
        return Inputs([*items, *of_named_files(self.settings, self.prompt_format.tools)])

    def check_questions(self, scorers: RewardSet, questions: Sequence[Question]) -> None:
        scorers.check(questions)
        for source in self.reward_models.values():
            scoring_encoder(source).check(questions)


@phase("opening the data")
def open_served_job(settings: PredictSettings) -> ServedJob:
    metrics = open_rewards(settings.metric or [], None, FunctionOpener(settings), "--metric")
    prompt_format = PromptFormat(system=settings.system or None, tools=read_schemas(settings) or None)
    sources = open_sources(settings, "prompts", prompt_format)
    for each in sources:
        check_first_record(each, settings, "prompts")
    models = {}
    for name in metrics.models:
        from tunefork._generation.rewards.models import open_reward_model

        models[name] = open_reward_model(name, "--metric", settings.trust_remote_code)
    judge = open_judge(settings, [metrics], settings.trust_remote_code)
    return ServedJob(
        settings, cast(Any, None), prompt_format, sources, None, metrics, open_rewards([]), models, local_judge=judge
    )


@contextmanager
def scoring_models(job: ServedJob) -> Iterator[None]:
    """Takes a device only where a metric needs one."""
    sources = [*job.reward_models.values(), *([job.local_judge.source] if job.local_judge else [])]
    with ExitStack() as stack:
        if sources:
            from tunefork._job.building import load_reward_models
            from tunefork._job.hardware import take_hardware

            load_reward_models(job, stack.enter_context(take_hardware(job.settings, sources[0], alone=True)))
        yield


class _Alone:
    is_first = True

    def broadcast_object(self, value: T) -> T:
        return value


class EndpointReplies:
    def __init__(self, job: ServedJob, endpoint: Endpoint, limit: int, is_continued: bool) -> None:
        self._settings, self._metrics, self._endpoint = job.settings, job.rewards, endpoint
        # OpenAI's newer models refuse the older name, and several other servers ignore the newer one.
        is_openai = (urlsplit(job.settings.endpoint or "").hostname or "").endswith((".openai.com", ".azure.com"))
        self._limit = {"max_completion_tokens" if is_openai else "max_tokens": limit}
        self._is_proven = is_continued
        self._refusals: list[str] = []

    def __call__(self, rows: Iterator[Row]) -> Iterator[list[Answer]]:
        """The requests run ahead, so the server works while a part is scored and written."""
        ahead, rows = tee(rows)
        replies = self._endpoint.replies(request for row in ahead for request in self._requests(row))
        part: list[tuple[Row, list[Reply]]] = []
        # The records since the last reply. A written `error` is never asked again, so they wait for the next.
        doubtful: list[tuple[Row, list[Reply]]] = []
        before = 0
        for row in rows:
            try:
                own = list(islice(replies, len(row.examples) * self._settings.samples))
            except PreparationError as error:
                if part:  # These have been paid for.
                    yield self._answers(part)
                raise RunFailedError(f"{error} That was for {row.place}. The same command goes on.") from None
            doubtful.append((row, own))
            self._refusals += [f"{row.place}: {each.error}" for each in own if each.error][:1]
            if self._settings.skip_bad_rows or any(not each.error for each in own):
                part += doubtful
                self._is_proven, doubtful, before = True, [], len(self._refusals)
            is_failing = len(self._refusals) - before >= _REFUSALS_IN_A_ROW
            if part and (is_failing or len(part) * self._settings.samples >= self._settings.concurrency):
                yield self._answers(part)
                part = []
            if is_failing:
                raise self._failure(self._refusals[before])
        if not self._is_proven:
            raise self._failure(self._refusals[0])
        if part := part + doubtful:
            yield self._answers(part)
        if self._refusals:
            warn(f"The server refused requests for {len(self._refusals):,} of the records. First {self._refusals[0]}")

    def _failure(self, first: str) -> RunFailedError:
        what = f"{_REFUSALS_IN_A_ROW} records in a row" if self._is_proven else "every request so far"
        return RunFailedError(
            f"{self._settings.endpoint} refused {what}, beginning with {first}\n"
            "Those were not written, and the same command goes on. If the records are at fault, add --skip-bad-rows."
        )

    def _requests(self, row: Row) -> Iterator[dict[str, Any]]:
        """One for each sample, since many servers ignore or refuse `n`."""
        settings = self._settings
        for turn, (number, question) in enumerate((each.row, each.question) for each in row.examples):
            assert question
            request = {"messages": _as_sent(question.messages), "temperature": settings.temperature, **self._limit}
            request |= {"tools": question.tools} if question.tools else {}
            if question.template_args:
                request["extra_body"] = {"chat_template_kwargs": question.template_args}
            if not settings.temperature:
                yield request
                continue
            for sample in range(settings.samples):
                # Under 2**31, which every server takes.
                seed = int(json_digest([settings.seed, number, turn, sample])[:8], 16) // 2
                yield request | {"top_p": settings.top_p, "seed": seed}

    def _answers(self, part: Sequence[tuple[Row, list[Reply]]]) -> list[Answer]:
        count = self._settings.samples
        questions = [
            each.question for row, _ in part for each in row.examples for _ in range(count) if each.question is not None
        ]
        replies = [reply for _, own in part for reply in own]
        given = [(question, reply) for question, reply in zip(questions, replies, strict=True) if not reply.error]
        responses = [_response(reply, question) for question, reply in given]
        scores = iter(self._metrics.score([each for each, _ in given], responses, [[]] * len(given), _Alone()))
        samples = (Sample(None, error=reply.error) if reply.error else Sample(next(scores)) for reply in replies)
        return [answer_of(row, [list(islice(samples, count)) for _ in row.examples]) for row, _ in part]


def _response(reply: Reply, question: Question) -> Response:
    """A server may have taken the reasoning and the calls out of the text, or have left them in."""
    read = parse_response(reply.text, question.tools)
    if not question.tools:  # With no tool to call, a reply that is JSON is an answer.
        read = replace(read, answer=read.final, tool_calls=[], is_malformed=False)
    if reply.reasoning:
        read = replace(read, text=think_block(reply.reasoning, is_opened=False) + reply.text, reasoning=reply.reasoning)
    calls, is_malformed = list(reply.tool_calls) or read.tool_calls, reply.is_malformed or read.is_malformed
    return replace(read, tool_calls=calls, is_malformed=is_malformed, is_cut_off=reply.is_cut_off)


def _as_sent(messages: Sequence[Message]) -> list[Message]:
    """The API wants a call's arguments as text, and an id that ties each result to its call."""
    sent, unanswered = [], deque[str]()
    for number, message in enumerate(messages):
        own = {key: value for key, value in message.items() if key in ("role", "content", "name", "reasoning_content")}
        if calls := message.get("tool_calls"):
            ids = [str(call.get("id") or f"c{number:04}{index:04}") for index, call in enumerate(calls)]
            own["tool_calls"] = [_call_as_sent(call["function"], name) for call, name in zip(calls, ids, strict=True)]
            unanswered = deque(ids)
        elif message["role"] == "tool":
            in_order = unanswered.popleft() if unanswered else f"c{number:04}0000"
            own["tool_call_id"] = message.get("tool_call_id") or in_order
        sent.append(own)
    return sent


def _call_as_sent(function: Message, name: str) -> Message:
    arguments = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return {"id": name, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
