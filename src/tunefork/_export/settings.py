"""The settings of `export`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from tunefork._config import Settings
from tunefork._config.inference import CheckpointName
from tunefork._config.settings import PrecisionName
from tunefork._config.types import AbsolutePath, ModelName


class ExportSettings(Settings):
    """Export"""

    out: AbsolutePath
    """The folder to write the model to."""
    format: Literal["transformers", "gguf", "adapter"] = "transformers"
    """A merged model for transformers and vLLM; a GGUF file for llama.cpp and Ollama; or the peft adapter alone."""
    quantize: Annotated[str, AfterValidator(str.lower)] | None = None
    """How a GGUF file stores the weights: f16, q8_0, q4_k_m or any other type of llama-quantize. Default: f16, or f32
    where that would blur the update."""
    push: str | None = None
    """Then upload it to this repository on the Hugging Face hub, as in owner/name."""
    public: bool = False
    """Let the repository be public."""
    overwrite: bool = False
    """Replace the model that --out holds."""
    dtype: Literal["auto", PrecisionName] = "auto"
    """How the weights are stored. auto is as the base model's are, or fp32 where that would blur the update."""
    checkpoint: CheckpointName = None
    """best (by the held-out evaluations), last, or a step's number. Default: the finished run's model."""
    base: ModelName | None = None
    """Where the base model now is, if it has moved."""
    device: str = "auto"
    """The device that merges, one layer at a time. The model stays on the host."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code."""

    @model_validator(mode="after")
    def _options_suit_the_format(self) -> Self:
        if self.quantize and self.format != "gguf":
            raise ValueError("--quantize is for a GGUF file: add --format gguf")
        if self.dtype != "auto" and self.format != "transformers":
            raise ValueError("--dtype is for --format transformers")
        if self.public and not self.push:
            raise ValueError("--public is for an upload: add --push owner/name")
        return self
