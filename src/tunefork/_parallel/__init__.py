"""Spreading one policy over the ranks."""

from tunefork._parallel.base import Parallel
from tunefork._parallel.ddp import Ddp
from tunefork._parallel.fsdp import Fsdp

__all__ = ["Ddp", "Fsdp", "Parallel"]
