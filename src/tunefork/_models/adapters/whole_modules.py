"""`modules_to_save`: modules that train whole beside a LoRA.

peft wraps a copy of each, which the fast paths would not know. Here the modules themselves train, and take peft's form
only as they are saved.
"""

from pathlib import Path
from typing import Any

from peft import PeftConfig
from peft.utils.other import ModulesToSaveWrapper
from safetensors.torch import load_file, save_file
from torch import nn

from tunefork._core.errors import RefusedError, did_you_mean
from tunefork._models.structure import decoder_layers, language_model_of

_ATTRIBUTE = "tunefork_whole_modules"
# peft trains and saves a copy of these, unasked, in any model that gives scores.
SAVED_BY_PEFT = ("score", "classifier", "pre_classifier")


def ends_with(name: str, endings: list[str]) -> bool:
    """In whole parts, as peft matches them: `norm` is not `input_layernorm`."""
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def whole_modules(model: Any, endings: list[str]) -> dict[str, nn.Module]:
    """By name."""
    modules = {name: each for name, each in model.named_modules() if endings and any(True for _ in each.parameters())}
    for ending in endings:
        if not any(ends_with(name, [ending]) for name in modules):
            known = {name.rpartition(".")[2] for name in modules}
            raise RefusedError(f"--modules-to-save {ending} names no module with weights.{did_you_mean(ending, known)}")
    # A reward model's score layer is saved in any case.
    return {name: each for name, each in modules.items() if ends_with(name, endings) and name not in SAVED_BY_PEFT}


def untie_if_trained(model: Any, endings: list[str], is_quantised: bool) -> bool:
    """Call it before peft has the model. Gives whether the embedding or the head trains."""
    whole = whole_modules(model, endings)
    in_layers = {module for layer in decoder_layers(model) for module in layer.modules()}
    for name, module in whole.items() if is_quantised else ():
        if module in in_layers and any(weight.ndim > 1 for weight in module.parameters()):
            raise RefusedError(f"--quantize nf4 freezes {name}, so --modules-to-save cannot train it.")
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not any(module in (embedding, head) for module in whole.values()):
        return False
    if head is not None and head.weight is embedding.weight:
        # peft trains a copy of each, and so unties them.
        head.weight = nn.Parameter(embedding.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return True


def unfreeze(model: Any, endings: list[str]) -> None:
    base = language_model_of(model)
    names = [name for name in whole_modules(base, endings) if ".lora_" not in name]
    for name in names:
        base.get_submodule(name).requires_grad_()
    setattr(base, _ATTRIBUTE, (endings, names))


def saved_copies(model: Any) -> dict[str, nn.Module]:
    """By name, the copies in peft's wrappers. A reward model's score layer stays as peft has it."""
    modules = language_model_of(model).named_modules()
    wrappers = (
        (name, each) for name, each in modules if isinstance(each, ModulesToSaveWrapper) and name not in SAVED_BY_PEFT
    )
    return {name: each.modules_to_save[model.active_adapter] for name, each in wrappers}


def unwrap(model: Any) -> None:
    """For a saved adapter that trains on. A layer may still have to be read, so the wrappers stay if any is in one."""
    base, copies = language_model_of(model), saved_copies(model)
    if not copies or any(each in copies.values() for layer in decoder_layers(base) for each in layer.modules()):
        return
    for name, copy in copies.items():
        base.set_submodule(name, copy)
    if {base.get_input_embeddings(), base.get_output_embeddings()} & set(copies.values()):
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    config = model.active_peft_config
    config.modules_to_save = [each for each in config.modules_to_save if each in SAVED_BY_PEFT] or None
    unfreeze(model, list(copies))


def add_to_saved_adapter(model: Any, folder: Path) -> None:
    base = language_model_of(model)
    endings, names = getattr(base, _ATTRIBUTE, ([], []))
    if not names:
        return
    file, config = folder / "adapter_model.safetensors", PeftConfig.from_pretrained(str(folder))
    tensors = load_file(file)
    for name in names:
        own = base.get_submodule(name).state_dict()
        tensors |= {f"base_model.model.{name}.{key}": each.contiguous() for key, each in own.items()}
    save_file(tensors, file, {"format": "pt"})
    config.modules_to_save = list(dict.fromkeys([*endings, *(config.modules_to_save or ())]))
    config.save_pretrained(str(folder))
