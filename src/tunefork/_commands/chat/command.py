"""`chat`: one reply, or a conversation on the terminal or through a pipe."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

import numpy as np

from tunefork._commands.chat.prompting import Detokenizer, PastContextError, Prompt, Prompter
from tunefork._commands.chat.settings import ChatSettings
from tunefork._commands.common.inference import frozen_policy, take_device
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import say, stderr, warn, write
from tunefork._data.schema.messages import Message
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import ALONE
from tunefork._generation.sampling import Sampler, SamplingRequest
from tunefork._generation.tools.episodes import EpisodeRunner
from tunefork._models.policy import Policy

# For the start-up checks, which come before the user has written anything.
_PROBE = "Which river runs through Paris, and where does it end? The Seine does. It rises in Burgundy and flows west."


def answer(settings: ChatSettings, prompt: str | Sequence[Message], shows: bool = False) -> str:
    prompter = Prompter(settings)
    asked = prompter(prompt)
    pieces: list[str] = []
    with _chat_session(prompter) as session:
        session.reply(asked, pieces, shows)
    return "".join(pieces)


def converse(settings: ChatSettings) -> None:
    """Each line of stdin is a message."""
    prompter, is_live = Prompter(settings), sys.stdin.isatty()
    asked = prompter("Hello")  # Refuses a system message that the model cannot take, before the weights load.
    history: list[Message] = []
    with _chat_session(prompter) as session:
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
    def __init__(self, prompter: Prompter, policy: Policy, probe: np.ndarray) -> None:
        self._prompter, self._policy, self._probe = prompter, policy, probe
        self._samplers: dict[tuple[frozenset[int], int], Sampler] = {}
        self._turns = count()
        self._environment: object = None

    def reply(self, prompt: Prompt, pieces: list[str], shows: bool) -> list[Message]:
        """Adds the text to `pieces` as it comes, so that an interrupted reply keeps what it had.

        With tools it gives the whole conversation.
        """
        if self._prompter.episodes:
            return self._run_episode(self._prompter.episodes, prompt, pieces, shows)
        settings = self._prompter.settings
        detokenizer = Detokenizer(self._prompter.source.tokenizer, continues_text=not self._prompter.has_template)

        def tell(piece: str) -> None:
            pieces.append(piece)
            if shows:
                write(piece)

        def on_token(token: int) -> None:
            if token not in prompt.stop_ids:
                tell(detokenizer.add(token))

        try:
            completion = self._sampler(prompt).stream(prompt.ids, (settings.seed, next(self._turns)), on_token)
            tell(detokenizer.finish())
        finally:
            if shows:
                write("\n")
        if not completion.has_stopped:
            limit = "--max-new-tokens" if prompt.most_new_tokens == settings.max_new_tokens else "the model's context"
            warn(f"The reply was cut off after {prompt.most_new_tokens:,} tokens, by {limit}.")
        return []

    def _run_episode(self, run: EpisodeRunner, prompt: Prompt, pieces: list[str], shows: bool) -> list[Message]:
        sampler = self._sampler(prompt)
        request = SamplingRequest(prompt.ids, (self._prompter.settings.seed, next(self._turns)), 1)
        with sampler.with_one_policy():
            ((completion,),) = run(sampler, [request], [prompt.question], prompt.most_new_tokens, self._environment)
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

    def _sampler(self, prompt: Prompt) -> Sampler:
        """One serves until the conversation nears the end of the context."""
        settings, policy, limits = self._prompter.settings, self._policy, (prompt.stop_ids, prompt.most_new_tokens)
        if limits not in self._samplers:
            sampler = Sampler(policy, Parallel(policy, ALONE), *limits, settings.temperature)
            sampler.choose_path(self._probe, settings.plain)
            if self._prompter.episodes:
                sampler.choose_keeping(self._probe)
            self._samplers[limits] = sampler
        return self._samplers[limits]


@contextmanager
def _chat_session(prompter: Prompter) -> Iterator[_ChatSession]:
    source, settings = prompter.source, prompter.settings
    probe = np.array(source.tokenizer.encode(_PROBE, add_special_tokens=False))
    with take_device(settings, source) as (device, precision):
        yield _ChatSession(prompter, frozen_policy(source, device, precision, probe, settings.plain), probe)
