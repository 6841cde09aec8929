"""Loading weights on the host, and moving them to a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from tunefork._devices import Capability, Device
from tunefork._errors import RefusedError
from tunefork._models.source import ModelSource, refusing_unreadable
from tunefork._terminal import stderr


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


def load_base_model(source: ModelSource, dtype: torch.dtype, device: Device) -> Any:
    """The model on the host, ready for `device`."""
    if getattr(source.config, "quantization_config", None):
        raise RefusedError(f"{source.base} holds quantised weights, which cannot be trained. Use the original model.")
    # transformers' SDPA attention relies on the causal flag, and cannot cap attention scores.
    is_capped = getattr(source.config.get_text_config(), "attn_logit_softcapping", None)
    eager = is_capped or device.lacks(Capability.SDPA) or device.lacks(Capability.CAUSAL_FLAG)
    with refusing_unreadable(source.base):
        model, report = AutoModelForCausalLM.from_pretrained(
            source.base,
            dtype=dtype,
            attn_implementation="eager" if eager else None,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that they are reported here, not raised.
        )
    if missing := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise RefusedError(
            f"{source.base} lacks {len(missing)} of the weights that its config.json describes, such as {missing[0]}. "
            "They would be random. Use a whole causal language model."
        )
    return model


def move_to(model: nn.Module, device: Device) -> None:
    """Like `model.to`, which on a plug-in's device would untie the embedding from the head."""
    moved: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in moved:
                moved[weight] = nn.Parameter(weight.detach().to(device.torch), weight.requires_grad)
            setattr(module, name, moved[weight])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, buffer.to(device.torch))
