"""`--choices`: the probability of each of a few replies, from one pass over the prompt."""

import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field

from tunefork._config import Settings
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.sequences import Completion, Example, Question, Score, TokenSequence
from tunefork._objectives.base import BatchItem, StepContext

if TYPE_CHECKING:
    from tunefork._generation.hosts import Peers
    from tunefork._generation.rewards import RewardSet

_MOST_CHOICES = 1000
# So many are always in one micro-batch, and share their prompt however long that is.
_CHOICES_TOGETHER = 32
# How a reply is tokenised depends on the end of its prompt, and never on more tokens than these.
_DECIDING_TOKENS = 4
# The stop token, and what a template may write before a reply, such as an empty block of reasoning.
_SPARE_TOKENS = 8


def _as_choices(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return given
    choices = [unicodedata.normalize("NFC", str(each)).strip() for each in given]
    if len(choices) < 2 or not all(choices) or len(set(choices)) < len(choices):
        raise ValueError("expected two or more different replies, with spaces between them, as in --choices yes no")
    return choices


class ChoiceSettings(Settings):
    """Choosing among replies"""

    choices: Annotated[list[str] | None, BeforeValidator(_as_choices), Field(max_length=_MOST_CHOICES)] = None
    """Take the likeliest of these replies, and give each one's share of their probability."""


class Chosen(NamedTuple):
    # The logarithm of each choice's share, in the order of the choices.
    log_shares: list[float]
    completion: Completion
    score: Score


def room_for(choices: Sequence[str], tokenizer: Any) -> int:
    """The tokens that a prompt must leave free."""
    return max(len(tokenizer.encode(each, add_special_tokens=False)) for each in choices) + _SPARE_TOKENS


class Chooser:
    """A choice is scored as training would write it, with its stop token, so one choice may begin another."""

    def __init__(self, choices: Sequence[str], tokenizer: Any, stop_ids: Collection[int]) -> None:
        from tunefork._data.templates.encoding import Encoder
        from tunefork._data.templates.turns import TurnWriter

        self.choices = choices
        self._writer, self._encoder = TurnWriter(tokenizer, stop_ids), Encoder(tokenizer)
        self._known: dict[object, list[np.ndarray]] = {}

    def __call__(
        self, examples: Sequence[Example], context: StepContext, metrics: "RewardSet", ranks: "Peers"
    ) -> list[Chosen]:
        """The `metrics` score the likeliest choice as if the model had written it. All ranks make the same call."""
        from tunefork._data.templates.responses import parse_response

        replies = [self.replies_to(example) for example in examples]
        items = [
            BatchItem([_joined(example.sequences[0].ids, reply) for reply in own[start : start + _CHOICES_TOGETHER]])
            for example, own in zip(examples, replies, strict=True)
            for start in range(0, len(own), _CHOICES_TOGETHER)
        ]
        read = context.forward_no_grad(items)
        logprobs = np.array([float(each.sum()) for each in read]).reshape(len(examples), len(self.choices))
        if not np.isfinite(logprobs).all():
            raise RunFailedError("The model's probabilities are not finite. Try --precision fp32.")
        log_shares, best = logprobs - np.logaddexp.reduce(logprobs, axis=1, keepdims=True), logprobs.argmax(1).tolist()
        completions = [
            Completion(own[index], read[number * len(own) + index].numpy(), has_stopped=True)
            for number, (own, index) in enumerate(zip(replies, best, strict=True))
        ]
        responses = [parse_response(self.choices[index]) for index in best]
        questions = [example.question for example in examples if example.question]
        scores = metrics.score(questions, responses, [each.ids.tolist() for each in completions], ranks)
        return [Chosen(*each) for each in zip(log_shares.tolist(), completions, scores, strict=True)]

    def replies_to(self, example: Example) -> list[np.ndarray]:
        """Each choice's tokens after this prompt."""
        question = example.question
        assert question is not None
        key = example.sequences[0].ids[-_DECIDING_TOKENS:].tobytes(), question.prefill, bool(question.tools)
        if key not in self._known:
            self._known[key] = replies = [self._tokens_of(choice, question) for choice in self.choices]
            if len({each.tobytes() for each in replies}) < len(replies):
                raise RefusedError("The model's tokenizer does not tell two of the --choices apart. Leave one out.")
        return self._known[key]

    def _tokens_of(self, choice: str, question: Question) -> np.ndarray:
        from tunefork._data.problems import BadRecordError, Place
        from tunefork._data.schema.records import Conversation

        conversation = Conversation(
            Place(Path(question.place), 0, 0),
            [*question.messages, {"role": "assistant", "content": question.prefill + choice}],
            [len(question.messages)],
            question.tools,
            question.plain_prompt,
            prefill=question.prefill,
            template_args=question.template_args,
        )
        try:
            (sequence,) = self._encoder.sequences(self._writer.turns(conversation))
        except (BadRecordError, ValueError) as error:
            raise RefusedError(f"The choice {choice!r:.60} cannot be a reply to {question.place}: {error}") from None
        return sequence.ids[sequence.trained]


def _joined(prompt: np.ndarray, reply: np.ndarray) -> TokenSequence:
    ids = np.concatenate([prompt, reply])
    return TokenSequence(ids, np.arange(len(ids)) >= len(prompt))
