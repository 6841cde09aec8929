"""The ways to a decode batch's next logits: over the shared KV cache, or by the model's own forward and cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property
from inspect import signature
from itertools import count
from statistics import median_low
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from tunefork._core.forest import Indices, build_forest, cut_micro_batches, shared_lengths
from tunefork._core.sequences import TokenSequence
from tunefork._devices import upload
from tunefork._generation.sampling.batching import SampleGroup
from tunefork._generation.sampling.kv_cache import KeptStates, KvCache
from tunefork._kernels.attention.base import additive_mask
from tunefork._models.fast.patches import FastPath
from tunefork._models.policy import Policy

# A prefill holds up the rows that are decoding, so it waits until this share of the groups has finished.
_SHARE_TO_REFILL = 1 / 8
# A young group attends to as many entries as the oldest. Past this, that costs a CPU more than a full batch saves.
_MAX_STEPS_TO_REFILL_ON_HOST = 64


class Decoder:
    """One decode batch. Its rows are its groups' unfinished samples, in order. Logits are (rows, vocabulary), fp32."""

    def __init__(
        self, policy: Policy, batch: Sequence[SampleGroup], most_steps: int, before_forward: Callable[[], Any]
    ) -> None:
        self._policy = policy
        self._batch = self._with_soft_prompts(batch)
        self._soft_prompt_length = len(self._batch[0].prompt) - len(batch[0].prompt)
        self._most_steps = most_steps
        self._before_forward = before_forward
        self._sizes = [len(group) for group in batch]

    def in_use(self) -> AbstractContextManager[None]:
        """Surrounds the other calls, and leaves the policy as it was."""
        return nullcontext()

    def start(self) -> Tensor:
        """Prefill: the logits after the prompts."""
        raise NotImplementedError

    def keep(self, rows: Indices, expects_more: bool = False) -> None:
        """Go on with these rows only, which are in ascending order."""
        raise NotImplementedError

    def advance(self, tokens: Tensor) -> Tensor:
        """Decode: the logits after `tokens`, which is (rows,)."""
        raise NotImplementedError

    def takes_later(self, group: SampleGroup) -> bool:
        """Whether this group could follow one that has finished."""
        return False

    def room(self) -> int:
        """The groups that `refill` should now be given."""
        return 0

    def refill(self, groups: Sequence[SampleGroup]) -> Tensor:
        """Their rows come after the others. Gives the logits after their prompts."""
        raise NotImplementedError

    def states_of(self, row: int, prompt: np.ndarray, drawn: np.ndarray) -> KeptStates | None:
        """Of a row that has just drawn its last token. None where a decoder could not go on from them."""
        return None

    def _with_soft_prompts(self, groups: Sequence[SampleGroup]) -> list[SampleGroup]:
        return [replace(group, prompt=self._policy.with_soft_prompt(group.prompt)) for group in groups]

    def _shifts(self, groups: Sequence[SampleGroup]) -> list[int]:
        found = ((self._policy.vision_for(group.prompt), group.prompt) for group in groups)
        return [vision.shift_after(prompt) if vision else 0 for vision, prompt in found]

    def _upload(self, integers: np.ndarray) -> Tensor:
        return upload(integers, self._policy.device.torch)


