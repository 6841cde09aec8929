"""How large a decode batch, with its KV cache, fits in the free memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tunefork._distributed.ranks import Ranks
from tunefork._generation.sampling.batching import SampleGroup
from tunefork._models.policy import Policy
from tunefork._models.structure import attention_widths, layer_configs

# The rest is left for the activations of the prompts' pass, and for what the estimate misses.
_USABLE_SHARE = 0.6
# Work that needs less than this share of the free memory is not worth emptying the allocator's cache for.
_TIGHT_SHARE = 0.25
_COPIES_OF_LOGITS = 4


class KvBudget:
    def __init__(self, policy: Policy, ranks: Ranks, max_new_tokens: int) -> None:
        self._device = policy.device
        self._max_new_tokens = max_new_tokens
        self._sharers = ranks.local_size if self._device.is_host else 1
        # A row keeps a whole completion's keys and values, so fewer are taken than a training pass takes tokens.
        self._most_rows = self._device.saturating_tokens // 10
        self._free: int | None = None
        self._has_asked = self._has_run_out = False

        config = policy.language_model.config.get_text_config()
        widths = (key_heads * size for _, key_heads, size in map(attention_widths, layer_configs(config)))
        self._token_bytes = 2 * sum(widths) * policy.precision.dtype.itemsize
        self._row_bytes = max_new_tokens * self._token_bytes + _COPIES_OF_LOGITS * 4 * config.vocab_size

    @contextmanager
    def made_for(self, groups: Sequence[SampleGroup], shares_prompts: bool) -> Iterator[None]:
        """Surrounds one call's sampling. Asking for the free memory empties the cache, so it is done sparingly."""
        if not self._has_asked or self._is_tight(groups, shares_prompts):
            self._free, self._has_asked = self._device.free_memory(), True
        try:
            yield
        finally:
            if self._is_tight(groups, shares_prompts):
                self._device.empty_cache()

    def fits(self, batch: Sequence[SampleGroup], shares_prompts: bool) -> bool:
        is_few_enough = sum(map(len, batch)) <= self._most_rows
        return is_few_enough and not self._exceeds(_USABLE_SHARE, batch, shares_prompts)

    def halve(self, batch: Sequence[SampleGroup]) -> None:
        """After this decode batch ran out of memory."""
        self._most_rows, self._has_run_out = sum(map(len, batch)) // 2, True
        self._device.empty_cache()

    def _is_tight(self, groups: Sequence[SampleGroup], shares_prompts: bool) -> bool:
        return self._has_run_out or self._exceeds(_TIGHT_SHARE, groups, shares_prompts)

    def _exceeds(self, share: float, groups: Sequence[SampleGroup], shares_prompts: bool) -> bool:
        if self._free is None or not groups:
            return False
        rows = len(groups) * max(map(len, groups))
        prompt_tokens = (len(groups) if shares_prompts else rows) * max(len(group.prompt) for group in groups)
        return prompt_tokens * self._token_bytes + rows * self._row_bytes > share * self._free / self._sharers
