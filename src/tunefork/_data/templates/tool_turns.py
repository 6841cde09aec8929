"""The prompt for the next turn of an episode, after a reply's calls have been answered."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Question, Response
from tunefork._data.problems import BadRecordError, Place
from tunefork._data.schema.messages import Message
from tunefork._data.schema.records import Conversation
from tunefork._data.templates.arguments import tool_names
from tunefork._data.templates.encoding import Encoder
from tunefork._data.templates.markers import Markers
from tunefork._data.templates.rendering import PROBE, QUESTION, Tools
from tunefork._data.templates.responses import ResponseParser
from tunefork._data.templates.turns import TurnWriter

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class NextPrompt(NamedTuple):
    ids: list[int]
    follows_reply: bool
    """The ids go on from the sampled ones. Otherwise the template has rewritten something, and they are the whole."""


class ToolTurns:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int]) -> None:
        self._writer, self._encoder = TurnWriter(tokenizer, stop_ids), Encoder(tokenizer)
        self.parser, self._markers = ResponseParser(tokenizer, stop_ids), Markers(tokenizer)
        self._has_reasoning_field = bool(re.search(r"reasoning_content|\.thinking", str(tokenizer.chat_template)))

    def stop_of_call(self, tools: Tools) -> int:
        """The token that ends a call. Refuses a model whose calls could not be read or answered."""
        call = {"name": next(iter(tool_names(tools)), PROBE), "arguments": {"key": "value"}}
        messages = [QUESTION, self.reply(Response("", "", "", "", [call]), 0)]
        asked = Conversation(Place(Path("tools"), 0, 0), messages, [1], tools, None)
        try:
            if not self._writer.has_template:
                raise RefusedError(
                    "--tools needs a chat template, and the model has none. Give one with --chat-template."
                )
            (turn,) = self._writer.turns(asked)
            self._writer.asking(replace(asked, messages=messages + self.results(messages[1], ["1"]), replies=[]))
        except BadRecordError as error:
            raise RefusedError(f"--tools cannot be used with this model: {error}") from None
        if self.parser(turn.reply, turn.prompt, tools=tools).tool_calls != [call]:
            raise RefusedError(
                f"--tools cannot read calls as this model writes them: {turn.reply!r:.200}. "
                "Add a response_template to its tokenizer_config.json, or give another --chat-template."
            )
        return turn.stop_id

    def reply(self, response: Response, turn: int, prefill: str = "") -> Message:
        """As a message. A call that cannot be read stays as the model wrote it."""
        content = response.answer if response.tool_calls else response.final
        message: Message = {"role": "assistant", "content": prefill + content}
        if response.reasoning and self._has_reasoning_field:
            message["reasoning_content"] = response.reasoning
        elif response.reasoning:
            message["content"] = prefill + response.text[: response.text.rfind(response.final)] + content
        # Mistral's template asks for ids of nine characters.
        calls = [
            {"type": "function", "id": f"c{turn % 10**4:04}{n % 10**4:04}", "function": call}
            for n, call in enumerate(response.tool_calls)
        ]
        return message | ({"tool_calls": calls} if calls else {})

    def results(self, reply: Message, texts: Sequence[str]) -> list[Message]:
        """The messages that answer the `reply`. Nothing in them can be read as a chat marker."""
        names = [
            {"name": self.as_text(call["function"]["name"]), "tool_call_id": call["id"]}
            for call in reply.get("tool_calls", ())
        ]
        return [
            {"role": "tool", **own, "content": self.as_text(text)}
            for own, text in zip(names or [{}], texts, strict=True)
        ]

    def as_text(self, text: str) -> str:
        return self._markers.broken_up(text)

    def first_prompt(self, question: Question, messages: list[Message]) -> list[int]:
        asked = replace(_conversation(question, messages), prefill=question.prefill)
        return self._encoder.prompts([self._writer.asking(asked)])[0]

    def next_prompt(
        self, question: Question, earlier: list[Message], reply: Message, results: list[Message], stop_id: int
    ) -> NextPrompt:
        """`stop_id` ended the sampled reply. Raises `BadRecordError` if the template cannot write the conversation."""
        asking = self._writer.asking(_conversation(question, [*earlier, reply, *results]))
        try:
            turns = self._writer.turns(replace(_conversation(question, [*earlier, reply]), replies=[len(earlier)]))
        except BadRecordError:  # As where the template leaves out the reasoning.
            turns = []
        if turns and asking.prompt.startswith(written := turns[0].prompt + turns[0].reply):
            stop, rest = self.parser.decode([stop_id]), asking.prompt[len(written) :].lstrip()
            if rest.startswith(stop):
                return NextPrompt(self._encoder.continuation(rest.removeprefix(stop), behind=stop), follows_reply=True)
        return NextPrompt(self._encoder.prompts([asking])[0], follows_reply=False)


def _conversation(question: Question, messages: list[Message]) -> Conversation:
    place = Place(Path(question.place), 0, 0)
    return Conversation(place, messages, [], question.tools, None, template_args=question.template_args)
