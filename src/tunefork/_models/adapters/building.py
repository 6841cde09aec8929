"""From a model's files to the model that trains, or to the one that was trained."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from peft import CPTConfig, PeftModel
from torch import nn

from tunefork._config import TrainSettings
from tunefork._core.errors import RefusedError
from tunefork._data import Dataset
from tunefork._devices import Device, Precision
from tunefork._models.adapters.cpt import CptPolicy, refuse_unfit_context, with_cpt
from tunefork._models.adapters.eva import with_eva
from tunefork._models.adapters.lora import (
    VISION_TARGETS,
    adapted_share,
    keep_new_dora_neutral,
    lora_config,
    merged,
    with_lora,
)
from tunefork._models.adapters.saved import changes_its_base, with_saved_adapter
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.adapters.tokens import make_room_for_tokens, trainable_tokens
from tunefork._models.adapters.whole_modules import (
    SAVED_BY_PEFT,
    ends_with,
    unfreeze,
    untie_if_trained,
    unwrap,
    whole_modules,
)
from tunefork._models.head_files import is_encoder
from tunefork._models.head_policy import EncoderPolicy, HeadPolicy
from tunefork._models.loading import ModelFiles
from tunefork._models.nf4 import quantise
from tunefork._models.paging import page_out
from tunefork._models.policy import Policy
from tunefork._models.source import ModelSource
from tunefork._models.structure import backbone_of, decoder_layers, head_modules, reader_of

# It must be called for each decoder layer in turn, and last for the root. It reads the layer, if that was deferred, and
# quantises it. So the host never holds all layers at full size.
Finish = Callable[[nn.Module], None]
_HEAD_SCALE = 0.02


def load_trainable_model(spec: ModelSpec, scratch: Path | None = None) -> Any:
    """The model on the host. Weights that train are fp32, where small updates are not rounded away.

    With a `scratch` folder, its layers are in mapped files.
    """
    defers_layers = not spec.empty and (spec.settings.quantize == "nf4" or scratch is not None)
    model, finish = begin_trainable_model(spec, slice(None) if defers_layers else None)
    for layer in () if spec.empty else decoder_layers(model):
        finish(layer)
        if scratch:
            page_out(layer, scratch)
    finish(model)
    if defers_layers:
        keep_new_dora_neutral(model.modules())
    return model


def begin_trainable_model(spec: ModelSpec, own_layers: slice | None) -> tuple[Any, Finish]:
    """The model with its adapter. With `own_layers`, the layers are deferred, and only those will be read here."""
    source, settings, device = spec.source, spec.settings, spec.device
    is_full = settings.adapter == "none"
    # EVA runs the whole model, and an adapter is merged into all of it at once.
    needs_all = (settings.adapter == "eva" and not spec.has_checkpoint) or (is_full and bool(source.adapter))
    files = ModelFiles(source, torch.float32 if is_full else spec.precision.dtype, device, spec.score_head)
    model = files.load(spec.empty, own_layers is not None and not needs_all and not changes_its_base(source))
    make_room_for_tokens(model, source)
    if source.head:
        _prepare_head(model, source, files.new_weights, settings.seed)
    elif spec.score_head:
        prepare_score_layer(model, source, settings.seed)
    if is_full:
        if source.adapter and not spec.empty:
            model = merged(with_saved_adapter(model, source.adapter_folder, device), device)
        # A tower and its projector stay frozen.
        model.requires_grad_(False)
        backbone_of(model).requires_grad_()
        if source.head:
            # An embedding model may carry a pooler that nothing reads.
            nn.ModuleList([getattr(model, "pooler", None) or nn.Identity()]).requires_grad_(False)
            nn.ModuleList(head_modules(model).values()).requires_grad_()
        else:
            (model.score if spec.score_head else model.get_output_embeddings()).requires_grad_()
    elif source.adapter:
        model = with_saved_adapter(model, source.adapter_folder, device, spec.empty, trains=True)
        unwrap(model)
    else:
        model = _with_new_adapter(model, spec)
    spec.notes["adapted_share"] = 1.0 if is_full else adapted_share(model)
    if own_layers is not None:
        files.keep_to(own_layers, model)
    finished: set[nn.Module] = set()

    def finish(module: nn.Module) -> None:
        files.read_layer(module)
        for each in set(module.modules()) - finished if settings.modules_to_save else ():
            for weight in each.parameters(recurse=False):
                weight.data = weight.data.float() if weight.requires_grad else weight.data
        if settings.quantize == "nf4":
            quantise(model, device, source.unquantised, inside=module)
        finished.update(module.modules())

    # Evaluation mode is what turns dropout off; gradients flow all the same.
    return model.eval(), finish


def _with_new_adapter(model: Any, spec: ModelSpec) -> Any:
    settings = spec.settings
    if settings.adapter == "cpt":
        return with_cpt(model, spec)
    endings = [*(settings.modules_to_save or ()), *(name for name in head_modules(model) if name not in SAVED_BY_PEFT)]
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    unties_head = head in whole_modules(model, endings).values() and head.weight is embedding.weight
    trains_an_end = untie_if_trained(model, endings, is_quantised=settings.quantize == "nf4")
    rows = trainable_tokens(model, spec)
    if unties_head and rows:
        # At loading, peft would give a tied head the embedding's trained rows.
        endings = [*endings, *(name for name, each in model.named_modules() if each is embedding)]
    if trains_an_end and rows:
        rows = {name: ids for name, ids in rows.items() if not ends_with(name, endings)} or None
    config = lora_config(model, settings, spec.notes.get("layers", ()), trainable_token_indices=rows)
    if settings.adapter == "eva":
        model = with_eva(model, config, spec)
    else:
        model = with_lora(model, config, spec.device, settings.seed)
    unfreeze(model, endings)
    return model


def load_frozen_model(source: ModelSource, device: Device, precision: Precision) -> Any:
    """A language model or a reward model on the host, as it was trained."""
    model, finish = begin_frozen_model(source, device, precision, slice(None) if source.quantize == "nf4" else None)
    for module in (*decoder_layers(model), model):
        finish(module)
    return model


def begin_frozen_model(
    source: ModelSource, device: Device, precision: Precision, own_layers: slice | None, empty: bool = False
) -> tuple[Any, Finish]:
    """As `begin_trainable_model`. An `empty` one is on the meta device, but for the layers that it reads."""
    files = ModelFiles(source, precision.dtype, device, source.is_reward_model)
    model = files.load(empty, own_layers is not None and not changes_its_base(source))
    make_room_for_tokens(model, source)
    nn.ModuleList(head_modules(model).values()).float()
    if source.adapter:
        if source.is_reward_model and not source.head:
            model.score.float()
        model = with_saved_adapter(model, source.adapter_folder, device, empty)
    if own_layers is not None:
        files.keep_to(own_layers, model)

    def finish(module: nn.Module) -> None:
        files.read_layer(module)
        if source.quantize == "nf4":
            quantise(model, device, source.unquantised, inside=module)

    return model.requires_grad_(False).eval(), finish


def policy_of(model: Any, device: Device, precision: Precision, value_head: nn.Linear | None = None) -> Policy:
    """The policy for any model. That of a CPT model puts the context before all that it reads or samples."""
    if isinstance(model, PeftModel) and isinstance(model.active_peft_config, CPTConfig):
        return CptPolicy(model, device, precision)
    if reader := reader_of(model):
        return (EncoderPolicy if is_encoder(model.config) else HeadPolicy)(model, device, precision, reader)
    return Policy(model, device, precision, value_head)


def refuse_unfit_data(source: ModelSource, settings: TrainSettings, data: Dataset, held_out: Dataset | None) -> None:
    """What the adapter cannot do with this data, as far as that is known without the weights."""
    if source.needs_tower and settings.adapter in ("cpt", "eva"):
        raise RefusedError(f"--adapter {settings.adapter} cannot train on images. Use lora, dora or none.")
    if not len(data.images) and (parts := [word for word in settings.targets or () if word in VISION_TARGETS]):
        raise RefusedError(f"--targets {parts[0]} would learn nothing, since the data has no images.")
    if settings.adapter == "cpt":
        refuse_unfit_context(source, settings, data, held_out)


def new_value_head(model: Any, seed: int) -> nn.Linear:
    layer = nn.Linear(model.get_output_embeddings().weight.shape[1], 1)
    _draw(layer, seed)
    return layer


def prepare_score_layer(model: Any, source: ModelSource, seed: int) -> None:
    if not isinstance(getattr(model, "score", None), nn.Linear):
        raise RefusedError(f"A {model.config.model_type} model cannot be a reward model: it has no `score` layer.")
    model.score.float()
    if not source.is_reward_model and not model.score.weight.is_meta:
        _draw(model.score, seed)


def _prepare_head(model: Any, source: ModelSource, lacking: Collection[str], seed: int) -> None:
    """Draws the layers that the files lack as transformers would, from the seed. Other labels need a new last one."""
    assert source.head
    if (
        source.head.kind != "vector"
        and not is_encoder(model.config)
        and not isinstance(getattr(model, "score", None), nn.Linear)
    ):
        raise RefusedError(f"A {model.config.model_type} model cannot be {source.head.name}: it has no `score` layer.")
    head = nn.ModuleList(head_modules(model).values()).float()
    layers = [
        each for name, each in model.named_modules() if isinstance(each, nn.Linear) and f"{name}.weight" in lacking
    ]
    if not source.head.has_outputs_of(source.saved_head):
        layers += [each for each in head.modules() if isinstance(each, nn.Linear)][-1:]
    generator = torch.Generator().manual_seed(seed)
    for layer in (each for each in dict.fromkeys(layers) if not each.weight.is_meta):
        if is_encoder(model.config):
            layer.weight.data.copy_(torch.randn(layer.weight.shape, generator=generator) * _HEAD_SCALE)
            nn.init.zeros_(layer.bias if layer.bias is not None else torch.empty(0))
        else:
            _draw(layer, seed)


def _draw(layer: nn.Linear, seed: int) -> None:
    """Small, so that first scores are near 0, and not 0, which would leave the backbone without a gradient."""
    nn.init.normal_(layer.weight, std=0.1 * layer.in_features**-0.5, generator=torch.Generator().manual_seed(seed))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
