"""`chat`: a conversation as the tokens that the model was trained to answer, and its replies as they come."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefork._config.types import template_parts
from tunefork._core.errors import RefusedError
from tunefork._core.phases import phase
from tunefork._core.sequences import Image, Question
from tunefork._core.terminal import say, stderr, warn, write
from tunefork._data.problems import BadRecordError, Place
from tunefork._data.schema.images import says_something, sources_in, sources_of, with_images
from tunefork._data.schema.messages import SYSTEM_ROLES, Message, read_messages, refuse_media
from tunefork._data.schema.records import Conversation
from tunefork._data.templates.encoding import Encoder
from tunefork._data.templates.rendering import ChatTemplateError
from tunefork._data.templates.responses import ResponseParser
from tunefork._data.templates.turns import TurnWriter
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import ALONE
from tunefork._evaluation.settings import ChatSettings
from tunefork._generation.episodes import EpisodeRunner
from tunefork._generation.rollout_generator import RolloutGenerator, SamplingOptions
from tunefork._generation.sampling import SamplingRequest
from tunefork._job.building import build_generator, load_frozen_policy
from tunefork._job.hardware import take_hardware
from tunefork._job.job import open_job
from tunefork._job.prompt_format import reply_limit

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class PastContextError(RefusedError):
    """The conversation leaves no room for a reply."""


@dataclass(frozen=True)
class Prompt:
    ids: NDArray[np.int32]
    # The template's, beside the model's own.
    stop_id: int
    most_new_tokens: int
    text: str
    question: Question
    # The processor finds an image only while something holds it.
    images: tuple[Image, ...]


class Prompter:
    def __init__(self, settings: ChatSettings) -> None:
        self.job = job = open_job(settings, "prompts")
        job.refuse_reward_model("Test it on pairs with `tunefork eval`.")
        job.check_tools()
        self.settings, self.source, self._format = job.settings, job.source, job.prompt_format
        self.max_new_tokens = settings.max_new_tokens or reply_limit(job.prompt_format)
        self._is_system_given = settings.system is not None
        self.has_template = bool(self.source.tokenizer.chat_template)
        self._prompt_parts = self._prompt_template()
        self._writer = TurnWriter(self.source.tokenizer, self.source.stop_ids, self.source.processor)
        self._parser = ResponseParser(self.source.tokenizer, self.source.stop_ids)
        self._encoder = Encoder(self.source.tokenizer, self.source.processor)

    def _prompt_template(self) -> list[tuple[str, str | None]]:
        given = self.settings.prompt_template
        templates = [given] if given is not None else self._format.prompt_templates or [None]
        parts = template_parts(templates[0] or "")
        if given is None and self._format.around_prompt:
            say(f"As in the run that made the model, each message fills {templates[0]!r}.")
            return parts
        if len(templates) == 1 and len({name for _, name in parts if name}) <= 1:
            return parts
        if self.settings.prompt_template:
            raise RefusedError("--prompt-template must have one field here, which each message fills.")
        shown = ", ".join(map(repr, filter(None, templates)))
        say(f"The run's prompts came from several fields, so write each in full: {shown}")
        return []

    def asking(self, words: str) -> Message:
        """The user's message, in the prompt template if there is one."""
        filled = "".join(text + (words if name else "") for text, name in self._prompt_parts)
        if not any(name for _, name in self._prompt_parts):  # The run asked the same of every image.
            return {"role": "user", "content": words if words.strip() or not self.settings.image else filled}
        return {"role": "user", "content": filled if filled and words.strip() else words}

    def answered(self, prompt: Prompt, reply: str) -> Message:
        """The reply as a message of the history. To a template that knows nothing of reasoning, it is all text."""
        response = self._parser(reply, prompt.text, template_args=prompt.question.template_args)
        has_field = any(key in str(self.source.tokenizer.chat_template) for key in ("reasoning_content", ".thinking"))
        if not has_field:
            return {"role": "assistant", "content": reply if response.reasoning else response.final}
        reasoning = {"reasoning_content": response.reasoning} if response.reasoning else {}
        return {"role": "assistant", "content": response.final, **reasoning}

    def __call__(self, conversation: str | Sequence[Message]) -> Prompt:
        try:
            messages = self._messages(conversation)
            prefill = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
            is_one_question = [message["role"] for message in messages] == ["user"]
            plain = (
                messages[0]["content"] + self._format.plain_ending
                if is_one_question and not self.has_template
                else None
            )
            plain = None if sources_of(messages) else plain
            asked = Conversation(Place(Path("prompt"), 0, 0), messages, [], self._format.tools, plain)
            asked = replace(asked, prefill=prefill, template_args=self._format.template_args)
            turn = self._writer.asking(asked)
            self._writer.refuse_losses(asked)
            turn.prompt.encode()
        except BadRecordError as error:
            cause = error.explain(subject="prompt") if isinstance(error, ChatTemplateError) else error
            raise RefusedError(f"Cannot ask the model: {cause}") from None
        except UnicodeEncodeError:
            raise RefusedError("The prompt is not valid text. Give it in UTF-8.") from None
        if self.job.toolbox:
            self.job.refuse_images_for("--tools")
        ids = self._encoder.as_array(turn, *self._encoder.prompts([turn]))
        most, context = self.max_new_tokens, self.source.context_length
        # A soft prompt takes its places before the conversation.
        length = len(ids) + (self.source.adapter_config.get("num_virtual_tokens") or 0)
        if context and length >= context:
            raise PastContextError(
                f"The conversation has {length:,} tokens, and the model takes {context:,} with its reply. "
                "Begin a new one, or shorten the message."
            )
        most = min(most, context - length) if context else most
        question = Question(
            messages, messages, None, {}, "the prompt", asked.tools, plain, prefill, None, self._format.template_args
        )
        return Prompt(ids, turn.stop_id, most, turn.prompt, question, turn.images)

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
        has_own, system = messages[0]["role"] in SYSTEM_ROLES, self._format.system_message
        if has_own and system and self._is_system_given:
            raise RefusedError("The prompt has a system message, and `system` gives another. Keep one.")
        unweighted = [{key: value for key, value in each.items() if key != "weight"} for each in messages]
        return [system, *unweighted] if system and not has_own else unweighted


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


