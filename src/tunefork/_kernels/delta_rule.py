"""The gated delta rule, a linear attention (Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024), in chunks.

Each head has a state S of (key size, value size). At each token S decays, moves `beta` of the way towards giving the
token's value for its key, and is read by the query.
"""

import torch
from torch import Tensor

CHUNK = 64
# A decay below exp(-25) changes no fp32 sum. As a zero, it makes no subnormal numbers, on which a CPU is very slow.
_NEGLIGIBLE = -25.0


def gated_delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """The first three and the result are (batch, length, heads, size), and the others (batch, length, heads).

    The length is a multiple of `CHUNK`, and the keys have unit length.
    """
    batch, _, heads, _ = value.shape
    # (chunks, batch * heads, CHUNK, ...)
    query, key, value, log_decay, beta = (
        each.float().unflatten(1, (-1, CHUNK)).movedim((1, 3), (0, 2)).flatten(1, 2)
        for each in (query, key, value, log_decay[..., None], beta[..., None])
    )
    so_far = log_decay.cumsum(2)
    eye = torch.eye(CHUNK, device=value.device)
    between = _decay((so_far - so_far.mT).tril()).tril()
    keys_and_queries = torch.cat([key, query], 2)
    key_scores, query_scores = (keys_and_queries @ key.mT).chunk(2, 2)
    # The decays factor out of this inverse, so it is taken without them.
    inverse = torch.linalg.solve_triangular(key_scores * beta, eye, upper=False, unitriangular=True)
    by_chunk = zip(
        keys_and_queries,
        key,
        value,
        inverse * (between * beta.mT),
        query_scores * between,
        _decay(so_far),
        _decay(so_far[:, :, -1:] - so_far),
        strict=True,
    )
    state, outputs = None, []
    for number, (readers, keys, values, mixing, scores, since_start, until_end) in enumerate(by_chunk, 1):
        if state is None:
            updates = mixing @ values
            outputs.append(scores @ updates)
        else:
            known, recalled = (readers @ state).chunk(2, 1)
            updates = mixing @ values.addcmul(known, since_start, value=-1)
            outputs.append((scores @ updates).addcmul(recalled, since_start))
        if number < len(key):
            written = (keys.mT @ (updates * until_end)).float()
            state = written if state is None else written.addcmul(state, since_start[:, -1:])
    return torch.cat([each.float().unflatten(0, (batch, heads)).transpose(1, 2) for each in outputs], 1)


def _decay(logarithm: Tensor) -> Tensor:
    return logarithm.clamp(min=_NEGLIGIBLE).exp() * (logarithm > _NEGLIGIBLE)
