"""What a decoder does, and the decoders that use the model's own forward and cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from tunefork._core.forest import Indices
from tunefork._devices import upload
from tunefork._generation.sampling.batching import SampleGroup
from tunefork._generation.sampling.kv_cache import KvCache
from tunefork._models.fast.patches import FastPath
from tunefork._models.policy import Policy


class Decoder:
    """One decode batch. Its rows are its groups' unfinished samples, in order. Logits are (rows, vocabulary), fp32."""

    def __init__(
        self, policy: Policy, batch: Sequence[SampleGroup], cache: KvCache, before_forward: Callable[[], Any]
    ) -> None:
        self._policy = policy
        self._batch = self._with_soft_prompts(batch)
        self._soft_prompt_length = len(self._batch[0].prompt) - len(batch[0].prompt)
        self._cache = cache
        self._before_forward = before_forward
        self._sizes = [len(group) for group in batch]

    def in_use(self) -> AbstractContextManager[None]:
        """Surrounds the other calls, and leaves the policy as it was."""
        return nullcontext()

    def start(self) -> Tensor:
        """Prefill: the logits after the prompts."""
        raise NotImplementedError

    def keep(self, rows: Indices) -> None:
        """Go on with these rows only, which are in ascending order."""
        raise NotImplementedError

    def advance(self, tokens: Tensor) -> Tensor:
        """Decode: the logits after `tokens`, which is (rows,)."""
        raise NotImplementedError

    def _with_soft_prompts(self, groups: Sequence[SampleGroup]) -> list[SampleGroup]:
        return [replace(group, prompt=self._policy.with_soft_prompt(group.prompt)) for group in groups]

    def _shifts(self, groups: Sequence[SampleGroup]) -> list[int]:
        found = ((self._policy.vision_for(group.prompt), group.prompt) for group in groups)
        return [vision.shift_after(prompt) if vision else 0 for vision, prompt in found]

    def _upload(self, integers: np.ndarray) -> Tensor:
        return upload(integers, self._policy.device.torch)


class ReferenceDecoder(Decoder):
    """The prompts are of one length, so nothing is padded."""

    def in_use(self) -> AbstractContextManager[None]:
        return without_forest(self._policy)

    def start(self) -> Tensor:
        prompts, of_group = np.unique([group.prompt for group in self._batch], axis=0, return_inverse=True)
        self._ids, of_row = self._upload(prompts), self._upload(np.repeat(of_group, self._sizes))
        self._past: dict[str, Cache] = {}
        self._row_shifts = self._upload(np.array(self._shifts(self._batch))[np.unique(of_group, return_index=True)[1]])
        logits = self._forward(self._ids)
        self._select(of_row)
        return logits.index_select(0, of_row)

    def keep(self, rows: Indices) -> None:
        self._select(self._upload(rows))

    def advance(self, tokens: Tensor) -> Tensor:
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        length = self._ids.shape[1] - self._soft_prompt_length
        if self._policy.rope_regime(length) != self._policy.rope_regime(length - 1):
            # From here on every position is rotated by other angles, those in the cache too.
            self._past = {}
        return self._forward(tokens[:, None] if self._past else self._ids)

    def _select(self, rows: Tensor) -> None:
        self._ids, self._row_shifts = (each.index_select(0, rows) for each in (self._ids, self._row_shifts))
        for past in self._past.values():
            past.reorder_cache(rows)

    def _forward(self, ids: Tensor, **inputs: Tensor) -> Tensor:
        model = self._policy.language_model
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in signature(model.forward).parameters else {}
        self._before_forward()
        vision = self._policy.vision
        if vision and vision.has_several_axes and self._past:
            index = inputs.get("position_ids", self._ids.shape[1] - 1)
            inputs["position_ids"] = self._row_shifts[:, None] + index
        if vision and not self._past and ((prompts := ids.cpu().numpy()) < 0).any():
            if vision.has_several_axes:
                inputs.pop("position_ids", None)  # The model works them out.
            output = vision(model, prompts, use_cache=True, **last_only, **inputs)
        else:
            output = model(input_ids=ids, use_cache=True, **self._past, **last_only, **inputs)
        # Families and versions name the cache differently, but each takes it back by the name that it gave.
        self._past = {name: part for name, part in output.items() if isinstance(part, Cache)}
        return output.logits[:, -1].float()


