"""Context-aware prompt tuning."""

from typing import Any

from tunefork._adapters.request import Request


def with_cpt(model: Any, request: Request) -> Any:
    raise NotImplementedError
