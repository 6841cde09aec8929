"""Serving a GGUF file with llama.cpp, and checking that it renders, tokenises and computes as training did."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException
from itertools import islice
from os.path import commonprefix
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from tunefork._config import TrainSettings
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.terminal import warn
from tunefork._data.problems import BadRecordError, BadRow, Place
from tunefork._data.schema.messages import Message
from tunefork._data.schema.records import Conversation, Document, Record, sides_of
from tunefork._data.templates.encoding import Encoder
from tunefork._data.templates.turns import Turn, TurnWriter
from tunefork._export.gguf.prompting import Prompting
from tunefork._export.measuring import outputs
from tunefork._job.prompt_format import PromptFormat
from tunefork._job.sources import open_sources

_RECORDS = 200
_LONGEST_DOCUMENT = 4000
_FIXED = (
    "What is 1234567 + 3.14159?  It's   spaced oddly,\n\n    and indented: x[10] = 2025;",
    "Translate: naïve café, Привет, 你好，世界。 DON'T stop at 100000 words.",  # noqa: RUF001
)


@dataclass(frozen=True)
class Case:
    place: str
    # What an engine is asked. None for a document.
    asked: Conversation | None
    prompt: str
    ids: list[int]
    reply_ids: list[int]


def cases_for(
    tokenizer: Any, stop_ids: frozenset[int], prompts: PromptFormat, trained: TrainSettings | None
) -> list[Case]:
    writer, encoder = TurnWriter(tokenizer, stop_ids), Encoder(tokenizer)
    cases = [case for record in _records(trained, prompts) if (case := _case(record, writer, encoder))]
    opening, ending = list(filter(None, [prompts.system_message])), prompts.plain_ending
    for number, text in enumerate(_FIXED):
        messages = [*opening, {"role": "user", "content": text}, {"role": "assistant", "content": _FIXED[0]}]
        fixed = Conversation(Place(Path("a fixed text"), 0, number), messages, [len(messages) - 1], None, text + ending)
        fixed = replace(fixed, template_args=prompts.template_args)
        cases += filter(None, [_case(fixed, writer, encoder)])
    return cases


def _records(trained: TrainSettings | None, prompts: PromptFormat) -> Iterator[Record]:
    try:
        for source in open_sources(trained, None, prompts)[: len(trained.data)] if trained else ():
            usable = (record for record in source.records() if not isinstance(record, BadRow))
            yield from islice(usable, -(-_RECORDS // len(trained.data)) if trained else 0)
    except RefusedError as error:
        warn(f"The export is checked on fixed texts alone, and not on the run's records. {error}")


def _case(record: Record, writer: TurnWriter, encoder: Encoder) -> Case | None:
    side, place = sides_of(record)[0][0], f"{record.place.path.name}, {record.place}"
    if isinstance(side, Document):
        turn = Turn(side.text[:_LONGEST_DOCUMENT], "", 0, is_templated=False)
        return Case(place, None, turn.prompt, encoder.prompts([turn])[0], []) if turn.prompt.strip() else None
    last = side.replies[-1] if side.replies else len(side.messages)
    asked = replace(side, messages=side.messages[:last], replies=[], prefill="")
    if not asked.messages or asked.messages[-1]["role"] == "assistant":
        return None
    try:
        turn, replies = writer.asking(asked), writer.turns(replace(side, replies=side.replies[-1:], prefill=""))
    except BadRecordError:
        return None  # The run skipped it too.
    reply_ids = [token for each in encoder.sequences(replies) for token in each.ids[each.trained].tolist()]
    return Case(place, asked, turn.prompt, encoder.prompts([turn])[0], reply_ids) if turn.prompt else None


_SECONDS_TO_ANSWER = 600


class LlamaServer:
    def __init__(self, port: int, key: str) -> None:
        self._port, self._key = port, key

    def ask(self, path: str, **body: Any) -> Any:
        try:
            status, answer = self._request("POST", path, json.dumps(body))
        except (OSError, HTTPException) as error:
            raise RunFailedError(f"llama-server gave no answer to {path} ({error}). Nothing was written.") from None
        if status != 200:
            raise RunFailedError(f"llama-server refuses {path}: {answer[:500]} Nothing was written.")
        return json.loads(answer)

    def is_ready(self) -> bool:
        with suppress(OSError, HTTPException):
            return self._request("GET", "/health", None)[0] == 200
        return False

    def _request(self, method: str, path: str, body: str | None) -> tuple[int, str]:
        # Not urllib, which would send it through the user's proxy.
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=_SECONDS_TO_ANSWER)) as connection:
            connection.request(method, path, body, {"Authorization": f"Bearer {self._key}"})
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")


@contextmanager
def serving(file: Path, context_length: int) -> Iterator[LlamaServer]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, key = free.getsockname()[1], secrets.token_hex()
    options = f"--host 127.0.0.1 --port {port} --ctx-size {context_length} --parallel 1 --jinja --no-webui --offline"
    # The user's own settings for the server could stand in for what the file lacks.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    command, server = ["llama-server", "--model", str(file), *options.split()], LlamaServer(port, key)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, env=environment | {"LLAMA_API_KEY": key}, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + _SECONDS_TO_ANSWER
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    said = "\n".join(log.read().splitlines()[-8:])
                    raise RunFailedError(f"llama-server cannot load the file, so nothing was written:\n{said}")
                time.sleep(0.02)
            yield server
        finally:
            process.kill()


_CASES_COMPUTED, _POSITIONS, _LIKELIEST = 6, 6, 3
LONGEST_COMPUTED = 512

# Tokens, and the trained model's log-probabilities of the one that follows them.
Position = tuple[list[int], torch.Tensor]


def check_prompts(server: LlamaServer, cases: Sequence[Case], prompting: Prompting) -> None:
    unnormalised, respelled = 0, 0
    for case in cases:
        text = case.prompt
        if case.asked:
            text = prompting.as_served(case.prompt)
            # The run's system message is left for the file's template to add.
            messages = case.asked.messages[case.asked.messages[0] == {"role": "system", "content": prompting.system} :]
            extras = {"tools": case.asked.tools, "chat_template_kwargs": case.asked.template_args}
            request = {
                "messages": list(map(_as_request, messages)),
                **{name: each for name, each in extras.items() if each},
            }
            if (rendered := server.ask("/apply-template", **request)["prompt"]) != text:
                if not _is_respelled(case.asked):
                    raise _difference(case, "renders another prompt", rendered, text)
                respelled += 1
        ids = server.ask("/tokenize", content=text, add_special=True)["tokens"]
        if ids != case.ids:
            composed = server.ask("/tokenize", content=unicodedata.normalize("NFC", text), add_special=True)["tokens"]
            if composed != case.ids:
                raise _difference(case, "gives other token ids", ids, case.ids)
            unnormalised += 1
    if respelled:
        warn(
            f"llama.cpp renders {respelled} of the prompts a little differently: it gives each tool a name, a "
            "description and parameters in that order, and trims only ASCII white space."
        )
    if unnormalised:
        warn(f"{unnormalised} prompts get the trained ids in llama.cpp only once they are in Unicode's form NFC.")


def _is_respelled(asked: Conversation) -> bool:
    """Whether llama.cpp is known to change this request, whatever the file holds."""
    functions = (tool.get("function", {}) for tool in asked.tools or ())
    has_odd_ends = any(each["content"].strip() != each["content"].strip(" \t\r\n") for each in asked.messages)
    return has_odd_ends or any(list(function) != ["name", "description", "parameters"] for function in functions)


def _as_request(message: Message) -> Message:
    """OpenAI's API has a call's arguments as JSON text."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _difference(case: Case, what: str, found: Any, expected: Any) -> RunFailedError:
    same = len(commonprefix([found, expected]))  # noqa: RUF071 (these are not paths)
    reach = 40 if isinstance(found, str) else 4
    around = slice(max(0, same - reach), same + reach)
    return RunFailedError(
        f"For {case.place}, llama.cpp {what}: {found[around]!r} where training had {expected[around]!r}. "
        "Nothing was written. Use --format transformers, or a newer llama.cpp."
    )


