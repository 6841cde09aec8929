"""New and untrained tokens."""

from typing import Any

from tunefork._adapters.request import Request
from tunefork._models.source import ModelSource


def make_room_for_tokens(model: Any, source: ModelSource) -> None:
    """Add rows for the tokens that the tokenizer has and the model has not."""


def trainable_tokens(model: Any, request: Request) -> dict[str, list[int]] | None:
    """As peft's `trainable_token_indices`."""
    return None
