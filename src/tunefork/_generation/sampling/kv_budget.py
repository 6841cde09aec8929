"""How large a decode batch, with its KV cache, fits in the free memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from torch import nn

from tunefork._distributed.ranks import Ranks
from tunefork._generation.sampling.batching import SampleGroup
from tunefork._generation.sampling.kv_cache import SHARE_TO_GROW, KvCache
from tunefork._kernels.attention.paged import PAGE
from tunefork._models.fast.patches import FastPath
from tunefork._models.memory.footprint import Footprint
from tunefork._models.nf4 import nf4_weights
from tunefork._models.policy import Policy
from tunefork._models.structure import attention_widths, layer_configs

# The rest is left for the activations of the prompts' pass, and for what the estimate misses.
_USABLE_SHARE = 0.6
# Work that needs less than this share of the free memory is not worth emptying the allocator's cache for.
_TIGHT_SHARE = 0.25
_COPIES_OF_LOGITS = 4
# Over a paged cache, a row is taken to need no more new tokens than this, until longer replies have filled the memory.
_FIRST_GUESS = 256
# For the pages that are held between an episode's turns.
_KEPT_SHARE = 0.1
# Of all the memory, and of what is free.
_LARGEST_COPY = 0.25, 0.5


class KvBudget:
    def __init__(self, policy: Policy, ranks: Ranks, max_new_tokens: int) -> None:
        self._policy, self._device = policy, policy.device
        self._max_new_tokens, self._expected_tokens = max_new_tokens, min(max_new_tokens, _FIRST_GUESS)
        self._sharers = ranks.local_size if self._device.is_host else 1
        # A row keeps a whole completion's keys and values, so fewer are taken than a training pass takes tokens.
        # A CPU takes more of them, since it lets a batch of long replies thin out.
        self.most_rows = self._device.saturating_tokens // (5 if self._device.is_host else 10)
        self._free: int | None = None
        self._taken = 0
        self._has_asked = self._has_run_out = False

        config = policy.language_model.config.get_text_config()
        widths = (key_heads * size for _, key_heads, size in map(attention_widths, layer_configs(config)))
        self._token_bytes = 2 * sum(widths) * policy.precision.dtype.itemsize
        self._logit_bytes = _COPIES_OF_LOGITS * 4 * config.vocab_size

    def why_no_copy(self) -> str | None:
        """Why decoding should not read a joined copy of the weights."""
        if FastPath.LAYERS not in self._policy.fast_paths:
            return "fused layers are off"
        if any(True for _ in nf4_weights(self._policy)):
            return "they are quantised"
        memory = self._device.total_memory(), self._device.free_memory()
        limits = (share * size / self._sharers for share, size in zip(_LARGEST_COPY, memory, strict=True) if size)
        return "a copy would take too much memory" if self._copy_bytes > min(limits, default=0) else None

    @cached_property
    def _copy_bytes(self) -> int:
        layers = (each for each in self._policy.modules() if isinstance(each, nn.Linear))
        return sum(layer.weight.numel() for layer in layers) * self._policy.precision.dtype.itemsize

    @contextmanager
    def made_for(self, groups: Sequence[SampleGroup], is_paged: bool, copies_weights: bool) -> Iterator[None]:
        """Surrounds one call's sampling. Asking for the free memory empties the cache, so it is done sparingly."""
        self._taken = self._copy_bytes if copies_weights else 0
        if not self._has_asked or self._is_tight(groups, is_paged):
            self._free, self._has_asked = self._device.free_memory(), True
        try:
            yield
        finally:
            if self._is_tight(groups, is_paged):
                self._device.empty_cache()

    def fits(self, batch: Sequence[SampleGroup], is_paged: bool) -> bool:
        is_few_enough = sum(map(len, batch)) <= self.most_rows
        return is_few_enough and self._need(batch, is_paged) <= _USABLE_SHARE * self._room

    def can_add(self, groups: Sequence[SampleGroup], rows: int, cache: KvCache) -> bool:
        """To a decode batch of so many `rows`, which are taken to be half way."""
        needed = self._bytes(cache.tokens_held + rows * self._expected_tokens // 2, rows) + self._need(groups, True)
        return rows + sum(map(len, groups)) <= self.most_rows and needed <= _USABLE_SHARE * self._room

    def at_full_length(self, prompt: int, group: int, rows: int, room: int | None) -> Footprint:
        """For a dry run: a decode batch of up to `rows`, or of as many as fit in `room`, and of one at least."""
        sharing = group if self._policy.patches.is_flat else 1  # Only pages are shared.

        def of_rows(rows: int) -> Footprint:
            tokens = math.ceil(rows / sharing) * prompt + rows * self._max_new_tokens
            return Footprint(kv_cache=tokens * self._token_bytes, temporaries=rows * self._logit_bytes)

        batches = map(of_rows, range(min(rows, self.most_rows), 0, -1))
        return next((each for each in batches if room is None or each.total <= _USABLE_SHARE * room), of_rows(1))

    def is_overfull(self, rows: int, cache: KvCache) -> bool:
        return self._bytes(cache.tokens_held, rows) > _USABLE_SHARE * self._room

    def expect_more_than(self, new_tokens: int) -> None:
        """After replies of this length have filled the memory."""
        self._expected_tokens = min(self._max_new_tokens, max(self._expected_tokens, 2 * new_tokens))

    def can_keep(self, tokens: int) -> bool:
        return not self._has_run_out and tokens * self._token_bytes <= _KEPT_SHARE * self._room

    def halve(self, batch: Sequence[SampleGroup]) -> None:
        """After this decode batch ran out of memory."""
        self.most_rows, self._has_run_out = sum(map(len, batch)) // 2, True
        self._device.empty_cache()

    @property
    def _room(self) -> float:
        return math.inf if self._free is None else self._free / self._sharers - self._taken

    def _is_tight(self, groups: Sequence[SampleGroup], is_paged: bool) -> bool:
        most = self._need(groups, is_paged) + self._bytes(sum(map(len, groups)) * self._max_new_tokens * is_paged, 0)
        return self._has_run_out or most > _TIGHT_SHARE * self._room

    def _need(self, groups: Sequence[SampleGroup], is_paged: bool) -> float:
        rows = sum(map(len, groups))
        if not is_paged or not groups:
            longest = max((len(group.prompt) for group in groups), default=0)
            return rows * ((longest + self._max_new_tokens) * self._token_bytes + self._logit_bytes)
        prompts = groups[0].shared + sum(len(group.prompt) - group.shared for group in groups)
        return self._bytes(prompts + rows * (self._expected_tokens + PAGE), rows)

    def _bytes(self, paged_tokens: int, rows: int) -> float:
        return paged_tokens * self._token_bytes * (1 + SHARE_TO_GROW) + rows * self._logit_bytes