def expected_logprobs(model: Any, cases: Sequence[Case], context_length: int) -> list[Position]:
    """Along some records' replies, where the model's work lies, or else along their ends."""
    positions, longest = [], min(LONGEST_COMPUTED, context_length - 2)
    for case in cases[:: -(-len(cases) // _CASES_COMPUTED)]:
        reply = case.reply_ids[:-1][: _POSITIONS - 1]
        ids = (case.ids + reply)[-longest:]
        logprobs = outputs(model, torch.tensor([ids]))[0].log_softmax(-1)
        count = min(len(ids), len(reply) + 1 if case.reply_ids else _POSITIONS)
        positions += [(ids[:end], logprobs[end - 1].clone()) for end in range(len(ids) - count + 1, len(ids) + 1)]
    return positions


def logprob_gap(server: LlamaServer, positions: Sequence[Position]) -> float:
    """The mean absolute gap, over the tokens that llama.cpp finds likeliest at each position."""
    gaps = []
    for ids, expected in positions:
        # The server reports nothing for a token that is half a character, so a whole one is forced on it.
        answer = server.ask("/completion", prompt=ids, n_predict=1, n_probs=_LIKELIEST, grammar='root ::= "a"')
        for each in answer["completion_probabilities"][0]["top_logprobs"]:
            gaps.append(abs((-torch.inf if each["logprob"] is None else each["logprob"]) - float(expected[each["id"]])))
    return fmean(gaps)
