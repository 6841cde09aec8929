"""The model that is to be exported, as it was trained, in host memory."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import AutoModelForSequenceClassification

from tunefork._commands.common.rebuilding import rebuild
from tunefork._commands.export.folders import refuse_replacing
from tunefork._commands.export.settings import ExportSettings
from tunefork._commands.export.upcast import upcast_all_but_matrices_in_blocks
from tunefork._config import ADAPTERS, ModelSettings
from tunefork._core.errors import RefusedError
from tunefork._devices import Cpu, Device, Precision
from tunefork._models.adapters.saved import with_saved_adapter
from tunefork._models.adapters.tokens import make_room_for_tokens
from tunefork._models.loading import ModelFiles, own_attention
from tunefork._models.quantization.prequantized import scheme_of
from tunefork._models.source import (
    ModelSource,
    defining_files,
    open_model_source,
    published_auto_class,
    refusing_unreadable,
)
from tunefork._runs.folder import Run

_HALF = {"BF16": Precision("bf16"), "F16": Precision("fp16")}


@dataclass(frozen=True)
class Trained:
    model: Any
    source: ModelSource
    # That of the files which hold the whole weights.
    stored: Precision
    stop_ids: Collection[int]
    # The adapter was trained on weights that were rounded to NF4.
    is_quantised: bool
    is_legacy: bool


def load_finished(folder: Path, settings: ExportSettings, device: Device) -> Trained:
    named = ModelSettings(model=str(folder), base=settings.base, trust_remote_code=settings.trust_remote_code)
    source = open_model_source(named)
    if source.adapter and (kind := source.adapter_config.get("peft_type")) != "LORA":
        raise unmergeable(folder, kind)
    if source.adapter_config.get("alora_invocation_tokens"):
        raise unmergeable(folder, "activated LoRA")
    refuse_replacing_base(settings, source)
    stored = stored_precision(source, settings)
    model = ModelFiles(source, stored.dtype, Cpu(), source.is_reward_model).load()
    upcast_all_but_matrices_in_blocks(model)
    make_room_for_tokens(model, source)
    if source.adapter:
        model = with_saved_adapter(model, source.adapter_folder, device)
    return Trained(model.eval(), source, stored, source.stop_ids, source.quantize == "nf4", source.is_legacy)


def load_checkpoint(run: Run, step: int, settings: ExportSettings, device: Device) -> Trained:
    def holding(source: ModelSource) -> Precision:
        refuse_replacing_base(settings, source)
        return stored_precision(source, settings)

    if not ADAPTERS[adapter := run.config["adapter"]].is_mergeable:
        raise unmergeable(run.path, adapter.upper())
    model, spec = rebuild(run, step, settings.base, settings.trust_remote_code, device, holding)
    is_quantised = run.config["quantize"] == "nf4"
    return Trained(model, spec.source, spec.precision, spec.data.stop_ids, is_quantised, spec.notes["legacy_layers"])


def reload_model(folder: Path, source: ModelSource, is_reward_model: bool) -> Any:
    """With transformers alone, as a user would."""
    kind: Any = AutoModelForSequenceClassification if is_reward_model else published_auto_class(source.config)
    attention = own_attention(source.config, Cpu())
    return kind.from_pretrained(folder, attn_implementation=attention, trust_remote_code=source.trust_remote_code)


def unmergeable(folder: Path, kind: object) -> RefusedError:
    return RefusedError(
        f"{folder} holds a {kind} adapter, which cannot be merged or exported: only LoRA, DoRA and EVA can. "
        "Use it as it is, with `tunefork chat` or peft's AutoPeftModelForCausalLM, or train with --adapter lora."
    )


def refuse_replacing_base(settings: ExportSettings, source: ModelSource) -> None:
    if config := source.base_files.file("config.json"):
        refuse_replacing(settings.out, config.parent, "the base model")


def stored_precision(source: ModelSource, settings: ExportSettings) -> Precision:
    """The narrowest that loses nothing. The files are asked, since a config's `dtype` is often wrong."""
    if scheme_of(source.config):
        return Precision("bf16" if settings.dtype == "auto" else settings.dtype)  # What it is unpacked to.
    kinds: set[str] = set()
    for path in defining_files(source):
        if path.suffix == ".safetensors" and not path.name.startswith("adapter_"):
            with refusing_unreadable(source.base), safe_open(path, "pt") as file:
                kinds |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118 (it is no dict)
    floats = [kind for kind in kinds if "F" in kind]
    return _HALF.get(floats[0], Precision("fp32")) if len(floats) == 1 else Precision("fp32")
