"""The start-up check: the fast decoder is used only where it agrees with its plain twin."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tunefork._errors import first_line
from tunefork._models.attention import UnsupportedAttentionError
from tunefork._models.policy import Policy
from tunefork._models.startup_check import _TOLERANCES
from tunefork._parallel import Parallel
from tunefork._sampling.decoders import Decoder, FastDecoder, PlainDecoder
from tunefork._sampling.waves import Group

# The rows left at each step: first with an empty seat, then few enough that the cache is packed.
_ROWS_LEFT = ([0, 1, 2], [1, 2])


def disagreement(policy: Policy, parallel: Parallel, text: np.ndarray) -> str | None:
    """All ranks call it. `text` is tokens of real data, from which the probe is made."""
    ids = np.resize(text, 24).astype(np.int32)
    wave = [Group(ids[:9], (), 0, range(2)), Group(np.concatenate([ids[:3], ids[9:12]]), (), 1, range(1))]
    tokens = torch.from_numpy(ids[12:18].astype(np.int64)).view(len(_ROWS_LEFT), -1).to(policy.device.torch)

    def follow(kind: type[Decoder], groups: list[Group], rows: list[int]) -> dict[tuple[int, int], Tensor]:
        """Log-probabilities of the whole vocabulary, by step and row."""
        decoder = kind(policy, groups, len(_ROWS_LEFT), lambda: None)
        logits = {(0, row): each for row, each in zip(rows, decoder.start(), strict=True)}
        for step, left in enumerate(_ROWS_LEFT):
            decoder.keep(np.flatnonzero(np.isin(rows, left)))
            rows = [row for row in rows if row in left]
            logits |= {
                (step + 1, row): each for row, each in zip(rows, decoder.advance(tokens[step, rows]), strict=True)
            }
        return {place: each.log_softmax(dim=0).cpu() for place, each in logits.items()}

    def run(work: Callable[[], dict[tuple[int, int], Tensor]]) -> dict[tuple[int, int], Tensor]:
        with torch.no_grad(), policy.precision.autocast(policy.device):
            return parallel.inside(work)

    try:
        fast = run(partial(follow, FastDecoder, wave, [0, 1, 2]))
    except (UnsupportedAttentionError, RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        if policy.device.is_out_of_memory(error):
            raise
        parallel.recover()
        return f"it fails on this model and device: {first_line(error)}"
    plain = run(lambda: follow(PlainDecoder, wave[:1], [0, 1]) | follow(PlainDecoder, wave[1:], [2]))
    found, expected = (torch.stack([logprobs[place] for place in plain]) for logprobs in (fast, plain))
    gap, tolerance = float((found - expected).norm() / expected.norm()), _TOLERANCES[policy.precision.name][0]
    if gap <= tolerance:
        return None
    return f"its log-probabilities differ from the plain decoder's by {gap:.1e}, over the limit of {tolerance:.0e}"
