"""Fine-tune a language model on any accelerator, fast, and prove that the result is right."""

from typing import TYPE_CHECKING, Any

from tunefork import rewards
from tunefork._api import (
    audit,
    chat,
    compare,
    devices,
    distill,
    doctor,
    dpo,
    eval,
    export,
    grpo,
    kto,
    migrate,
    ppo,
    predict,
    preview,
    report,
    resume,
    reward,
    sft,
    sweep,
)
from tunefork._commands.common.run_object import Run
from tunefork._core.errors import RefusedError, RunFailedError, RunStoppedError, TuneforkError
from tunefork._core.files import ensure_home
from tunefork._distributed.launch import reserve_devices, visibility_mask

if TYPE_CHECKING:
    from tunefork._training.tracer import Tracer

__all__ = [
    "RefusedError",
    "Run",
    "RunFailedError",
    "RunStoppedError",
    "Tracer",
    "TuneforkError",
    "audit",
    "chat",
    "compare",
    "devices",
    "distill",
    "doctor",
    "dpo",
    "eval",
    "export",
    "grpo",
    "kto",
    "migrate",
    "ppo",
    "predict",
    "preview",
    "report",
    "reserve_devices",
    "resume",
    "reward",
    "rewards",
    "sft",
    "sweep",
    "visibility_mask",
]

ensure_home()


def __getattr__(name: str) -> Any:
    # Late, since it imports torch.
    if name == "Tracer":
        from tunefork._training.tracer import Tracer

        return Tracer
    raise AttributeError(f"module 'tunefork' has no attribute {name!r}")
