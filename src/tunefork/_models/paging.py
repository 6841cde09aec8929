"""Keeping weights in mapped files. The system reads those as they are used, and drops them when memory is short."""

import mmap
import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from tunefork._devices import return_freed_memory

_ALIGNMENT = 64


def page_out(module: nn.Module, folder: Path) -> None:
    """Moves the weights that are in memory into a file in `folder`. It has no name, and goes when they do."""
    if not (weights := [weight for weight in module.parameters() if weight.numel() and not is_mapped(weight)]):
        return
    starts = []
    with tempfile.TemporaryFile(dir=folder) as file:
        # Not through the mapping, where a full disk would be a signal and not an error.
        for weight in weights:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            starts.append(file.tell())
            file.write(weight.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        pages = mmap.mmap(file.fileno(), 0)
    for weight, start in zip(weights, starts, strict=True):
        weight.data = torch.frombuffer(pages, dtype=weight.dtype, count=weight.numel(), offset=start).view(weight.shape)
    return_freed_memory()  # What each layer frees would add up to the model.


def is_mapped(weight: Tensor) -> bool:
    """torch can resize only the memory that it allocated. On Windows, transformers reads files without mapping them."""
    return not weight.untyped_storage().resizable() and os.name != "nt"