class PaddedDecoder(ReferenceDecoder):
    """For a model that cannot take the flat forest. Prompts of any length share its own cache, padded on the left."""

    # The token of each prompt that fills its padding.
    filler = 0

    def start(self) -> Tensor:
        lengths = np.array([len(group.prompt) for group in self._batch])
        padding = lengths.max() - lengths
        prompts = [
            np.pad(group.prompt, (pad, 0), constant_values=max(group.prompt[self.filler], 0))
            for group, pad in zip(self._batch, padding, strict=True)
        ]
        self._ids = self._upload(np.stack(prompts))
        self._padding = self._upload(padding)[:, None]
        self._past, self._row_shifts = {}, self._upload(np.array(self._shifts(self._batch)))
        logits, of_row = self._prefill(), self._upload(np.repeat(np.arange(len(lengths)), self._sizes))
        self._select(of_row)
        return logits.index_select(0, of_row)

    def _prefill(self) -> Tensor:
        return self._forward(self._ids)

    def _select(self, rows: Tensor) -> None:
        super()._select(rows)
        self._padding = self._padding.index_select(0, rows)

    def _forward(self, ids: Tensor, **inputs: Tensor) -> Tensor:
        positions = torch.arange(self._ids.shape[1], device=ids.device) - self._padding  # (rows, tokens so far)
        inputs["attention_mask"] = (positions >= 0).long()
        if self._takes_positions:
            inputs["position_ids"] = positions.clamp(min=0)[:, -ids.shape[1] :]
        return super()._forward(ids, **inputs)

    @cached_property
    def _takes_positions(self) -> bool:
        return "position_ids" in signature(self._policy.language_model.forward).parameters


class BranchingDecoder(PaddedDecoder):
    """A long prefix of all the prompts is computed once, and each prompt goes on from a copy of its state.

    Padding in mid-sequence would change a recurrent state, so only prompts of one length go on together.
    """

    @property
    def _least_prefix(self) -> int:
        """The tokens that repay a forward pass for each length."""
        return self._policy.device.saturating_tokens // 8

    def _prefill(self) -> Tensor:
        prompts = [group.prompt for group in self._batch]
        lengths = np.array(list(map(len, prompts)))
        # Every prompt keeps a token of its own, for its logits.
        leading = np.stack([prompt[: lengths.min() - 1] for prompt in prompts])
        shared = int(np.append((leading == leading[0]).all(axis=0), False).argmin())
        has_images = any(map(self._policy.vision_for, prompts))
        if len(prompts) == 1 or shared < self._least_prefix or has_images:
            return super()._prefill()
        prefix, logits, pasts = self._unpadded(prompts[:1], 0, shared, {})[1], [], []
        for length in np.unique(lengths):
            alike = [prompt for prompt in prompts if len(prompt) == length]
            own, past = self._unpadded(alike, shared, length, deepcopy(prefix))
            logits.append(own)
            pasts.append(past)
        self._past = {name: _joined([past[name] for past in pasts]) for name in prefix}
        rows = self._upload(np.argsort(np.argsort(lengths, kind="stable")))
        for joined in self._past.values():
            joined.reorder_cache(rows)
        return torch.cat(logits).index_select(0, rows)

    def _unpadded(
        self, prompts: Sequence[np.ndarray], start: int, stop: int, past: dict[str, Cache]
    ) -> tuple[Tensor, dict[str, Cache]]:
        """Sends a stretch of the prompts through the model. `past` is one row's state before that stretch."""
        ids = self._upload(np.stack([prompt[start:stop] for prompt in prompts]))
        for each in past.values():
            each.reorder_cache(torch.zeros_like(ids[:, 0]))
        self._past, inputs = past, {}
        if self._takes_positions:
            inputs["position_ids"] = torch.arange(start, stop, device=ids.device).expand(len(ids), -1)
        return super(PaddedDecoder, self)._forward(ids, **inputs), self._past


def _joined(caches: Sequence[Cache]) -> Cache:
    """As if their rows had been padded on the left into one batch. The last cache is the longest, and is changed."""
    for *others, last in zip(*(cache.layers for cache in caches), strict=True):
        layers: list[Any] = [*others, last]
        if isinstance(last, DynamicLayer) and last.is_initialized:
            for name in ("keys", "values"):
                parts = [getattr(layer, name) for layer in layers]
                padded = [functional.pad(each, (0, 0, parts[-1].shape[2] - each.shape[2], 0)) for each in parts]
                setattr(last, name, torch.cat(padded))
        for name in ("conv_states", "recurrent_states") if isinstance(last, LinearAttentionLayer) else ():
            for index, state in getattr(last, name).items():
                if state is not None:
                    getattr(last, name)[index] = torch.cat([getattr(layer, name)[index] for layer in layers])
    return caches[-1]


@contextmanager
def without_forest(policy: Policy) -> Iterator[None]:
    paths = policy.fast_paths
    policy.patches.use(paths - {FastPath.FOREST})
    try:
        yield
    finally:
        policy.patches.use(paths)
