"""Loading weights on the host, and moving them to a device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.utils import logging

from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.terminal import stderr
from tunefork._devices import Capability, Cpu, Device
from tunefork._distributed.ranks import Ranks
from tunefork._models.source import ModelSource, refusing_unreadable


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """transformers' progress bars would fill a log with redrawn lines."""
    was_on = logging.is_progress_bar_enabled() and not stderr.is_terminal
    if was_on:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            logging.enable_progress_bar()


def load_base_model(
    source: ModelSource, dtype: torch.dtype, device: Device, empty: bool = False, score_head: bool = False
) -> Any:
    """The model on the host, ready for `device`. An `empty` one is on the meta device, and no weights are read.

    With `score_head` it has a `score` layer in place of its head, which is random unless the files hold it.
    """
    if getattr(source.config, "quantization_config", None):
        raise RefusedError(f"{source.base} holds quantised weights, which cannot be trained. Use the original model.")
    kind: Any = AutoModelForSequenceClassification if score_head else AutoModelForCausalLM
    config = deepcopy(source.config)
    if score_head:
        config.num_labels = 1
    options = {
        "dtype": dtype,
        "attn_implementation": own_attention(config, device),
        "trust_remote_code": source.trust_remote_code,
    }
    with refusing_unreadable(source.base), _without_load_report():
        if empty:
            with torch.device("meta"):
                return kind.from_config(config, **options)
        # Mismatched sizes are let through, so that they are reported below.
        model, report = kind.from_pretrained(
            source.base, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    is_new = {"score.weight", "score.bias"} if source.adapter or not source.is_reward_model else set()
    if missing := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])} - is_new):
        raise RefusedError(
            f"{source.base} lacks {len(missing)} of the weights that its config.json describes, such as {missing[0]}. "
            "They would be random. Use a whole causal language model."
        )
    return model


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


def move_to(model: nn.Module, device: Device) -> None:
    """Like `model.to`, which on a plug-in's device would untie the embedding from the head."""
    replace_weights(model, lambda weight: weight.detach().to(device.torch))
    replace_buffers(model, lambda buffer: buffer.to(device.torch))


def receive_from_first_rank(module: nn.Module, device: Device, ranks: Ranks, arrived: set[nn.Module]) -> None:
    """Put rank 0's weights and buffers on every rank's device, but for those of the modules that have `arrived`."""
    new = [each for each in module.modules() if each not in arrived]
    arrived.update(new)
    # Buffers too: no state dict holds some of them, such as the rotary frequencies.
    tensors = list(dict.fromkeys(tensor for each in new for tensor in (*each.parameters(False), *each.buffers(False))))
    shapes = [tensor.shape for tensor in tensors]
    first_shapes, dtypes = ranks.broadcast_object((shapes, [tensor.dtype for tensor in tensors]))
    if shapes != first_shapes:
        raise RunFailedError("The model's files hold other weights than its config describes. Use --parallel ddp.")
    received = {
        tensor: ranks.broadcast(
            tensor.detach().to(device.torch).contiguous()
            if ranks.is_first
            else torch.empty(tensor.shape, dtype=dtype, device=device.torch)
        )
        for tensor, dtype in zip(tensors, dtypes, strict=True)
    }
    replace_weights(module, received.get)
    replace_buffers(module, received.get)


def replace_weights(model: nn.Module, replacement: Callable[[Tensor], Tensor | None]) -> None:
    """Tied weights stay tied. A weight whose replacement is None stays as it is."""
    replaced: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in replaced:
                values = replacement(weight)
                replaced[weight] = weight if values is None else nn.Parameter(values, weight.requires_grad)
            setattr(module, name, replaced[weight])


def replace_buffers(model: nn.Module, replacement: Callable[[Tensor], Tensor | None]) -> None:
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if (values := replacement(buffer)) is not None:
                setattr(module, name, values)


@contextmanager
def temporarily_on(device: Device, layer: nn.Module) -> Iterator[None]:
    """The layer comes back with whatever it gained meanwhile. It must share no weight with another."""
    if device.is_host or any(weight.is_meta for weight in layer.parameters()):
        yield
        return
    try:
        move_to(layer, device)
        yield
    finally:
        move_to(layer, Cpu())
