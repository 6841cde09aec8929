"""Two ways to a wave's next logits: over the shared cache, and by the model's own forward and cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from inspect import signature
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from tunefork._devices import upload
from tunefork._forest import Indices, count_nodes, grow_forest
from tunefork._models.attention import ForestAttention
from tunefork._models.context_policy import ContextPolicy
from tunefork._models.policy import FastPath, Policy
from tunefork._sampling.cache import GroupCache
from tunefork._sampling.waves import Group
from tunefork._sequences import TokenSequence


class Decoder:
    """One wave. Its rows are its groups' samples in order, and logits are fp32, a row for each that is left."""

    def __init__(self, policy: Policy, wave: Sequence[Group], most_steps: int, before_pass: Callable[[], Any]) -> None:
        self._policy = policy
        self._wave = wave
        self._context_length = 0
        if isinstance(policy, ContextPolicy):
            self._wave = [replace(group, prompt=policy.after_context(group.prompt)) for group in wave]
            self._context_length = len(policy.context_ids)
        self._most_steps = most_steps
        self._before_pass = before_pass
        self._sizes = [len(group) for group in wave]

    def in_use(self) -> AbstractContextManager[None]:
        """Surrounds the other calls, and leaves the policy as it was."""
        return nullcontext()

    def start(self) -> Tensor:
        """The logits after the prompts."""
        raise NotImplementedError

    def keep(self, rows: Indices) -> None:
        """Go on with these rows only, which are in ascending order."""
        raise NotImplementedError

    def advance(self, tokens: Tensor) -> Tensor:
        """The logits after one more token in each row."""
        raise NotImplementedError

    def _tensor(self, integers: np.ndarray) -> Tensor:
        return upload(integers, self._policy.device.torch)


class FastDecoder(Decoder):
    """Every pass is one flat row, as in training, and its attention enters where the forest's does."""

    def start(self) -> Tensor:
        lengths, sizes = [len(group.prompt) for group in self._wave], self._sizes
        self._cache = GroupCache(lengths, sizes, self._most_steps, self._policy.device)
        self._positions = self._tensor(np.repeat(lengths, sizes))
        prompts = [TokenSequence(group.prompt, np.zeros(len(group.prompt), dtype=bool)) for group in self._wave]
        hidden = torch.cat([self._read(prompts[lanes], lanes) for lanes in self._passes(prompts)])
        return self._logits(hidden).index_select(0, self._tensor(np.repeat(np.arange(len(sizes)), sizes)))

    def keep(self, rows: Indices) -> None:
        self._cache.keep(rows)
        self._positions = self._positions.index_select(0, self._tensor(rows))

    def advance(self, tokens: Tensor) -> Tensor:
        self._cache.begin_step()
        hidden = self._backbone(tokens, self._positions, self._cache.attend)
        self._positions = self._positions + 1
        return self._logits(hidden)

    def _passes(self, prompts: Sequence[TokenSequence]) -> Iterator[slice]:
        """Runs of lanes whose prompts fill a pass. Lanes with the same prompt stay together."""
        start = 0
        for lane in range(1, len(prompts)):
            is_new = not np.array_equal(prompts[lane].ids, prompts[lane - 1].ids)
            if is_new and count_nodes(prompts[start : lane + 1]) > self._policy.device.saturating_tokens:
                yield slice(start, lane)
                start = lane
        yield slice(start, len(prompts))

    def _read(self, prompts: Sequence[TokenSequence], lanes: slice) -> Tensor:
        """Fills these lanes, and gives each prompt's last hidden state."""
        forest = grow_forest(prompts)
        attention = ForestAttention(forest, self._policy.device, self._policy.attention_span)
        width, layers = self._cache.prompt_width, count()
        nodes = self._tensor(np.concatenate([np.pad(path, (width - len(path), 0)) for path in forest.paths]))

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
            self._cache.store_prompts(next(layers), lanes, nodes, key, value)
            return attention(query, key, value, scale, window)

        hidden = self._backbone(self._tensor(forest.tokens), self._tensor(forest.positions), attend)
        return hidden.index_select(0, self._tensor(np.array([path[-1] for path in forest.paths])))

    def _backbone(self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        self._before_pass()
        output = self._policy.language_model.base_model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, forest_attention=attend
        )
        return output.last_hidden_state[0]

    def _logits(self, hidden: Tensor) -> Tensor:
        layer, dtype = self._policy.output_layer, self._policy.precision.dtype
        bias = None if layer.bias is None else layer.bias.to(dtype)
        return self._policy.head.logits(hidden.to(dtype), layer.weight.to(dtype), bias)


class PlainDecoder(Decoder):
    """The prompts are of one length, so nothing is padded."""

    def in_use(self) -> AbstractContextManager[None]:
        return own_attention(self._policy)

    def start(self) -> Tensor:
        prompts, of_group = np.unique([group.prompt for group in self._wave], axis=0, return_inverse=True)
        self._ids, of_row = self._tensor(prompts), self._tensor(np.repeat(of_group, self._sizes))
        self._past: dict[str, Cache] = {}
        logits = self._forward(self._ids)
        self._select(of_row)
        return logits.index_select(0, of_row)

    def keep(self, rows: Indices) -> None:
        self._select(self._tensor(rows))

    def advance(self, tokens: Tensor) -> Tensor:
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        length = self._ids.shape[1] - self._context_length
        if self._policy.regime(length) != self._policy.regime(length - 1):
            # From here on every position turns by other angles, those in the cache too.
            self._past = {}
        return self._forward(tokens[:, None] if self._past else self._ids)

    def _select(self, rows: Tensor) -> None:
        self._ids = self._ids.index_select(0, rows)
        for cache in self._past.values():
            cache.reorder_cache(rows)

    def _forward(self, ids: Tensor) -> Tensor:
        model = self._policy.language_model
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in signature(model.forward).parameters else {}
        self._before_pass()
        output = model(input_ids=ids, use_cache=True, **self._past, **last_only)
        # Families and versions name the cache differently, but each takes it back by the name that it gave.
        self._past = {name: part for name, part in output.items() if isinstance(part, Cache)}
        return output.logits[:, -1].float()


@contextmanager
def own_attention(policy: Policy) -> Iterator[None]:
    paths = policy.fast_paths
    policy.use(paths - {FastPath.FOREST})
    try:
        yield
    finally:
        policy.use(paths)
