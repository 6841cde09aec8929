"""Sending a pass's small inputs, such as token ids and indices, to a device."""

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray | Tensor, place: torch.device) -> Tensor:
    """Integers arrive as int64, which indexing needs."""
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(values.astype(np.int64 if values.dtype.kind in "iu" else values.dtype))
    # A copy from pageable memory may wait for all queued work. CUDA and ROCm keep pinned memory until it has been read.
    # MPS reads it later, when it may have been freed, and of other backends it is not known.
    return values.pin_memory().to(place, non_blocking=True) if place.type == "cuda" else values.to(place)
