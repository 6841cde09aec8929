"""A conversation as the tokens that the model was trained to answer, and its answer's tokens as text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefork._commands.chat.settings import ChatSettings
from tunefork._commands.common.inputs import refuse_images_for
from tunefork._commands.common.origin import training_of
from tunefork._commands.common.provenance import check_moved_base
from tunefork._commands.common.readings import note_absent_tools, open_sources
from tunefork._config.types import template_parts
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Image, Question
from tunefork._core.terminal import say, warn
from tunefork._data.problems import BadRecordError, BadRow, Place
from tunefork._data.schema.images import says_something, sources_in, sources_of, with_images
from tunefork._data.schema.messages import Message, read_messages, refuse_media
from tunefork._data.schema.records import Conversation, Document, sides_of
from tunefork._data.templates.encoding import Encoder
from tunefork._data.templates.rendering import ChatTemplateError
from tunefork._data.templates.responses import ResponseParser
from tunefork._data.templates.tool_turns import ToolTurns
from tunefork._data.templates.turns import TurnWriter
from tunefork._distributed.ranks import ALONE
from tunefork._generation.tools.episodes import EpisodeRunner
from tunefork._generation.tools.toolbox import open_toolbox, schemas_of
from tunefork._models.source import open_model_source

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class PastContextError(RefusedError):
    """The conversation leaves no room for a reply."""


@dataclass(frozen=True)
class Prompt:
    ids: NDArray[np.int32]
    stop_ids: frozenset[int]
    most_new_tokens: int
    text: str
    question: Question
    # The processor finds an image only while something holds it.
    images: tuple[Image, ...]


class Prompter:
    def __init__(self, settings: ChatSettings) -> None:
        self.settings, self.source = settings, open_model_source(settings)
        if self.source.is_reward_model:
            raise RefusedError(
                f"{settings.model} is a reward model, which writes no text. Test it on pairs with `tunefork eval`."
            )
        self.has_template = bool(self.source.tokenizer.chat_template)
        check_moved_base(settings, self.source)
        self._training = training_of(settings.model)
        system, inherited = self._setting("system"), self._training and self._training.settings.system
        self._opening = [] if system is None or (inherited and not system) else [{"role": "system", "content": system}]
        self._template_args, self._prompt_parts = self._setting("template_args"), self._prompt_template()
        self._writer = TurnWriter(self.source.tokenizer, self.source.stop_ids, self.source.processor)
        self._encoder = Encoder(self.source.tokenizer, self.source.processor)
        self.toolbox, self.episodes, self._stop_ids = open_toolbox(settings), None, self.source.stop_ids
        if self._training:
            note_absent_tools(settings, self._training.settings)
        if self.toolbox:
            turns = ToolTurns(self.source.tokenizer, self.source.stop_ids)
            self._stop_ids |= {turns.stop_of_call(self.toolbox.schemas)}
            self.episodes = EpisodeRunner(self.toolbox, self.source.tokenizer, turns, ALONE)

    def _setting(self, name: str) -> Any:
        """As given, or else as in the run that made the model."""
        given = getattr(self.settings, name)
        return getattr(self._training.settings, name) if given is None and self._training else given

    def _prompt_template(self) -> list[tuple[str, str | None]]:
        found = self._setting("prompt_template")
        templates = set(found) if isinstance(found, list) else {found}
        parts = template_parts(next(iter(templates)) or "")
        if len(templates) == 1 and len({name for _, name in parts if name}) <= 1:
            return parts
        if self.settings.prompt_template:
            raise RefusedError("--prompt-template must have one field here, which each message fills.")
        say(f"The run's prompts came from several fields, so write each in full: {found!r}")
        return []

    def asking(self, words: str) -> Message:
        """The user's message, in the prompt template if there is one."""
        filled = "".join(text + (words if name else "") for text, name in self._prompt_parts)
        if not any(name for _, name in self._prompt_parts):  # The run asked the same of every image.
            return {"role": "user", "content": words if words.strip() or not self.settings.image else filled}
        return {"role": "user", "content": filled if filled and words.strip() else words}

    def answered(self, prompt: Prompt, reply: str) -> Message:
        """The reply as a message of the history. To a template that knows nothing of reasoning, it is all text."""
        response = ResponseParser(self.source.tokenizer)(reply, prompt.text)
        has_field = any(key in str(self.source.tokenizer.chat_template) for key in ("reasoning_content", ".thinking"))
        if not has_field:
            return {"role": "assistant", "content": reply}
        reasoning = {"reasoning_content": response.reasoning} if response.reasoning else {}
        return {"role": "assistant", "content": response.final, **reasoning}

    def __call__(self, conversation: str | Sequence[Message]) -> Prompt:
        try:
            messages = self._messages(conversation)
            prefill = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
            is_one_question = [message["role"] for message in messages] == ["user"]
            plain = messages[0]["content"] + self._plain_ending if is_one_question and not self.has_template else None
            plain = None if sources_of(messages) else plain
            asked = Conversation(Place(Path("prompt"), 0, 0), messages, [], schemas_of(self.toolbox), plain)
            asked = replace(asked, prefill=prefill, template_args=self._template_args)
            turn = self._writer.asking(asked)
            self._writer.refuse_losses(asked)
            turn.prompt.encode()
        except BadRecordError as error:
            cause = error.explain(subject="prompt") if isinstance(error, ChatTemplateError) else error
            raise RefusedError(f"Cannot ask the model: {cause}") from None
        except UnicodeEncodeError:
            raise RefusedError("The prompt is not valid text. Give it in UTF-8.") from None
        refuse_images_for(self.source, "--tools" if self.toolbox else None)
        ids = self._encoder.as_array(turn, *self._encoder.prompts([turn]))
        most, context = self.settings.max_new_tokens, self.source.context_length
        # A soft prompt takes its places before the conversation.
        length = len(ids) + (self.source.adapter_config.get("num_virtual_tokens") or 0)
        if context and length >= context:
            raise PastContextError(
                f"The conversation has {length:,} tokens, and the model takes {context:,} with its reply. "
                "Begin a new one, or shorten the message."
            )
        most = min(most, context - length) if context else most
        question = Question(
            messages, messages, None, {}, "the prompt", asked.tools, plain, prefill, None, self._template_args
        )
        return Prompt(ids, self._stop_ids | {turn.stop_id}, most, turn.prompt, question, turn.images)

    def _messages(self, conversation: str | Sequence[Message]) -> list[Message]:
        given = [self.asking(conversation)] if isinstance(conversation, str) else conversation
        messages = read_messages(list(given) if isinstance(given, tuple) else given, "prompt")
        refuse_media(messages)
        messages = with_images(messages, sources_in(self.settings.image, "--image") or None, Path.cwd())
        # A last message of the assistant is the start of its reply.
        is_begun = messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        asked = messages[:-1] if is_begun else messages
        if not asked or asked[-1]["role"] not in ("user", "tool") or not says_something(asked[-1]):
            raise RefusedError("There is nothing to answer. The prompt must end with some words from the user.")
        has_own = messages[0]["role"] == "system"
        if has_own and self._opening and self.settings.system is not None:
            raise RefusedError("The prompt has a system message, and `system` gives another. Keep one.")
        unweighted = [{key: value for key, value in each.items() if key != "weight"} for each in messages]
        return unweighted if has_own else self._opening + unweighted

    @cached_property
    def _plain_ending(self) -> str:
        """Without a template, training puts a line break after an instruction. Only the run's data tells if it did."""
        if not self._training:
            return ""
        try:
            records = open_sources(self._training.settings, None)[0].records()
            side, _ = sides_of(next(record for record in records if not isinstance(record, BadRow)))[0]
        except (RefusedError, StopIteration):
            warn("The run's data is gone. If its prompts were instructions, end yours with a line break as they did.")
            return ""
        if isinstance(side, Document) or side.plain_prompt is None:
            return ""
        return "\n" if side.plain_prompt == side.messages[0]["content"] + "\n" else ""


class Detokenizer:
    """Turns a reply's tokens into text as they come. A character that spans several tokens waits for the last."""

    def __init__(self, tokenizer: Any, continues_text: bool) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space that opens a text, so a continuation is decoded behind a word.
        self._ids: list[int] = tokenizer.encode("a", add_special_tokens=False) if continues_text else []
        self._given = len(self._decoded())

    def add(self, token: int) -> str:
        self._ids.append(token)
        return self._new_in(self._decoded().rstrip(_UNFINISHED))

    def finish(self) -> str:
        return self._new_in(self._decoded())

    def _decoded(self) -> str:
        return self._tokenizer.decode(self._ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _new_in(self, text: str) -> str:
        new = text[self._given :]
        self._given += len(new)
        return new
