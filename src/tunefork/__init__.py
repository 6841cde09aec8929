"""Fine-tune a language model on any accelerator, fast, and prove that the result is right."""

from typing import TYPE_CHECKING, Any

from tunefork import rewards
from tunefork._commands.audit import audit
from tunefork._commands.chat import chat
from tunefork._commands.compare import compare
from tunefork._commands.devices import devices
from tunefork._commands.doctor import doctor
from tunefork._commands.eval import eval
from tunefork._commands.export import export
from tunefork._commands.migrate import migrate
from tunefork._commands.predict import predict
from tunefork._commands.preview import preview
from tunefork._commands.report import report
from tunefork._commands.resume import resume
from tunefork._commands.split import split
from tunefork._commands.sweep import sweep
from tunefork._commands.train import classify, distill, dpo, embed, grpo, kto, ppo, rerank, reward, sft
from tunefork._core.errors import RefusedError, RunFailedError, RunStoppedError, TuneforkError
from tunefork._core.files import ensure_home
from tunefork._distributed.launch import reserve_devices, visibility_mask
from tunefork._job.run_object import Run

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
    "classify",
    "compare",
    "devices",
    "distill",
    "doctor",
    "dpo",
    "embed",
    "eval",
    "export",
    "grpo",
    "kto",
    "migrate",
    "ppo",
    "predict",
    "preview",
    "report",
    "rerank",
    "reserve_devices",
    "resume",
    "reward",
    "rewards",
    "sft",
    "split",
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
