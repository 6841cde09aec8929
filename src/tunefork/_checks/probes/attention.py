"""Probes of scaled dot-product attention (SDPA), against its formula."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tunefork._checks.probes.trial import Trial, on_host
from tunefork._devices import Capability

_MANY_KEYS = 1100


def masked(trial: Trial) -> None:
    _check_masked(trial, "a tree's mask", _states(trial, 48, 64), _tree_mask(48, 64))


def grouped(trial: Trial) -> None:
    widths = trial.widths
    states = _states(trial, 48, 64, widths.heads, widths.key_heads)
    _check_masked(trial, f"{widths.heads} heads on {widths.key_heads} key heads", states, _tree_mask(48, 64))


def many_keys(trial: Trial) -> None:
    # A handful of queries takes the kernel meant for decoding.
    for queries in (4, 48):
        states = _states(trial, queries, _MANY_KEYS)
        _check_masked(trial, f"{queries} queries on {_MANY_KEYS} keys", states, _tree_mask(queries, _MANY_KEYS))


def strided_values(trial: Trial) -> None:
    def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
        return _sdpa(trial, query, key, value.transpose(1, 2), visible)

    def reference(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
        return _formula(query, key, value.transpose(1, 2), visible)

    states = trial.random(1, 16, 62, 128), trial.random(1, 16, 62, 128), trial.random(1, 62, 16, 128)
    trial.check("transposed values", attend, *states, reference=reference)
    unpadded = (torch.arange(62) < 50).repeat(1, 1, 62, 1)
    trial.check("transposed values and a padding mask", attend, *states, unpadded, reference=reference)


def expanded_keys(trial: Trial) -> None:
    def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
        return _sdpa(trial, query, key.expand_as(query), value.expand_as(query), visible)

    for keys in (33, 65):
        states = _states(trial, keys, keys, heads=4, key_heads=1)
        trial.check(f"{keys} keys of stride 0", attend, *states, _tree_mask(keys, keys), reference=_formula)


def narrow_values(trial: Trial) -> None:
    for queries in (4, 48):
        query, key, value = _states(trial, queries, 64)
        states = query, key, value[..., : value.shape[-1] // 2].contiguous()
        _check_masked(trial, f"{queries} queries on values half as wide as keys", states, _tree_mask(queries, 64))


def empty_row(trial: Trial) -> None:
    visible = _tree_mask(16, 16)
    visible[..., 5, :] = False
    states = [trial.place(each).requires_grad_() for each in _states(trial, 16, 16)]
    output = functional.scaled_dot_product_attention(states[0], states[1], states[2], trial.place(visible))
    trial.require(on_host(output).isfinite().all(), "a query that sees no key gives an output that is not finite")
    gradients = torch.autograd.grad(output, states, torch.ones_like(output))
    finite = all(on_host(gradient).isfinite().all() for gradient in gradients)
    trial.require(finite, "a query that sees no key gives gradients that are not finite")


def causal(trial: Trial) -> None:
    trial.need(Capability.CAUSAL_FLAG)
    query, key, value = _states(trial, 64, 64, heads=4, key_heads=4)
    future = (torch.arange(64) >= 33)[:, None]
    before = _causal_sdpa(*map(trial.place, (query, key, value)))
    after = _causal_sdpa(*map(trial.place, (query, key + future, value + 8 * future)))
    trial.compare("the past, once later tokens change,", after[:, :, :33], on_host(before)[:, :, :33])
    _check_causal(trial, query, key, value)


def long_causal(trial: Trial) -> None:
    trial.need(Capability.CAUSAL_FLAG)
    _check_causal(trial, *_states(trial, _MANY_KEYS, _MANY_KEYS, heads=1, key_heads=1))


def _states(trial: Trial, queries: int, keys: int, heads: int = 2, key_heads: int = 2) -> tuple[Tensor, ...]:
    size = trial.widths.head_size
    return trial.random(1, heads, queries, size), *(trial.random(1, key_heads, keys, size) for _ in range(2))


def _tree_mask(queries: int, keys: int) -> Tensor:
    """The queries are the last keys. Each sees itself and the earlier keys, but for a branch that has ended."""
    asking, seen = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
    in_ended_branch = (seen >= keys // 4) & (seen < keys // 2) & (asking >= keys // 2)
    return ((seen <= asking) & ~in_ended_branch)[None, None]


def _check_masked(trial: Trial, case: str, states: tuple[Tensor, ...], visible: Tensor) -> None:
    # transformers passes a boolean mask, and the forest an additive one where the device takes it.
    trial.check(f"{case}, boolean", partial(_sdpa, trial), *states, visible, reference=_formula)
    if not trial.device.needs_boolean_mask:
        trial.check(f"{case}, additive", partial(_sdpa, trial, additive=True), *states, visible, reference=_formula)


def _check_causal(trial: Trial, query: Tensor, key: Tensor, value: Tensor) -> None:
    length = key.shape[2]
    reference = partial(_formula, visible=torch.ones(length, length, dtype=torch.bool).tril())
    trial.check(f"is_causal on {length} tokens", _causal_sdpa, query, key, value, reference=reference)


def _causal_sdpa(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def _sdpa(
    trial: Trial, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, additive: bool = False
) -> Tensor:
    if additive and mask is not None:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    if key.shape[1] != query.shape[1] and not trial.device.attends_with_grouped_keys:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    return trial.device.sdpa(query, key, value, mask, enable_gqa=key.shape[1] != query.shape[1])


def _formula(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    scores = query @ _for_each_head(key, query).mT * query.shape[-1] ** -0.5
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(dim=-1) @ _for_each_head(value, query)


def _for_each_head(states: Tensor, query: Tensor) -> Tensor:
    return states.repeat_interleave(query.shape[1] // states.shape[1], dim=1)
