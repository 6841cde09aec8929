"""EVA."""

from typing import Any

from peft import LoraConfig

from tunefork._adapters.request import Request


def with_eva(model: Any, config: LoraConfig, request: Request) -> Any:
    raise NotImplementedError
