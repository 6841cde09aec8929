"""Whether llama.cpp, given the file, renders, tokenises and computes as training did."""

import json
import unicodedata
from collections.abc import Sequence
from os.path import commonprefix
from statistics import fmean
from typing import Any

import torch

from tunefork._commands.export.gguf.cases import Case
from tunefork._commands.export.gguf.prompting import Prompting
from tunefork._commands.export.gguf.server import LlamaServer
from tunefork._commands.export.measuring import outputs
from tunefork._core.errors import RunFailedError
from tunefork._core.terminal import warn
from tunefork._data.schema.messages import Message
from tunefork._data.schema.records import Conversation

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