# For the start-up checks, which come before the user has written anything.
_PROBE = "Which river runs through Paris, and where does it end? The Seine does. It rises in Burgundy and flows west."


def answer(settings: ChatSettings, prompt: str | Sequence[Message], shows: bool = False) -> str:
    prompter = Prompter(settings)
    asked = prompter(prompt)
    pieces: list[str] = []
    with _chat_session(prompter, asked) as session:
        session.reply(asked, pieces, shows)
    return "".join(pieces)


def converse(settings: ChatSettings) -> None:
    """Each line of stdin is a message."""
    prompter, is_live = Prompter(settings), sys.stdin.isatty()
    asked = prompter("Hello")  # Refuses a system message that the model cannot take, before the weights load.
    history: list[Message] = []
    with _chat_session(prompter, asked) as session:
        if not prompter.has_template:
            say("The model has no chat template, so it continues each line on its own.")
        if is_live:
            say("Ctrl-C ends a reply, and Ctrl-D the chat.")
        for line in _lines(is_live):
            messages = [*history, prompter.asking(line)]
            pieces: list[str] = []
            episode: list[Message] = []
            try:
                asked = prompter(messages)
                episode = session.reply(asked, pieces, shows=True)
            except KeyboardInterrupt:
                if not is_live:
                    raise
            except PastContextError as error:
                if not is_live:
                    raise
                warn(f"{error} Your next message begins a new one.")
                history = []
                continue
            if prompter.has_template:
                history = episode or [*messages, prompter.answered(asked, "".join(pieces))]


def _lines(is_live: bool) -> Iterator[str]:
    while True:
        if is_live:
            stderr.print("> ", end="", style="bold")
        if not (line := read_stdin(sys.stdin.readline)):
            break
        if line.strip():
            yield line.rstrip("\r\n")
    if is_live:
        say("")


