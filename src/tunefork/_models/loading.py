"""Reading a model's weights onto the host, in the class that its maker published.

transformers does the reading, since only it knows each family's names and each quantisation scheme. It is asked for
only some weights at a time, so a text run never reads a vision tower, and a large model need never be whole.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModel, AutoModelForSequenceClassification
from transformers.utils import logging

from tunefork._core.errors import RefusedError
from tunefork._core.phases import counting
from tunefork._core.private_api import skip_initialisation
from tunefork._core.terminal import stderr
from tunefork._devices import Capability, Device, return_freed_memory
from tunefork._models.head_files import describe_in_config
from tunefork._models.location import refusing_unreadable
from tunefork._models.moving import is_placeholder, replace_weights
from tunefork._models.prequantized import keep_unpacked, refuse_packed_experts, unpack, unpacking_of
from tunefork._models.source import ModelSource, is_multimodal, published_auto_class
from tunefork._models.structure import Reader, decoder_layers, tower_names

# Deferred layers are read in about this many parts. Each costs a fixed time, so a small model takes fewer.
# A part ends with the layer that brings it to its size, in weights.
_PARTS, _SMALLEST_PART, _LARGEST_PART = 24, 2**23, 2**26


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """transformers' progress bars would stay on a terminal, and those of downloads would fill a log with lines."""
    was_on = logging.is_progress_bar_enabled() and not stderr.is_terminal
    if was_on:
        logging.disable_progress_bar()
    hook = logging.set_tqdm_hook(_as_phase)
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        if was_on:
            logging.enable_progress_bar()


