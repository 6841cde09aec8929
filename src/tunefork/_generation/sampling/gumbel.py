"""Drawing tokens by Gumbel-max, with noise that depends on the sample and the position alone."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_LOW_32 = 2**32 - 1
# A nucleus is seldom larger.
_LIKELIEST = 256


def seed_of(key: Sequence[int], sample: int) -> tuple[int, int]:
    """Two 32-bit words, since one would repeat within a long run."""
    name = ",".join(str(int(part)) for part in (*key, sample))
    return divmod(int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "big"), 2**32)


def draw(
    logits: Tensor, temperature: float, seeds: Tensor, positions: Tensor | int, top_p: float = 1
) -> tuple[Tensor, Tensor]:
    """From fp32 logits of (rows, vocabulary) and seeds of (rows, 2), a token and its log-probability for each row.

    `positions` is (rows, 1), or one for all. Greedy tokens are scored at temperature 1, and with `top_p` a token is
    scored within its nucleus.

    A block of the vocabulary is drawn by its total probability, then a token within it. That is exact, and takes
    about twice the square root of the noise that a single draw would.
    """
    if temperature == 0:
        logits = logits.contiguous()
        tokens = logits.argmax(dim=1)
        return tokens, logits.log_softmax(dim=1).gather(1, tokens[:, None])[:, 0]
    if temperature != 1:
        logits = logits / temperature
    if top_p < 1:
        logits = nucleus(logits, top_p)
    rows, vocabulary = logits.shape
    width = 1 << math.isqrt(vocabulary - 1).bit_length()
    if spare := -vocabulary % width:
        logits = functional.pad(logits, (0, spare), value=-torch.inf)
    blocks = logits.reshape(rows, -1, width)  # (rows, blocks, width)
    # With the rows last, this is as fast for logits that lie in memory token by token as row by row.
    totals = blocks.permute(1, 2, 0).logsumexp(dim=1).T  # (rows, blocks)
    noise = _gumbel_noise(seeds, positions, width + totals.shape[1])
    block = (totals + noise[:, width:]).argmax(dim=1, keepdim=True)
    candidates = blocks.gather(1, block[:, :, None].expand(rows, 1, width))[:, 0]  # (rows, width)
    place = (candidates + noise[:, :width]).argmax(dim=1, keepdim=True)
    return (block * width + place)[:, 0], candidates.gather(1, place)[:, 0] - totals.logsumexp(dim=1)


def nucleus(logits: Tensor, top_p: float) -> Tensor:
    """Leaves each row the fewest tokens that hold `top_p` of its probability, and any that tie with the last."""
    logits = logits.contiguous()
    total, vocabulary = logits.logsumexp(dim=1, keepdim=True), logits.shape[1]
    # On a CPU, a whole sort takes as long as a small model's forward. Elsewhere, asking who needs one costs a wait.
    for count in (min(_LIKELIEST, vocabulary), vocabulary) if logits.is_cpu else (vocabulary,):
        best = logits.topk(count, dim=1).values
        is_short = (best - total).exp().cumsum(dim=1) < top_p
        if count == vocabulary or not is_short[:, -1].any():
            break
    last = best.gather(1, is_short.sum(dim=1, keepdim=True).clamp(max=count - 1))
    return logits.masked_fill(logits < last, -torch.inf)


def _gumbel_noise(seeds: Tensor, positions: Tensor | int, count: int) -> Tensor:
    counters = (torch.arange(count, device=seeds.device) + positions * count) & _LOW_32
    bits = _scramble(_scramble(counters ^ seeds[:, :1]) ^ seeds[:, 1:])
    # With 23 bits the midpoints are exact in fp32, so none is 0 or 1.
    uniform = (bits >> 9).float().add_(0.5).mul_(2**-23)
    return uniform.log_().neg_().log_().neg_()


def _scramble(words: Tensor) -> Tensor:
    """A bijection of 32-bit words, held in int64. The factors are under 2**31, so no product overflows."""
    words = (words ^ (words >> 16)) * 0x21F0AAAD & _LOW_32
    words = (words ^ (words >> 15)) * 0x735A2D97 & _LOW_32
    return words ^ (words >> 15)
