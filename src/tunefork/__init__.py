"""Fine-tune a language model on any accelerator, fast, and prove that the result is right."""

from tunefork._api import preview, sft
from tunefork._errors import RefusedError, RunFailedError, TuneforkError
from tunefork._run_folder import Run

__all__ = ["RefusedError", "Run", "RunFailedError", "TuneforkError", "preview", "sft"]
