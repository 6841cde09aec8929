"""Reading what a model wrote: its reasoning, its answer and its tool calls. It is only ever parsed as data."""

import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunefork._core.sequences import Response
from tunefork._data.problems import BadRecordError, Place
from tunefork._data.schema.messages import Message, plain_calls
from tunefork._data.schema.records import Conversation
from tunefork._data.templates.rendering import QUESTION, Tools
from tunefork._data.templates.reply_forms import COMMON_FORM, ReplyForm, learn_form, opened_by
from tunefork._data.templates.turns import TurnWriter

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FORMS_KEPT = 64


def comparable_text(text: str) -> str:
    """A reply, an answer or a label as it is compared: in NFC, and without white space at its ends."""
    return unicodedata.normalize("NFC", text).strip()


def names_reasoning(text: str) -> bool:
    """Whether the text, which may be a regular expression, spells a common marker of reasoning."""
    return any(marker in text.replace("\\", "") for pair in COMMON_FORM.reasoning for marker in pair)


class ResponseParser:
    """The inverse of the chat template: a marker counts only where that template would write it."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int] = ()) -> None:
        self._tokenizer, self._writer = tokenizer, TurnWriter(tokenizer, stop_ids)
        # One for each set of the template's arguments, which may change what it writes.
        self._forms: dict[str, ReplyForm] = {}

    def decode(self, ids: list[int]) -> str:
        """Special tokens stay: they may be the model's own tags, or those of a call."""
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def __call__(
        self,
        text: str,
        prompt: str,
        prefill: str = "",
        tools: Tools = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> Response:
        """`prompt` is all that the model was given, and ends with the `prefill`."""
        form = self._form(template_args)
        opening = opened_by(form, prompt, prefill)
        if form is COMMON_FORM and not opening:
            return parse_response(text, tools)
        is_past_reasoning = prefill.strip() and not opening
        response = _read(form, text, *(("", text) if is_past_reasoning else form.split_reasoning(text, opening)), tools)
        if not form.calls and getattr(self._tokenizer, "response_template", None):
            return self._with_declared_calls(response, prompt, tools)
        return response

    def _form(self, template_args: Mapping[str, Any] | None) -> ReplyForm:
        def write(message: Message, tools: Tools) -> tuple[str, str]:
            probe = Conversation(Place(Path("probe"), 0, 0), [QUESTION, message], [1], tools, None)
            try:
                (turn,) = self._writer.turns(replace(probe, template_args=template_args))
            except BadRecordError:
                return "", ""
            return turn.prompt, turn.reply

        if (key := repr(template_args)) not in self._forms:
            if len(self._forms) >= _FORMS_KEPT:
                self._forms.clear()
            self._forms[key] = learn_form(write, str(self._tokenizer.chat_template))
        return self._forms[key]

    def _with_declared_calls(self, response: Response, prompt: str, tools: Tools) -> Response:
        """The way out for a template whose calls are in no form that can be learned."""
        try:
            message = self._tokenizer.parse_response(response.text, prefix=prompt, tools=tools)
            calls = plain_calls(message.get("tool_calls") or [])
        except (ValueError, TypeError, LookupError, RecursionError, BadRecordError):
            return replace(response, is_malformed=True)
        return replace(response, answer=str(message.get("content") or ""), tool_calls=calls) if calls else response


def parse_response(text: str, tools: Tools = None) -> Response:
    """For text that comes without its template and its prompt, such as a record's answer."""
    response = _read(COMMON_FORM, text, *COMMON_FORM.split_reasoning(text), tools)
    for opening, closing in COMMON_FORM.reasoning:
        # The prompt may have opened the block. A closing marker inside a call is part of an argument.
        if not response.reasoning and closing in response.answer and opening not in text.partition(closing)[0]:
            return _read(COMMON_FORM, text, *COMMON_FORM.split_reasoning(text, opening), tools)
    return response


def _read(form: ReplyForm, text: str, reasoning: str, rest: str, tools: Tools) -> Response:
    final, begins_with_words = form.unwrapped(rest)
    found = [each for calls in form.calls if (each := calls.find(final, tools, begins_with_words))]
    if not found:
        return Response(text, reasoning, final, final, [])
    # A later call may be part of the first one's argument. Forms that begin alike are told apart by which can read on.
    first = min(found, key=lambda each: (len(final[: each.start].rstrip()), not each.calls))
    return Response(text, reasoning, final, first.words, first.calls, is_malformed=not first.calls)
