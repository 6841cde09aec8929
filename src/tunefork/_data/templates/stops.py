"""Which token ends a reply."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tunefork._core.errors import RefusedError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Ending:
    stop_id: int
    text: str
    """What the template writes from the stop token on. It is taken off the reply, and `stop_id` is put there."""


class StopTokens:
    """Reads stop tokens from text that a template wrote, since a model's own list may be incomplete."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int]) -> None:
        self._declared = [token_id for token_id in (tokenizer.eos_token_id, *sorted(stop_ids)) if token_id is not None]
        self._ids = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or token_id in self._declared
        }
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def end_of_text(self) -> int:
        if not self._declared:
            raise RefusedError(
                "The model has no end-of-text token, so it cannot learn to stop. "
                "Set eos_token in its tokenizer_config.json."
            )
        return self._declared[0]

    def written_in(self, closing: str) -> Ending | None:
        """The ending in `closing`, the text that a template writes after a reply's content."""
        first = match = self._marker.search(closing)
        if first is None or match is None:
            return None
        # Of adjacent markers, those before the stop token close a part of the reply, as Cohere's END_RESPONSE does.
        while self._ids[match[0]] not in self._declared and (following := self._marker.match(closing, match.end())):
            match = following
        if self._ids[match[0]] not in self._declared and closing[match.end() :].strip():
            match = first  # Words follow, so the later markers open the next turn.
        return Ending(self._ids[match[0]], closing[match.start() :])

    def at_end_of(self, reply: str) -> Ending | None:
        matches = list(self._marker.finditer(reply))
        if not matches or reply[matches[-1].end() :].strip():
            return None
        return Ending(self._ids[matches[-1][0]], reply[matches[-1].start() :])

    def opening(self, next_turn: str) -> int:
        """The stop token for a template that writes none: the next turn's marker if the model stops there (GLM)."""
        match = self._marker.match(next_turn.lstrip())
        return self._ids[match[0]] if match and self._ids[match[0]] in self._declared else self.end_of_text()
