"""A model's outputs on a fixed text, computed in fp32 one block at a time, and the gap between two sets of them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tunefork._devices import Device, return_freed_memory
from tunefork._models.adapters.lora import merge_layers, merged
from tunefork._models.head_files import is_encoder
from tunefork._models.paging import is_mapped, page_out
from tunefork._models.source import ModelSource
from tunefork._models.structure import has_score_head, language_model_of, reader_of

# From a weight to the fp32 values that it stands for.
Upcast = Callable[[Tensor], Tensor]


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The decoder's layers, and those of any other stack."""
    if isinstance(module, nn.ModuleList):
        yield from module
    else:
        for child in module.children():
            yield from blocks(child)


def upcast_all_but_matrices_in_blocks(model: nn.Module) -> None:
    """For good, so that the whole modules and rows that an adapter brings are not rounded as they load."""
    narrow = {weight for block in blocks(model) for weight in block.parameters() if weight.ndim > 1}
    _convert([weight for weight in model.parameters() if weight not in narrow], Tensor.float)


@contextmanager
def computing_in_fp32(model: nn.Module, upcast: Upcast) -> Iterator[None]:
    """The weights are afterwards as they were."""
    held = {weight: weight.data for weight in model.parameters()}

    def enter(block: nn.Module, *_: Any) -> None:
        _convert(list(block.parameters()), upcast)

    def leave(module: nn.Module, *_: Any) -> None:
        _convert(list(module.parameters()), held.__getitem__)

    with ExitStack() as stack, torch.no_grad():
        stack.callback(leave, model)
        _convert(_outside_blocks(model), upcast)
        for block in blocks(model):
            stack.enter_context(block.register_forward_pre_hook(enter))
            stack.enter_context(block.register_forward_hook(leave))
        yield


@torch.no_grad()
def merged_as(dtype: torch.dtype, model: Any, upcast: Upcast, device: Device, scratch: Path) -> Any:
    """The plain transformers model, with its blocks in mapped files. Each sum is formed in fp32, and rounded once."""
    _convert(_outside_blocks(model), upcast)
    for block in blocks(model):
        _convert(list(block.parameters()), upcast)
        if any(isinstance(each, BaseTunerLayer) for each in block.modules()):
            # Merging writes in place, and a written page of the base's files would stay in memory.
            _convert([weight for weight in block.parameters() if is_mapped(weight)], Tensor.clone)
            merge_layers(block, device)
        _convert(list(block.parameters()), lambda weight: weight.to(dtype))
        page_out(block, scratch)
    if hasattr(model, "peft_config"):
        model = merged(model, device)
    _convert(list(model.parameters()), lambda weight: weight.to(dtype))
    return model


def _outside_blocks(model: nn.Module) -> list[nn.Parameter]:
    inside = {weight for block in blocks(model) for weight in block.parameters()}
    return [weight for weight in model.parameters() if weight not in inside]


def _convert(weights: Collection[nn.Parameter], values: Callable[[nn.Parameter], Tensor]) -> None:
    """Each weight stays the same object, so ties hold."""
    for weight in weights:
        if weight.is_floating_point():
            weight.data = values(weight).data
    return_freed_memory()  # What each block frees would add up to more than the model.


_TEXT = (
    "A ferry leaves the harbour at 7:45 and takes 35 minutes. When does it arrive? It arrives at 8:20.\n"
    "Could you please write that as code?\n\ndef arrival(start, minutes):\n    return start + minutes\n\n"
    "Thank you! Merci beaucoup, and have a good day."
)
_MAX_MARKERS = 32


@dataclass(frozen=True)
class Gap:
    largest: float
    rms: float

    @classmethod
    def between(cls, one: Tensor, other: Tensor) -> "Gap":
        difference = one - other
        return cls(float(difference.abs().max()), float(difference.square().mean().sqrt()))


class PinnedRouting(TorchFunctionMode):
    """Every forward pass inside it sends each token to the experts that the first pass chose.

    Rounding can flip a router's near tie, and that moves the outputs far more than the rounding itself does.
    """

    def __init__(self) -> None:
        super().__init__()
        self._choices: list[Tensor] = []
        self._calls = 0

    def __enter__(self) -> Any:
        self._calls = 0
        return super().__enter__()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function not in (torch.topk, Tensor.topk):
            return result
        if self._calls == len(self._choices):
            self._choices.append(result.indices)
        chosen = self._choices[self._calls]
        self._calls += 1
        dimension = args[2] if len(args) > 2 else kwargs.get("dim", -1)
        return type(result)((args[0].gather(dimension, chosen), chosen))