def _as_phase(tqdm: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if options.get("desc") == "Loading weights":
        return counting("reading the weights", arguments[0])
    return tqdm(*arguments, **options | {"disable": True})


class ModelFiles:
    """With `score_head`, a `score` layer takes the place of the head. It is random unless the files hold it."""

    def __init__(self, source: ModelSource, dtype: torch.dtype, device: Device, score_head: bool = False) -> None:
        self._source, self._dtype = source, dtype
        self._config = deepcopy(source.config)
        embeds = bool(source.head and source.head.kind == "vector")
        score_head = not embeds and (score_head or bool(source.head))
        if score_head:
            if type(source.config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not source.trust_remote_code:
                raise RefusedError(
                    f"{source.base} cannot be {source.head.name if source.head else 'a reward model'}, since "
                    f"transformers has no sequence classifier for {source.config.model_type}. "
                    "Use a model of another family."
                )
            self._config.num_labels = 1
            keep_unpacked(self._config, "score")
        if source.head:
            describe_in_config(source.head, self._config)
        auto_class = AutoModelForSequenceClassification if score_head else published_auto_class(source.config)
        self._auto_class = AutoModel if embeds else auto_class
        # The weights of a head that the files lack, which hold no values of use.
        self.new_weights: set[str] = set()
        self._options = {
            "dtype": dtype,
            "attn_implementation": own_attention(source.config, device),
            "trust_remote_code": source.trust_remote_code,
        }
        # The weights of deferred layers that have no values yet, with their names, in the layers' order.
        self._unread: list[dict[str, nn.Parameter]] = []

    def load(self, empty: bool = False, defers_layers: bool = False) -> Any:
        """The model, without its towers unless there are images. An `empty` one is on the meta device.

        With `defers_layers`, a decoder layer's weights have a shape and no memory until `read_layer`.
        """
        if not (empty or defers_layers or is_multimodal(self._config)):
            return self._with_reader(self._read(None))
        model = self._outline()
        towers = [] if self._source.needs_tower else tower_names(model)
        towers = [name for name in towers if not _is_adapted(self._source, name)]
        deferred = _names_by_layer(model) if defers_layers else []
        if empty:
            self._unread = [{name: model.get_parameter(name) for name in names} for names in deferred]
        else:
            left_out = {name for names in deferred for name in names}
            inside_towers = tuple(f"{name}." for name in towers)
            model = self._read(lambda name: name not in left_out and not name.startswith(inside_towers))
            self._unread = [{name: _give_placeholder(model, name) for name in names} for names in deferred]
        for name in towers:
            model.set_submodule(name, nn.Identity())
        return self._with_reader(model)

    def _with_reader(self, model: Any) -> Any:
        if head := self._source.head:
            tokenizer = self._source.tokenizer
            has_types = head.takes_pairs and any(tokenizer("a", "b").get("token_type_ids", ()))
            has_types = has_types and getattr(self._config, "type_vocab_size", 0) > 1
            model.tunefork_reader = Reader(head, tokenizer.sep_token_id if has_types else None)
        return model

    def keep_to(self, layers: slice, model: nn.Module) -> None:
        """Of the deferred layers, only these will be read, even of an empty model. The others go to the meta device."""
        own = self._unread[layers]
        new: dict[Tensor, nn.Parameter] = {
            weight: nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
            for unread in self._unread
            for weight in unread.values()
        }
        new |= {weight: _placeholder_for(weight) for unread in own for weight in unread.values()}
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, new.get(weight, weight))
        self._unread = [{name: new[weight] for name, weight in unread.items()} for unread in own]

    def read_layer(self, layer: nn.Module) -> None:
        """Give a deferred layer its values. A few of the following layers get theirs too."""
        own = set(layer.parameters())
        if not any(weight in own for unread in self._unread for weight in unread.values()):
            if any(map(is_placeholder, own)):
                raise RuntimeError("A weight was replaced before it was read, and would stay zero.")
            return
        part: dict[str, nn.Parameter] = {}
        while self._unread and sum(map(Tensor.numel, part.values())) < self._part_size:
            part |= self._unread.pop(0)
        return_freed_memory()  # What the earlier parts have freed would add up to the whole model.
        read = self._read(set(part).__contains__)  # Only the names: the class that it makes outlives this call.
        for name, weight in part.items():
            weight.data = read.get_parameter(name).data
        # Its modules refer to each other, so it would hold these values until the next garbage collection.
        replace_weights(read, lambda weight: torch.empty_like(weight, device="meta"))
        self.read_layer(layer)

    def read_towers(self, model: Any, held: Iterable[str] = ()) -> dict[str, Tensor]:
        """The weights that `load` left out of `model`, which also has those that are named in `held`."""
        if not is_multimodal(self._config):
            return {}
        names = self._outline().state_dict().keys() - {*model.state_dict(), *held}
        return {name: each for name, each in self._read(names.__contains__).state_dict().items() if name in names}

    @cached_property
    def _part_size(self) -> int:
        unread = sum(weight.numel() for each in self._unread for weight in each.values())
        return min(_LARGEST_PART, max(_SMALLEST_PART, unread // _PARTS))

    def _outline(self) -> Any:
        config = deepcopy(self._config)
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
        with refusing_unreadable(self._source.base), torch.device("meta"):
            return self._auto_class.from_config(config, **self._options)

    @cached_property
    def _model_class(self) -> Any:
        return type(self._outline())

    def _read(self, is_wanted: Callable[[str], bool] | None) -> Any:
        """The weights that are not wanted stay on the meta device."""
        source = self._source
        kind = self._auto_class if is_wanted is None else _reading_only(self._model_class, is_wanted)
        source.weight_files()  # Fetches them, with a true account of any failure.
        with refusing_unreadable(source.base), _without_load_report():
            # Mismatched sizes are let through, so that they are reported below.
            model, report = kind.from_pretrained(
                source.base,
                config=self._config if is_wanted is None else self._outline_config(),
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self._options,
                **source.base_files.options,
                **unpacking_of(self._config, source.base),
            )
        if is_wanted is not None:
            model.__class__ = self._model_class
        unpack(model, self._dtype)
        is_new = {"score.weight", "score.bias"} if source.adapter or not source.is_reward_model else set()
        lacking = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        if head := source.head:
            may_lack_head = bool(source.adapter) or not head.has_outputs_of(source.saved_head)
            of_head = {
                name
                for name in lacking
                if not name.startswith(model.base_model_prefix) and model.base_model is not model
            }
            is_new = (of_head if may_lack_head else set()) | {name for name in lacking if "pooler." in name}
            self.new_weights |= is_new
        if missing := sorted(lacking - is_new):
            refuse_packed_experts(self._config, source.base, missing)
            raise RefusedError(
                f"{source.base} lacks {len(missing)} of the weights that its config.json describes, such as "
                f"{missing[0]}. They would be random. Use a whole causal language model."
            )
        return model

    def _outline_config(self) -> Any:
        """An auto class may give a text-only class just the text part of the config."""
        takes_all = isinstance(self._config, self._model_class.config_class)
        return self._config if takes_all else self._config.get_text_config()


def _reading_only(kind: Any, is_wanted: Callable[[str], bool]) -> Any:
    """`from_pretrained` reads what `state_dict` lists. It finds a family's renamings by the class's name and module."""

    def state_dict(model: nn.Module, *arguments: Any, **keywords: Any) -> dict[str, Tensor]:
        for name, weight in model.named_parameters():
            if not is_wanted(name):
                skip_initialisation(weight)
        whole = kind.state_dict(model, *arguments, **keywords)
        return {name: tensor for name, tensor in whole.items() if is_wanted(name)}

    own = {"state_dict": state_dict, "config_class": kind.config_class, "__module__": kind.__module__}
    own["device"] = torch.device("cpu")  # Otherwise that of its first weight, which may be one that is not read.
    return type(kind.__name__, (kind,), own)


def _names_by_layer(model: Any) -> list[list[str]]:
    """Of each decoder layer's weights. One with several names must be read with all of them, so it is left out."""
    names: defaultdict[Tensor, list[str]] = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[weight].append(name)
    layers = decoder_layers(model)
    return [[names[weight][0] for weight in layer.parameters() if len(names[weight]) == 1] for layer in layers]


def _give_placeholder(model: Any, name: str) -> nn.Parameter:
    """On the meta device, peft would put the adapter's weights there too."""
    module, _, own_name = name.rpartition(".")
    placeholder = _placeholder_for(model.get_parameter(name))
    setattr(model.get_submodule(module), own_name, placeholder)
    return placeholder


def _placeholder_for(weight: Tensor) -> nn.Parameter:
    """One zero, repeated."""
    return nn.Parameter(torch.zeros((), dtype=weight.dtype).expand(weight.shape), weight.requires_grad)


def _is_adapted(source: ModelSource, tower: str) -> bool:
    """An adapter may reach into a tower."""
    if not source.adapter_files or not (path := source.adapter_files.file("adapter_model.safetensors")):
        return False
    with refusing_unreadable(source.adapter_files.name), safe_open(path, "pt") as file:
        return any(f".{tower}." in name for name in file.keys())  # noqa: SIM118 (it is no dict)


def own_attention(config: Any, device: Device) -> str | None:
    """transformers' SDPA attention relies on the causal flag, and cannot cap attention scores."""
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return "eager" if is_capped or device.lacks(Capability.SDPA) or device.lacks(Capability.CAUSAL_FLAG) else None


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers warns of a new score layer and an unused head. What matters in its report is refused by name."""
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)
