"""Checking that llama.cpp and Ollama render, tokenise and compute as training did."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain, cycle, islice
from os.path import commonprefix
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from tunefork._core.errors import RunFailedError
from tunefork._core.terminal import warn
from tunefork._data.schema.messages import Message
from tunefork._data.schema.records import Conversation
from tunefork._export.gguf.engines import EngineError, Server, llama_server
from tunefork._export.gguf.modelfile import UNKNOWN_SHAPE
from tunefork._export.gguf.prompting import Prompting
from tunefork._export.measuring import last_logprobs
from tunefork._export.usage import Case, Usage
from tunefork._job.prompt_format import PromptFormat

_CASES_COMPUTED, _POSITIONS, _LIKELIEST = 6, 6, 3
_USUAL_TOKENS, _MAX_TOKENS = 512, 8192
# llama.cpp hands a longer prompt to BLAS in fp32, which would hide an overflow of f16.
_FEW_TOKENS = 16
# Of tokens times weights. It bounds the time of the longest forward pass on the host.
_MAX_WORK = 2e13
_MAX_LABELS = 256

# Tokens, and the trained model's log-probabilities of the one that follows them.
Position = tuple[list[int], torch.Tensor]


def server_command(file: Path, context_length: int, options: Sequence[str] = ()) -> list[str]:
    """The one that is printed, and the one that is checked."""
    return ["llama-server", "--model", str(file), "--ctx-size", str(context_length), "--jinja", "--temp", "0", *options]


def serving(file: Path, context_length: int, options: Sequence[str] = ()) -> AbstractContextManager[Server]:
    return llama_server(server_command(file, context_length, options), torch.get_num_threads())


def requests_for(asked: Conversation, prompts: PromptFormat) -> Iterator[dict[str, Any]]:
    """First without what the run's defaults should fill in. Then with the tools, as a client that runs them asks."""
    before, after = prompts.around_prompt or ("", "")

    def bare(message: Message) -> Message:
        inner = message["content"].removeprefix(before).removesuffix(after)
        is_wrapped = message["role"] == "user" and before + inner + after == message["content"]
        looks_wrapped = inner.startswith(before) and inner.endswith(after)
        return message | {"content": inner} if is_wrapped and not looks_wrapped else message

    messages = [bare(each) for each in asked.messages[asked.messages[0] == prompts.system_message :]]
    defaults = prompts.template_args or {}
    arguments = {name: value for name, value in (asked.template_args or {}).items() if defaults.get(name) != value}
    request = {"messages": messages} | ({"chat_template_kwargs": arguments} if arguments else {})
    if (asked.tools or None) == prompts.tools:
        yield request
    if asked.tools:
        yield request | {"tools": asked.tools}


def check_prompts(server: Server, cases: Sequence[Case], prompting: Prompting) -> None:
    unnormalised, respelled = 0, 0
    for case in cases:
        text = prompting.as_served(case.prompt) if case.asked else prompting.stripped(case.prompt)
        for request in requests_for(case.asked, prompting.prompts) if case.asked else ():
            sent = request | {"messages": list(map(_with_arguments_as_text, request["messages"]))}
            if (rendered := server.ask("/apply-template", **sent)["prompt"]) != text:
                if not _is_respelled(request, prompting.prompts):
                    raise _failure(difference(case, "llama.cpp renders another prompt", rendered, text))
                respelled += 1
                break
        ids = server.ask("/tokenize", content=text, add_special=True)["tokens"]
        if ids != case.ids:
            composed = server.ask("/tokenize", content=unicodedata.normalize("NFC", text), add_special=True)["tokens"]
            if composed != case.ids:
                raise _failure(difference(case, "llama.cpp gives other token ids", ids, case.ids))
            unnormalised += 1
    if respelled:
        warn(
            f"llama.cpp renders {respelled} of the prompts a little differently: it keeps only the name, description "
            "and parameters of a tool that is not the run's own, and trims only ASCII white space."
        )
    if unnormalised:
        warn(f"{unnormalised} prompts get the trained ids in llama.cpp only once they are in Unicode's form NFC.")


def _is_respelled(request: dict[str, Any], prompts: PromptFormat) -> bool:
    """Whether llama.cpp is known to change this request, whatever the file holds."""
    others = (tool.get("function", {}) for tool in request.get("tools", ()) if tool not in (prompts.tools or ()))
    return _has_odd_ends(request) or any(list(function) != ["name", "description", "parameters"] for function in others)


def _is_respelled_by_ollama(request: dict[str, Any], prompts: PromptFormat) -> bool:
    """Ollama sorts and drops parts of a request's tools, and takes no template arguments."""
    has_other_tools = request.get("tools", prompts.tools) != prompts.tools
    return _has_odd_ends(request) or has_other_tools or "chat_template_kwargs" in request


def _has_odd_ends(request: dict[str, Any]) -> bool:
    """The engines trim only ASCII white space."""
    return any(each["content"].strip() != each["content"].strip(" \t\r\n") for each in request["messages"])