def fixed_tokens(model: Any, source: ModelSource) -> Tensor:
    """The text, and then the tokens whose rows were trained, which no plain text would reach."""
    trained = {
        token
        for layer in model.modules()
        for tokens in getattr(layer, "token_indices", {}).values()
        if isinstance(layer, BaseTunerLayer)
        for token in tokens
    }
    ids = source.tokenizer.encode(_TEXT, verbose=False) + sorted(trained)[:_MAX_MARKERS]
    rows = model.config.get_text_config().vocab_size
    return torch.tensor([[token for token in ids if token < rows][-(source.context_length or len(ids)) :]])


def outputs(model: Any, tokens: Tensor, upcast: Upcast = Tensor.float) -> Tensor:
    """The logits, or a reward model's score, at every position. The host works them out in fp32."""
    with computing_in_fp32(model, upcast):
        if not has_score_head(model):
            return model(input_ids=tokens, use_cache=False).logits
        if (reader := reader_of(model)) and reader.head.kind == "vector":
            return language_model_of(model)(input_ids=tokens).last_hidden_state
        if is_encoder(model.config):
            return language_model_of(model)(input_ids=tokens).logits
        scores = []
        with model.score.register_forward_hook(lambda _layer, _inputs, output: scores.append(output)):
            model(input_ids=tokens, use_cache=False)
        return scores[0]


def last_logprobs(model: Any, ids: list[int], count: int) -> Tensor:
    """Those of the token after each of the last `count`. A long text's other logits would not fit in memory."""
    with computing_in_fp32(model, Tensor.float):
        logits = model(input_ids=torch.tensor([ids]), use_cache=False, logits_to_keep=count).logits
    return logits[0, -count:].log_softmax(-1)


def largest_inputs(model: Any, ids: list[int]) -> dict[str, float]:
    """The largest value that each linear layer of the decoder is given, by the name of the layer's weight."""
    largest: dict[str, float] = {}

    def note(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        largest[name] = float(inputs[0].abs().max())

    with ExitStack() as stack:
        for name, layer in model.get_decoder().named_modules(prefix="model"):
            if isinstance(layer, nn.Linear):
                stack.enter_context(layer.register_forward_pre_hook(partial(note, f"{name}.weight")))
        last_logprobs(model, ids, 1)
    return largest


def outputs_without_adapter(model: Any, tokens: Tensor, upcast: Upcast) -> Tensor:
    """A reward model keeps its score layer, since the base model has none to compare with."""
    with _switched_off([layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]):
        return outputs(model, tokens, upcast)


def outputs_if_rounded(model: Any, tokens: Tensor, upcast: Upcast, dtype: torch.dtype) -> Tensor:
    """What storing the weights in `dtype` would do, found without merging, so that a bad merge cannot excuse itself.

    A weight that the adapter adds to may be one that `dtype` holds exactly, where the sum is not. So it is moved at
    random by as much as rounding could move the sum. The other stored weights are simply rounded.
    """
    adapted = {layer.get_base_layer().weight: layer for layer in model.modules() if isinstance(layer, lora.Linear)}
    adapted |= {layer.get_param(): layer for layer in model.modules() if isinstance(layer, lora.ParamWrapper)}
    factors = {weight for name, weight in model.named_parameters() if ".lora_A." in name or ".lora_B." in name}
    generator = torch.Generator().manual_seed(0)
    # In fp32 less than a whole step would mostly be rounded away.
    reach = torch.finfo(dtype).eps * (1 if dtype == torch.float32 else 0.5)

    def rounded(weight: Tensor) -> Tensor:
        fp32 = upcast(weight)
        if weight not in adapted:
            return fp32 if weight in factors else fp32.to(dtype).float()
        errors = torch.empty_like(fp32).uniform_(-reach, reach, generator=generator)
        return fp32.addcmul(errors, _size_of_sum(fp32, adapted[weight]))

    return outputs(model, tokens, rounded)


def _size_of_sum(weight: Tensor, layer: Any) -> Tensor:
    """The size of each merged entry, if the signs of its terms were random."""
    [name] = layer.active_adapters
    if isinstance(layer, lora.ParamWrapper):
        left, right, scale = layer.get_delta_factors(name)
        return ((scale * left).square() @ right.square()).view_as(weight).addcmul_(weight, weight).sqrt_()
    squares = (layer.scaling[name] * layer.lora_B[name].weight).square() @ layer.lora_A[name].weight.square()
    return (squares.T if layer.fan_in_fan_out else squares).addcmul_(weight, weight).sqrt_()


@contextmanager
def _switched_off(layers: Collection[BaseTunerLayer]) -> Iterator[None]:
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