class FastDecoder(Decoder):
    """Every forward pass is one flat row, as in training, and its attention enters where the forest's does."""

    _is_static = False

    def start(self) -> Tensor:
        sizes = len(self._batch), max(self._sizes), max(len(group.prompt) for group in self._batch)
        self._cache = KvCache(*sizes, self._most_steps, self._policy.device, self._is_static)
        return self._begin(self._batch)

    def keep(self, rows: Indices, expects_more: bool = False) -> None:
        self._cache.keep(rows, may_pack=not expects_more)

    def advance(self, tokens: Tensor) -> Tensor:
        logits = self._step(tokens)
        self._cache.end_step()
        return logits

    def takes_later(self, group: SampleGroup) -> bool:
        length, width = len(group.prompt) + self._soft_prompt_length, self._cache.prompt_width
        # A much shorter one would attend mostly to padding.
        is_like = length <= width and 2 * (length + self._most_steps) >= width + self._most_steps
        is_worth_it = not self._policy.device.is_host or self._most_steps <= _MAX_STEPS_TO_REFILL_ON_HOST
        return is_like and is_worth_it and len(group) <= self._cache.shape[1]

    def room(self) -> int:
        free = len(self._cache.free_groups)
        return free if free >= _SHARE_TO_REFILL * self._cache.shape[0] else 0

    def refill(self, groups: Sequence[SampleGroup]) -> Tensor:
        return self._begin(self._with_soft_prompts(groups))

    def states_of(self, row: int, prompt: np.ndarray, drawn: np.ndarray) -> KeptStates:
        ids = np.concatenate([self._policy.with_soft_prompt(prompt), drawn[:-1]])
        return KeptStates(ids, self._cache.copy_of(row, len(drawn) - 1), self._policy.rope_regime(len(prompt)))

    def _begin(self, groups: Sequence[SampleGroup]) -> Tensor:
        sizes = [len(group) for group in groups]
        places = self._cache.add([len(group.prompt) for group in groups], sizes, self._shifts(groups))
        prompts = [TokenSequence(group.prompt, np.zeros(len(group.prompt), dtype=bool)) for group in groups]
        if groups[0].earlier:
            hidden = torch.cat([self._extend(groups[run], places[run]) for run in self._extension_batches(groups)])
            row_of_group = np.arange(len(groups))
        else:
            batches = self._prefill_batches(prompts)
            hidden = torch.cat([self._prefill([prompts[n] for n in batch], places[batch]) for batch in batches])
            row_of_group = np.argsort(np.concatenate(batches))
        return self._logits(hidden).index_select(0, self._upload(np.repeat(row_of_group, sizes)))

    def _prefill_batches(self, prompts: Sequence[TokenSequence]) -> list[list[int]]:
        """The indices of the prompts that fill each forward pass. Those that begin alike go together."""
        # A prefix that most prompts share is computed once a pass, and must not use up that pass.
        shared = median_low(shared_lengths(prompts) or [0])
        budget = shared + max(shared, self._policy.device.saturating_tokens)
        return cut_micro_batches([[each] for each in prompts], budget, lambda _: None)

    def _prefill(self, prompts: Sequence[TokenSequence], places: Indices) -> Tensor:
        """Stores the prompts in the KV cache, and gives the last hidden state of each: (groups, hidden size)."""
        forest = build_forest(prompts)
        forest = forest.padded_to(self._policy.device.rounded_rows(len(forest)))
        attention, groups = self._policy.attention_over(forest), self._upload(places)
        width, layers = self._cache.prompt_width, count()
        nodes = self._upload(np.concatenate([np.pad(path, (width - len(path), 0)) for path in forest.paths]))

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
            self._cache.store_prompts(next(layers), groups, nodes, key, value)
            return attention(query, key, value, scale, window)

        self._before_forward()
        return self._policy.hidden_at(np.array([path[-1] for path in forest.paths]), forest, attend)

    def _extension_batches(self, groups: Sequence[SampleGroup]) -> Iterator[slice]:
        start = tokens = 0
        for index, group in enumerate(groups):
            tokens += (new := len(group.prompt) - _known(group))
            if index > start and tokens > self._policy.device.saturating_tokens:
                yield slice(start, index)
                start, tokens = index, new
        yield slice(start, len(groups))

    def _extend(self, groups: Sequence[SampleGroup], places: Indices) -> Tensor:
        """As `_prefill`, but only the tokens that follow each group's `earlier` states go through the model."""
        device, layers = self._policy.device, count()
        spans = [range(_known(group), len(group.prompt)) for group in groups]
        lengths = list(map(len, spans))

        @cache
        def mask(span: range, window: int | None, sharing: int, dtype: torch.dtype) -> Tensor:
            times = torch.arange(span.stop, device=device.torch)
            ago = times[span.start :].repeat(sharing)[:, None] - times
            visible = ((ago >= 0) & (ago < (window or span.stop)))[None, None]
            return visible if device.needs_boolean_mask else additive_mask(visible, dtype)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
            layer, outputs = next(layers), []
            parts = (each[0].to(value.dtype).split(lengths, 1) for each in (query, key, value))
            for group, place, span, queries, *new in zip(groups, places, spans, *parts, strict=True):
                assert group.earlier is not None
                old = group.earlier.layers[layer]
                keys, values = (torch.cat([a[:, : span.start], b], 1) for a, b in zip(old, new, strict=True))
                self._cache.store_prompt(layer, int(place), keys, values)
                # Query heads that share a key head become further queries of that head.
                stacked = queries.reshape(1, len(keys), -1, queries.shape[2])
                visible = mask(span, window, len(queries) // len(keys), value.dtype)
                output = device.sdpa(stacked, keys[None], values[None], visible, scale=scale)
                outputs.append(output.reshape(len(queries), len(span), -1).transpose(0, 1))
            return torch.cat(outputs)[None]

        ids = np.concatenate([group.prompt[span.start :] for group, span in zip(groups, spans, strict=True)])
        inputs = {"input_ids": self._upload(ids)[None], "position_ids": self._upload(np.concatenate(spans))[None]}
        self._before_forward()
        hidden = self._policy.backbone(**inputs, use_cache=False, forest_attention=attend).last_hidden_state[0]
        return hidden.index_select(0, self._upload(np.cumsum(lengths) - 1))

    def _step(self, tokens: Tensor) -> Tensor:
        self._before_forward()
        inputs = {"input_ids": tokens[None], "position_ids": self._cache.begin_step()[None]}
        output = self._policy.backbone(**inputs, use_cache=False, forest_attention=self._cache.attend)
        return self._logits(output.last_hidden_state[0])

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._policy.chunked_head.logits(hidden.to(self._policy.precision.dtype), *self._head)

    @cached_property
    def _head(self) -> tuple[Tensor, Tensor | None]:
        policy, layer = self._policy, self._policy.output_layer
        weight, dtype = layer.weight.to(policy.precision.dtype), policy.precision.dtype
        weight = policy.device.prepared_for_few_rows(weight) if policy.patches.joins_weights else weight
        return weight, None if layer.bias is None else layer.bias.to(dtype)


def _known(group: SampleGroup) -> int:
    return group.earlier.length_shared_with(group.prompt) if group.earlier else 0


class GraphDecoder(FastDecoder):
    """A step's kernels are captured once and replayed, which spares the host some thousand launches a token."""

    _is_static = True
    _captured_shape: tuple[int, int, int] | None = None
    _replay: Callable[[], Tensor] | None = None

    def advance(self, tokens: Tensor) -> Tensor:
        cache = self._cache
        if self._replay and self._captured_shape == cache.shape:
            self._tokens.index_copy_(0, cache.slots_of_rows, tokens)
            logits = self._replay()
        else:
            self._captured_shape = groups, slots, _ = cache.shape
            self._tokens: Tensor = tokens[:1].repeat(groups * slots).index_copy_(0, cache.slots_of_rows, tokens)
            self._replay = None  # First, since a graph's end frees the cuBLAS workspace that the next would share.
            logits, self._replay = self._policy.device.capture(lambda: self._step(self._tokens))
        cache.end_step()
        return logits.index_select(0, cache.slots_of_rows)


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

    def keep(self, rows: Indices, expects_more: bool = False) -> None:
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
        logits, of_row = self._forward(self._ids), self._upload(np.repeat(np.arange(len(lengths)), self._sizes))
        self._select(of_row)
        return logits.index_select(0, of_row)

    def _select(self, rows: Tensor) -> None:
        super()._select(rows)
        self._padding = self._padding.index_select(0, rows)

    def _forward(self, ids: Tensor, **inputs: Tensor) -> Tensor:
        positions = torch.arange(self._ids.shape[1], device=ids.device) - self._padding  # (rows, tokens so far)
        inputs["attention_mask"] = (positions >= 0).long()
        if "position_ids" in signature(self._policy.language_model.forward).parameters:
            inputs["position_ids"] = positions.clamp(min=0)[:, -ids.shape[1] :]
        return super()._forward(ids, **inputs)


@contextmanager
def without_forest(policy: Policy) -> Iterator[None]:
    paths = policy.fast_paths
    policy.patches.use(paths - {FastPath.FOREST})
    try:
        yield
    finally:
        policy.patches.use(paths)