def read_stdin(read: Callable[[], str]) -> str:
    try:
        return read()
    except UnicodeDecodeError as error:
        raise RefusedError(f"The input is not valid text. Give it in {error.encoding}.") from None


class _ChatSession:
    def __init__(self, prompter: Prompter, generator: RolloutGenerator) -> None:
        self._prompter, self._generator = prompter, generator
        self._turns = count()
        self._environment: object = None

    def reply(self, prompt: Prompt, pieces: list[str], shows: bool) -> list[Message]:
        """Adds the text to `pieces` as it comes, so that an interrupted reply keeps what it had.

        With tools it gives the whole conversation.
        """
        if self._generator.episodes:
            return self._run_episode(self._generator.episodes, prompt, pieces, shows)
        settings, sampler = self._prompter.settings, self._generator.sampler
        request = SamplingRequest(prompt.ids, (settings.seed, next(self._turns)), 1, prompt.most_new_tokens)
        detokenizer = Detokenizer(self._prompter.source.tokenizer, continues_text=not self._prompter.has_template)

        def tell(piece: str) -> None:
            pieces.append(piece)
            if shows:
                write(piece)

        def on_token(token: int) -> None:
            before_first_token.close()
            if token not in sampler.stop_ids:
                tell(detokenizer.add(token))

        try:
            with ExitStack() as before_first_token:
                before_first_token.enter_context(phase("reading the prompt"))
                completion = sampler.stream(request, on_token)
            tell(detokenizer.finish())
        finally:
            if shows:
                write("\n")
        if not completion.has_stopped:
            limit = (
                "--max-new-tokens" if prompt.most_new_tokens == self._prompter.max_new_tokens else "the model's context"
            )
            warn(f"The reply was cut off after {prompt.most_new_tokens:,} tokens, by {limit}.")
        return []

    def _run_episode(self, run: EpisodeRunner, prompt: Prompt, pieces: list[str], shows: bool) -> list[Message]:
        sampler = self._generator.sampler
        request = SamplingRequest(
            prompt.ids, (self._prompter.settings.seed, next(self._turns)), 1, prompt.most_new_tokens
        )
        with phase("running the episode"), sampler.with_one_policy():
            completion = run.in_chat(sampler, request, prompt.question, prompt.most_new_tokens, self._environment)
        episode = completion.transcript
        assert episode is not None
        self._environment = episode.environment  # A conversation keeps its tools' state.
        last = episode.response.text if episode.response.final else ""
        pieces.append(last)
        if shows:
            if earlier := episode.text.removesuffix(last).rstrip():
                say(earlier)
            write(last + "\n")
        if not completion.has_stopped:
            warn("The episode was cut off by --max-turns, --max-new-tokens or the model's context.")
        # Calls that were never run must not stand in the history.
        earlier_turns = episode.messages[: -1 if episode.messages[-1]["role"] == "assistant" else None]
        ending = episode.messages[-1] if episode.response.final else {"role": "assistant", "content": ""}
        return [*episode.asked, *earlier_turns, ending]


@contextmanager
def _chat_session(prompter: Prompter, first: Prompt) -> Iterator[_ChatSession]:
    job, settings = prompter.job, prompter.settings
    probe = np.array(job.source.tokenizer.encode(_PROBE, add_special_tokens=False))
    with ExitStack() as stack:
        with phase("checking the device"):
            hardware = stack.enter_context(take_hardware(settings, job.source, alone=True))
        # No reply can be longer than the model's context, however high --max-new-tokens is.
        longest = min(prompter.max_new_tokens, job.source.context_length or prompter.max_new_tokens)
        policy, plan = load_frozen_policy(job.source, hardware, probe, longest, bool(job.toolbox))
        sampling = SamplingOptions(longest, settings.temperature, settings.seed)
        yield _ChatSession(
            prompter, build_generator(job, policy, Parallel(policy, ALONE), plan, sampling, [first.stop_id])
        )