def _with_arguments_as_text(message: Message) -> Message:
    """OpenAI's API has a call's arguments as JSON text."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def difference(case: Case, what: str, found: Any, expected: Any) -> str:
    same = len(commonprefix([found, expected]))  # noqa: RUF071 (these are not paths)
    reach = 40 if isinstance(found, str) else 4
    around = slice(max(0, same - reach), same + reach)
    return f"For {case.place}, {what}: {found[around]!r} where training had {expected[around]!r}."


def _failure(problem: str) -> RunFailedError:
    return RunFailedError(f"{problem} Nothing was written. Use --format transformers, or a newer llama.cpp.")


def check_labels(server: Server, usage: Usage) -> None:
    """llama.cpp hides some tokens by their name, whatever the file says. Documents may hold such tokens as marks."""
    if usage.record_cases and not any(case.asked for case in usage.record_cases):
        return
    for row in usage.label_ids[:_MAX_LABELS]:
        label = usage.source.tokenizer.convert_ids_to_tokens(row)
        if label not in server.ask("/completion", prompt=[row], n_predict=1, logit_bias=[[row, 1e4]])["content"]:
            raise _failure(f"The run's replies hold the token {label}, which llama.cpp always hides.")


@dataclass(frozen=True)
class Reference:
    """The trained model's log-probabilities: along some replies, and at the length of the run's longest record."""

    groups: list[list[Position]]

    @classmethod
    def of(cls, model: Any, usage: Usage, context_length: int) -> "Reference":
        cases, room = [*usage.record_cases, *usage.fixed_cases], context_length - 2
        affordable = max(_USUAL_TOKENS, min(_MAX_TOKENS, int(_MAX_WORK / model.num_parameters())))
        longest = min(usage.longest or 0, affordable, room)
        if usage.needs_long_factors:
            longest = max(longest, min((usage.long_rope_threshold or 0) + _POSITIONS, room))
        groups = []
        if not usage.needs_long_factors:  # For a short text, transformers would use the other factors.
            opening = _at_the_end(model, cases[0].ids[:_FEW_TOKENS], 1)
            groups.append([*opening, *_along_replies(model, cases, min(_USUAL_TOKENS, room))])
        if longest > _USUAL_TOKENS or not groups:
            ids = list(islice(cycle(chain.from_iterable(each.ids + each.reply_ids for each in cases)), longest))
            groups.append(list(_at_the_end(model, ids, _POSITIONS)))
        return cls(groups)

    def gap_in(self, server: Server) -> float:
        """The mean absolute gap over the tokens that llama.cpp finds likeliest, in the group where it is largest."""

        def gaps(ids: list[int], expected: torch.Tensor) -> Iterator[float]:
            # The server reports nothing for a token that is half a character, so a whole one is forced on it.
            answer = server.ask("/completion", prompt=ids, n_predict=1, n_probs=_LIKELIEST, grammar='root ::= "a"')
            for each in answer["completion_probabilities"][0]["top_logprobs"]:
                yield abs((-torch.inf if each["logprob"] is None else each["logprob"]) - float(expected[each["id"]]))

        return max(fmean(gap for position in group for gap in gaps(*position)) for group in self.groups)


def _along_replies(model: Any, cases: Sequence[Case], longest: int) -> Iterator[Position]:
    """That is where the model's work lies. A case without a reply gives its end."""
    for case in cases[:: -(-len(cases) // _CASES_COMPUTED)]:
        reply = case.reply_ids[:-1][: _POSITIONS - 1]
        yield from _at_the_end(model, (case.ids + reply)[-longest:], len(reply) + 1 if case.reply_ids else _POSITIONS)


def _at_the_end(model: Any, ids: list[int], count: int) -> Iterator[Position]:
    rows = last_logprobs(model, ids, count)
    return ((ids[:end], row) for end, row in enumerate(rows, len(ids) - len(rows) + 1))


@dataclass(frozen=True)
class InOllama:
    matching: int
    # None if this Ollama gave no log-probabilities.
    logprob_gap: float | None


def check_in_ollama(server: Server, name: str, model: Any, usage: Usage, prompting: Prompting) -> InOllama:
    """Raises `EngineError` where the Modelfile is wrong. Counts the records that Ollama refuses or respells."""
    common = {"model": name, "stream": False, "options": {"num_predict": 1, "num_thread": torch.get_num_threads()}}

    def problem_with(case: Case) -> str | None:
        assert case.asked
        wanted = prompting.as_served(case.prompt)
        for request in requests_for(case.asked, prompting.prompts):
            try:
                answer = server.ask("/api/chat", **request, **common, _debug_render_only=True)
            except EngineError as error:
                is_shape = UNKNOWN_SHAPE in error.problem
                return f"It refuses {case.place}." if is_shape else f"For {case.place}, {error.problem}"
            if (rendered := answer.get("_debug_info", {}).get("rendered_template", "")) != wanted:
                problem = difference(case, "Ollama renders another prompt", rendered, wanted)
                if not _is_respelled_by_ollama(request, prompting.prompts):
                    raise EngineError(problem)
                return problem
        return None

    gaps = []
    for case in usage.fixed_cases:
        assert case.asked
        request = next(requests_for(case.asked, prompting.prompts))
        answer = server.ask("/api/chat", **request, **common, logprobs=True, top_logprobs=_LIKELIEST)
        if (count := answer["prompt_eval_count"]) != len(case.ids):
            raise EngineError(f"For {case.place}, Ollama reads {count} tokens where training had {len(case.ids)}.")
        # Ollama gives no token ids, so the likeliest are compared by rank. It gives none after half a character.
        found = [each["logprob"] for first in answer.get("logprobs", ()) for each in first["top_logprobs"]]
        expected = last_logprobs(model, case.ids, 1)[0].topk(len(found)).values.tolist()
        gaps += [abs(one - other) for one, other in zip(found, expected, strict=True)]
    cases = [case for case in (*usage.record_cases, *usage.fixed_cases) if case.asked]
    if problems := list(filter(None, map(problem_with, cases))):
        share = f"{len(problems)} of {len(cases)}"
        warn(f"Ollama cannot render {share} prompts as trained, and llama-server can. {problems[0]}")
    return InOllama(len(cases) - len(problems), fmean(gaps) if gaps else None)
