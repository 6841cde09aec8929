"""A model or a tokenizer that is given in Python as an object. It becomes a folder, as records become a file.

The caller's objects are only read. So the run can start other ranks, and be resumed, without them.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError, safe_open
from transformers import AutoTokenizer, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from tunefork._config import ModelSettings
from tunefork._config.settings import PrecisionName
from tunefork._core.errors import RefusedError, as_os_errors, first_line
from tunefork._core.files import cache_folder, make_private, partial_beside, private_folder, publish
from tunefork._core.terminal import say, warn
from tunefork._devices import Cpu, Precision
from tunefork._kernels.trials import relative_gap
from tunefork._models.adapters.building import load_frozen_model
from tunefork._models.loading import quiet_transformers
from tunefork._models.location import digest_of_files
from tunefork._models.source import ModelSource, open_model_source
from tunefork._models.structure import decoder_layers, layer_configs

# They say how a model was loaded, and nothing of what it computes.
_HOW_IT_WAS_LOADED = {"dtype", "_name_or_path", "use_cache", "transformers_version", "pad_token_id", "architectures"}
_PROBE_TOKENS, _PROBE_VOCABULARY = 16, 256
_UNSAVED = "The loaded model computes something that its saved files do not"
_WAY_OUT = "A replaced module, a hook or a patched forward cannot be saved. Make the change in its config, or undo it."
# Of the relative gap in logits. The object may be on another device, or use another attention kernel.
_TOLERANCES: dict[PrecisionName, float] = {"fp32": 2e-3, "fp16": 2e-2, "bf16": 1e-1}


def tokenizer_folder(tokenizer: Any) -> str:
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
    if not hasattr(tokenizer, "convert_tokens_to_ids"):
        raise RefusedError(f"tokenizer= takes a transformers tokenizer, a folder or a hub name: {tokenizer!r:.80}")
    return _stored(tokenizer.save_pretrained)


def model_settings(model: Any, tokenizer: str | None, trusts: bool) -> dict[str, Any]:
    """The settings that name the model: its origin if the files there are still the same, and otherwise a copy."""
    settings = _name_of(model, tokenizer, trusts)
    named = ModelSettings(
        model=settings["model"], revision=settings.get("revision"), tokenizer=tokenizer, trust_remote_code=trusts
    )
    _refuse_other_outputs(model, open_model_source(named))
    return settings


def _refuse_other_outputs(model: Any, source: ModelSource) -> None:
    """Files hold only weights and a config. A replaced module, a hook or a patched forward would be lost."""
    embedding = model.get_input_embeddings().weight
    precision = next((each for each in map(Precision, _TOLERANCES) if each.dtype == embedding.dtype), Precision("fp32"))
    with quiet_transformers():
        copy = load_frozen_model(source, Cpu(), precision)
    # Half precision can hide a small change in the outputs, so the activations are compared by name too.
    kinds = _activations(copy)
    for name, kind in _activations(model).items():
        if kinds.get(name, kind) != kind:
            raise RefusedError(f"{_UNSAVED}: its {name} is a {kind}, and not a {kinds[name]}. {_WAY_OUT}")
    ids = torch.randint(len(embedding), (1, _PROBE_TOKENS), generator=torch.Generator().manual_seed(0))
    # Not a multimodal model's placeholder for an image or a sound, which a text-only pass refuses.
    ids = ids % min(len(embedding), _PROBE_VOCABULARY)
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            own = model.eval()(input_ids=ids.to(embedding.device), use_cache=False).logits
            loaded = copy(input_ids=ids, use_cache=False).logits
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    gap = relative_gap(loaded.float(), own.float().cpu()) if loaded.shape == own.shape else math.inf
    if not gap <= _TOLERANCES[precision.name]:
        raise RefusedError(f"{_UNSAVED}: their outputs differ by {gap:.1e}. {_WAY_OUT}")


def _activations(model: Any) -> dict[str, str]:
    """The class of each module that has no weights. Dropout does nothing in evaluation mode."""
    modules = ((name, each) for name, each in model.named_modules() if next(each.parameters(), None) is None)
    return {name: type(each).__name__ for name, each in modules if "dropout" not in name}


def _name_of(model: Any, tokenizer: str | None, trusts: bool) -> dict[str, Any]:
    whole = model.get_base_model() if isinstance(model, PeftModel) else model
    if not isinstance(whole, PreTrainedModel):
        raise RefusedError(f"model= takes a transformers or peft model, a folder or a hub name: {model!r:.80}")
    if getattr(whole.config, "quantization_config", None) or any(each.is_meta for each in whole.parameters()):
        raise RefusedError("The loaded model is quantised or offloaded. Give its name, with quantize='nf4' for QLoRA.")
    origin = _unchanged_origin(whole, trusts)
    if not origin and not tokenizer:
        raise RefusedError("A model that is not as it was loaded needs its tokenizer: add tokenizer=.")
    if not isinstance(model, PeftModel):
        if len({each.requires_grad for each in model.parameters()}) > 1:
            warn("The loaded model's frozen weights have no effect: `adapter` and `targets` say what trains.")
        return origin or {"model": _copy_of(whole, tokenizer or "")}
    if not origin or len(model.peft_config) > 1:
        raise RefusedError("The peft model has several adapters or a changed base. Give `model.merge_and_unload()`.")
    dropout = getattr(model.active_peft_config, "lora_dropout", 0)
    return {"model": _stored(lambda folder: _save_adapter(model, origin, folder))} | (
        {"lora_dropout": dropout} if dropout else {}
    )


def _save_adapter(model: Any, origin: dict[str, Any], folder: Path) -> None:
    model.save_pretrained(folder)
    for path in (folder / model.active_adapter).glob("*"):  # Only the adapter named "default" is saved at the top.
        path.rename(folder / path.name)
    config = PeftConfig.from_pretrained(str(folder))
    config.base_model_name_or_path, config.revision = origin["model"], origin["revision"]
    config.save_pretrained(str(folder))


def _copy_of(model: Any, tokenizer: str) -> str:
    def save(folder: Path) -> None:
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(tokenizer, mistral_format=False).save_pretrained(folder)

    name = _stored(save)
    say(f"The loaded model was copied to {name}, which an adapter needs as its base. `tunefork export` merges the two.")
    return name


def _unchanged_origin(model: Any, trusts: bool) -> dict[str, Any] | None:
    name = model.name_or_path
    revision = None if Path(name).is_dir() else getattr(model.config, "_commit_hash", None)
    if not name or not (revision or Path(name).is_dir()):
        return None
    try:
        source = open_model_source(ModelSettings(model=name, revision=revision, trust_remote_code=trusts))
        files = [path for path in source.weight_files() if path.suffix == ".safetensors"]
    except RefusedError:
        return None  # It is gone, or has no tokenizer.
    if source.adapter or len(decoder_layers(model)) < len(layer_configs(source.config)):
        return None
    if _description(model.config) != _description(source.config):
        return None
    own = {
        name: each for name, each in model.state_dict().items() if not re.search(r"\.(lora_|modules_to_save\.)", name)
    }
    state = {re.sub(r"\.(base_layer|original_module)", "", name): each for name, each in own.items()}
    tensors = revert_weight_conversion(model, state)
    unseen, matched = set(tensors), set()
    for path in files:
        with safe_open(path, "pt") as file:
            for key in unseen & set(file.keys()):
                if not torch.equal(tensors[key].cpu(), file.get_tensor(key).to(tensors[key].dtype)):
                    return None
                matched.add(tensors[key].data_ptr())
    # A tied weight is stored once.
    is_whole = all(each.data_ptr() in matched for each in tensors.values())
    return {"model": source.base, "revision": revision} if is_whole else None


def _description(config: Any) -> dict[str, Any]:
    def cleaned(values: dict[str, Any]) -> dict[str, Any]:
        kept = (name for name in values if name not in _HOW_IT_WAS_LOADED)
        return {name: cleaned(values[name]) if isinstance(values[name], dict) else values[name] for name in kept}

    return cleaned(config.to_dict())


def _stored(save: Callable[[Path], object]) -> str:
    """Under a name that its contents decide."""
    folder = cache_folder().absolute() / "models"
    try:
        private_folder(folder)
        with partial_beside(folder / "model") as unnamed, quiet_transformers(), as_os_errors():
            save(unnamed)
            make_private(unnamed)
            digest = digest_of_files(path for path in sorted(unnamed.rglob("*")) if path.is_file())
            if not (path := folder / digest[:16]).exists():
                publish(unnamed, path)
    except (OSError, SafetensorError) as error:
        raise RefusedError(
            f"Cannot write to {folder}: {first_line(error).rstrip('.')}. Set TUNEFORK_CACHE to a folder with room."
        ) from None
    return str(path)
