"""Tokenised records: what the data layer hands to training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# What a method needs of each record. `labels` takes pairs too. `whole_pairs` are for a model that scores a finished
# conversation: each side is one sequence, whose only target is its last token.
Takes = Literal["replies", "pairs", "labels", "whole_pairs", "prompts", "classes", "queries", "relevance"]
# These are for a model with a `Head`: texts with their labels, queries with their documents, and pairs to score.
TEXT_TAKES = ("classes", "queries", "relevance")


class OutputKind(StrEnum):
    """What a policy gives for each target, in fp32."""

    TOKENS = "its log-probability"
    SCORE = "a reward model's score of the sequence up to and with it"
    HEAD = "what the model's `Head` makes of the whole sequence, whose only target is its last token"
    TOKENS_AND_VALUES = "two columns: its log-probability, and the value of the state before it"


@dataclass(frozen=True, eq=False)
class Image:
    """One image, as the model's processor has measured it."""

    id: int
    """What each of its tokens has in place of a token id: a negative number, from a digest of its bytes and `bound`."""
    source: Path | bytes
    bound: int
    """--image-size, or 0 for the processor's own."""
    width: int
    height: int
    tokens: int
    patches: int
    """What the tower makes of it."""
    grid: tuple[int, ...]
    """Frames, rows and columns of patches, where the model's positions have several axes; otherwise zeros."""


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """Tokens as the model sees them. `trained` is the loss mask: it marks the targets, so `trained[0]` is never set.

    For a model with a head it marks the last token instead, which may also be the first.
    With an image the ids have 64 bits, and its tokens have `Image.id`. So two images never look like a shared prefix.
    """

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def target_count(self) -> int:
        return int(self.trained.sum())


def without_images(ids: NDArray[np.int32]) -> NDArray[np.int32]:
    return ids[ids >= 0].astype(np.int32)


@dataclass(frozen=True)
class Question:
    """What a reward may know of a record."""

    prompt: str | list[dict[str, Any]]
    """Text where the record has text, and messages where it has messages."""
    messages: list[dict[str, Any]]
    """The prompt as a conversation, with any system message and history."""
    answer: str | None
    """The record's own reply, if it has one."""
    columns: Mapping[str, Any]
    place: str
    """Names the record in a message."""
    # What else it takes to write the prompt for a reward model, which may have another template or none.
    tools: list[dict[str, Any]] | None = None
    plain_prompt: str | None = None
    prefill: str = ""
    """The start of the reply, which the prompt holds after `messages`."""
    tool_calls: list[dict[str, Any]] | None = None
    """The record's own calls, each a `name` and its `arguments`."""
    template_args: Mapping[str, Any] | None = None
    is_earlier_turn: bool = False
    """It asks for a reply before the record's last one, which only `tool_call` scores."""


@dataclass(frozen=True)
class Response:
    """A completion's text, and its parts."""

    text: str
    """All that the model wrote, but for its stop token."""
    reasoning: str
    final: str
    """What follows the reasoning, with any tool calls as they were written."""
    answer: str
    """`final` without the tool calls."""
    tool_calls: list[dict[str, Any]]
    """Each a `name` and its `arguments`."""
    is_malformed: bool = False
    """It began a call that cannot be read."""
    is_cut_off: bool = False
    """It reached the length limit before the model wrote a stop token."""


@dataclass(frozen=True, eq=False)
class Example:
    """One record, or one window of a long text.

    It has several sequences where it is a pair, or where the template rewrites earlier turns for a later reply.
    """

    row: int
    sequences: tuple[TokenSequence, ...]
    labels: tuple[bool, ...] = ()
    """For each sequence, whether it is chosen or good. Empty where the data does not judge its replies."""
    question: Question | None = None
    """Only where a method takes prompts. The one sequence is then the prompt, and has no target."""
    margin: float = 0
    """Of a pair: by how much a reward model should prefer the chosen side."""

    @property
    def asked(self) -> Question:
        """The question, where the method is known to have one."""
        assert self.question is not None
        return self.question


@dataclass(frozen=True, eq=False)
class Transcript:
    """An episode with tools."""

    sequences: tuple[TokenSequence, ...]
    """One, and another wherever the template has rewritten earlier turns. Only sampled tokens are targets."""
    asked: list[dict[str, Any]]
    """The prompt, with what the environment has added."""
    messages: list[dict[str, Any]]
    """The replies and the tools' results."""
    response: Response
    """The last reply, with all the episode's calls. It has no answer if the episode ended on a call."""
    text: str
    """For people to read."""
    counts: Mapping[str, int]
    """Its `turns`, `tool_calls` and `failed_calls`."""
    environment: Any = None
    """The instance of the user's class that holds the tools' state. Only the rank that ran the tools has it."""


@dataclass(frozen=True, eq=False)
class Completion:
    """What the sampler wrote after a prompt, or in all the turns of an episode."""

    ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    """Of each token, at the temperature that it was drawn with. The losses take their own from a training forward."""
    has_stopped: bool
    """Its last token is a stop token; otherwise it was cut off."""
    transcript: Transcript | None = None

    def sequences_after(self, prompt: NDArray[np.int32]) -> tuple[TokenSequence, ...]:
        return self.transcript.sequences if self.transcript else (self.after(prompt),)

    def after(self, prompt: NDArray[np.int32]) -> TokenSequence:
        ids = np.concatenate([prompt, self.ids])
        return TokenSequence(ids, np.arange(len(ids)) >= len(prompt))


@dataclass(frozen=True)
class Score:
    """What the rewards make of one completion."""

    text: str
    reward: float | None
    """The weighted sum of the rewards; None where no reward gave a number."""
    by_reward: Mapping[str, float | None]
    """Each reward is followed by its parts, as `NAME/PART`. Only the completion's own part repeats the score."""
    response: Response | None = None


# Prompts, and for each its completions and their scores.
ScoredGroups = tuple[Sequence[Example], Sequence[Sequence[Completion]], Sequence[Sequence[Score]]]
