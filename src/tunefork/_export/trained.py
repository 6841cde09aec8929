"""The model that is to be exported, as it was trained. Its layers are in mapped files, and never all in memory."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import AutoConfig

from tunefork._config import ADAPTERS, ModelSettings
from tunefork._core.errors import RefusedError
from tunefork._devices import Cpu, Device, Precision
from tunefork._export.measuring import upcast_all_but_matrices_in_blocks
from tunefork._export.settings import ExportSettings
from tunefork._job.checkpoints import rebuild
from tunefork._job.inputs import Input, Inputs
from tunefork._job.prompt_format import PromptFormat
from tunefork._job.stored import Training
from tunefork._models.adapters.saved import with_saved_adapter
from tunefork._models.adapters.tokens import make_room_for_tokens
from tunefork._models.loading import ModelFiles
from tunefork._models.location import refusing_unreadable
from tunefork._models.paging import page_out
from tunefork._models.prequantized import scheme_of
from tunefork._models.repository import Repository
from tunefork._models.source import ModelSource, open_model_source
from tunefork._models.structure import decoder_layers
from tunefork._runs.folder import Run

_HALF = {"BF16": Precision("bf16"), "F16": Precision("fp16")}


@dataclass(frozen=True)
class Trained:
    model: Any
    source: ModelSource
    prompt_format: PromptFormat
    # That of the files which hold the whole weights.
    stored: Precision
    # The folder for the layers that differ from those in the base's files.
    scratch: Path

    @property
    def is_quantised(self) -> bool:
        """The adapter was trained on weights that were rounded to NF4."""
        return self.source.quantize == "nf4"


def load_finished(folder: Path, settings: ExportSettings) -> Trained:
    named = ModelSettings(model=str(folder), base=settings.base, trust_remote_code=settings.trust_remote_code)
    return _load(open_model_source(named), folder, settings)


def needs_start(training: Training | None) -> bool:
    """Whether the run's own effect shows only beside another model: it trained every weight, or an earlier adapter."""
    if not training:
        return False
    weights, whole = ([each.digest for each in training.inputs.of("model", kind)] for kind in ("weights", "base"))
    return training.settings.adapter == "none" or weights != whole


def load_start(training: Training, settings: ExportSettings) -> Trained | None:
    """The model that the run began with. None if it is gone, or has changed."""
    began = training.settings
    named = ModelSettings(
        model=began.model,
        revision=began.revision,
        base=began.base,
        context_length=began.context_length,
        trust_remote_code=settings.trust_remote_code,
    )
    try:
        source = open_model_source(named)
        if Inputs([Input(setting="model", kind="weights", location=began.model, digest=source.digest())]).changed_since(
            training.inputs
        ):
            return None
        return _load(source, Path(began.model), settings)
    except RefusedError:
        return None


def _load(source: ModelSource, folder: Path, settings: ExportSettings) -> Trained:
    if source.adapter and (kind := source.adapter_config.get("peft_type")) != "LORA":
        raise unmergeable(folder, kind)
    if source.adapter_config.get("alora_invocation_tokens"):
        raise unmergeable(folder, "activated LoRA")
    stored = stored_precision(source, settings)
    model = _mapped(ModelFiles(source, stored.dtype, Cpu(), source.is_reward_model), _scratch(settings))
    upcast_all_but_matrices_in_blocks(model)
    make_room_for_tokens(model, source)
    if source.adapter:
        # On the host: a layer that had been on the device would come back into memory.
        model = with_saved_adapter(model, source.adapter_folder, Cpu())
    return Trained(model.eval(), source, PromptFormat.saved_with(source), stored, _scratch(settings))


def _mapped(files: ModelFiles, scratch: Path) -> Any:
    model = files.load(defers_layers=True)
    for layer in decoder_layers(model):
        files.read_layer(layer)
        page_out(layer, scratch)
    return model


def _scratch(settings: ExportSettings) -> Path:
    """Beside the export, since the system's temporary folder may be too small for a model, or in memory."""
    return settings.out.resolve().parent


def load_checkpoint(run: Run, step: int, settings: ExportSettings, device: Device) -> Trained:
    if not ADAPTERS[adapter := run.config["adapter"]].is_mergeable:
        raise unmergeable(run.path, adapter.upper())
    precision_for, scratch = partial(stored_precision, settings=settings), _scratch(settings)
    rebuilt = rebuild(run, step, settings.base, settings.trust_remote_code, device, precision_for, scratch)
    return Trained(*rebuilt, scratch)


def reload_model(folder: Path, source: ModelSource, is_reward_model: bool, settings: ExportSettings) -> Any:
    """From the export's own config and files, which transformers reads as it would for a user, a part at a time."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
    written = replace(
        source,
        base_files=Repository(str(folder)),
        adapter_files=None,
        adapter_config={},
        config=config,
        saved_head=source.head,
    )
    files = ModelFiles(written, config.dtype, Cpu(), is_reward_model)
    model = _mapped(files, _scratch(settings))
    files.read_towers(model)  # No text reaches them, but they too must load.
    return model


def unmergeable(folder: Path, kind: object) -> RefusedError:
    return RefusedError(
        f"{folder} holds a {kind} adapter, which cannot be merged or exported: only LoRA, DoRA and EVA can. "
        "Use it as it is, with `tunefork chat` or peft's AutoPeftModelForCausalLM, or train with --adapter lora."
    )


def stored_precision(source: ModelSource, settings: ExportSettings) -> Precision:
    """The narrowest that loses nothing. The files are asked, since a config's `dtype` is often wrong."""
    if scheme_of(source.config):
        return Precision("bf16" if settings.dtype == "auto" else settings.dtype)  # What it is unpacked to.
    kinds: set[str] = set()
    for path in source.weight_files():
        if path.suffix == ".safetensors" and not path.name.startswith("adapter_"):
            with refusing_unreadable(source.base), safe_open(path, "pt") as file:
                kinds |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118 (it is no dict)
    floats = [kind for kind in kinds if "F" in kind]
    return _HALF.get(floats[0], Precision("fp32")) if len(floats) == 1 else Precision("fp32")
