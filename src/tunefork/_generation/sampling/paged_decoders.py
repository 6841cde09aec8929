"""Decoding over the paged KV cache. Every forward pass is one flat row, as in training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tunefork._core.forest import Indices, build_forest, in_forest_order, shared_lengths
from tunefork._core.sequences import TokenSequence
from tunefork._generation.sampling.batching import SampleGroup
from tunefork._generation.sampling.decoders import Decoder
from tunefork._generation.sampling.kv_cache import Attend, as_array, page_digests
from tunefork._kernels.attention.paged import NULL_PAGE, PAGE, GatheredAttention

# A prefill reads from the cache where that spares this share of its nodes. Otherwise the forest's kernel is faster.
_SHARE_TO_CONTINUE = 0.25
# The new tokens times the longest prompt, in a prefill that reads from the cache. Its masks grow with that.
_MAX_MASKED_PAIRS = 2**25


@dataclass(frozen=True, eq=False)
class _Prompt:
    sequence: TokenSequence
    digests: list[bytes]
    # How far the position of a token after the prompt's images lies from its index.
    shift: int
    # The index past its last image token.
    images_end: int
    # One for each sample. A prefill fills them.
    tables: list[list[int]]


class FastDecoder(Decoder):
    _is_static = False

    def start(self) -> Tensor:
        self._tables: list[list[int]] = []
        # For each row: the tokens that the cache holds, and its prompt's shift.
        self._counts = np.zeros((0, 2), dtype=np.int64)
        return self._begin(self._batch)

    def refill(self, groups: Sequence[SampleGroup]) -> Tensor:
        """Their rows come after the others. Gives the logits after their prompts."""
        return self._begin(self._with_soft_prompts(groups))

    def keep(self, rows: Indices) -> None:
        for row in np.setdiff1d(np.arange(len(self._tables)), rows):
            self._cache.release(self._tables[row])
        self._tables, self._counts = [self._tables[row] for row in rows], self._counts[rows]

    def hold(self, row: int, prompt: np.ndarray, drawn: np.ndarray) -> list[int]:
        """The pages of a row that has drawn its last token, for a later turn. The caller releases them."""
        ids = np.concatenate([self._policy.with_soft_prompt(prompt), drawn[:-1]])
        digests = page_digests(ids, self._policy.rope_regime(len(prompt)))
        self._cache.publish(self._tables[row], digests)
        pages = self._cache.find(digests)
        self._cache.hold(pages)
        return pages

    def advance(self, tokens: Tensor) -> Tensor:
        return self._step(tokens, *map(self._upload, self._next_step(len(tokens))))

    def _next_step(self, rows: int) -> list[Indices]:
        """Gives each row an entry for one more token. Gives `_step`'s arrays, for as many `rows` or more."""
        for row in np.flatnonzero(self._counts[:, 0] % PAGE == 0):
            self._tables[row].append(self._cache.new_page())
        self._cache.make_room()
        # A spare row reads what the last real row does, and writes where nobody reads.
        real = np.minimum(np.arange(rows), len(self._tables) - 1)
        tables, (lengths, shifts) = as_array(self._tables)[real], self._counts[real].T
        entries = tables[real, lengths // PAGE] * PAGE + lengths % PAGE
        entries[len(self._tables) :] = NULL_PAGE * PAGE
        layout = self._cache.kernel.lay_out(tables, lengths + 1, self._policy.device, self._is_static)
        arrays = [lengths + shifts, entries, *layout]
        self._counts[:, 0] += 1
        return arrays

    def _step(self, tokens: Tensor, positions: Tensor, entries: Tensor, *layout: Tensor) -> Tensor:
        attend = self._cache.storing(entries, None, self._cache.kernel(layout, self._policy.device))
        self._before_forward()
        return self._logits(self._hidden(tokens, positions, attend))

    def _begin(self, groups: Sequence[SampleGroup]) -> Tensor:
        prompts = [self._prompt_of(group, shift) for group, shift in zip(groups, self._shifts(groups), strict=True)]
        hidden = []
        row_of: dict[_Prompt, int] = {}
        for batch, may_continue in self._prefill_batches(prompts):
            hidden.append(self._prefill(batch, may_continue))
            row_of |= {prompt: row for row, prompt in enumerate(batch, len(row_of))}
        samples = [prompt for prompt in prompts for _ in prompt.tables]
        self._tables += [table for prompt in prompts for table in prompt.tables]
        self._counts = np.concatenate([self._counts, [(len(each.sequence), each.shift) for each in samples]])
        rows = self._upload(np.array([row_of[each] for each in samples]))
        return self._logits(torch.cat(hidden)).index_select(0, rows)

    def _prompt_of(self, group: SampleGroup, shift: int) -> _Prompt:
        ids = group.prompt
        digests = page_digests(ids, self._policy.rope_regime(len(ids) - self._soft_prompt_length))
        images_end = int(np.flatnonzero(ids < 0).max(initial=-1)) + 1 if self._policy.vision else 0
        sequence = TokenSequence(ids, np.zeros(len(ids), dtype=bool))
        return _Prompt(sequence, digests, shift, images_end, [[] for _ in group.samples])

    def _known(self, prompt: _Prompt) -> int:
        """The tokens that need not go through the model. The last one must, for its logits."""
        return min(PAGE * len(self._cache.find(prompt.digests)), len(prompt.sequence) - 1)

    def _can_continue(self, prompt: _Prompt) -> bool:
        known, length = self._known(prompt), len(prompt.sequence)
        return known >= prompt.images_end and (length - known) * length <= _MAX_MASKED_PAIRS

    def _prefill_batches(self, prompts: Sequence[_Prompt]) -> Iterator[tuple[list[_Prompt], bool]]:
        """Each is cut once the one before is in the cache. Prompts that begin alike go together."""
        waiting = [prompts[index] for index in in_forest_order([[each.sequence] for each in prompts])]
        while waiting:
            may_continue = self._can_continue(waiting[0])
            alike = [each for each in waiting if self._can_continue(each) == may_continue]
            lengths = np.array([len(each.sequence) for each in alike])
            known = np.array([self._known(each) * may_continue for each in alike])
            shared = np.array([0, *shared_lengths([each.sequence for each in alike]), 0])
            added = np.cumsum(lengths - np.maximum(known, shared[:-1]))
            # A long prefix that is yet to be computed must not use up the pass.
            prefix = max(0, shared[1] - known[0])
            fits = added <= prefix + max(prefix, self._policy.device.saturating_tokens)
            if may_continue and known.any():
                fits &= added * np.maximum.accumulate(lengths) <= _MAX_MASKED_PAIRS
            yield alike[: max(1, int(fits.sum()))], may_continue
            waiting = [each for each in waiting if not each.tables[0]]

    def _prefill(self, prompts: Sequence[_Prompt], may_continue: bool) -> Tensor:
        """Gives each sample its table, and writes the new pages. Gives each prompt's last hidden state."""
        policy, forest = self._policy, build_forest([each.sequence for each in prompts])
        # For each node that is not in the cache, a prompt that has it.
        owners = np.full(len(forest), -1)
        for index, (prompt, path) in enumerate(zip(prompts, forest.paths, strict=True)):
            owners[path[self._known(prompt) :]] = index
        entries, nodes = self._take_pages(prompts, forest.paths)
        new, last = np.flatnonzero(owners >= 0), np.array([path[-1] for path in forest.paths])
        self._before_forward()
        if not may_continue or len(new) > (1 - _SHARE_TO_CONTINUE) * len(forest):
            forest = forest.padded_to(policy.device.rounded_rows(len(forest)))
            attend = self._cache.storing(self._upload(entries), self._upload(nodes), policy.attention_over(forest))
            return policy.hidden_at(last, forest, attend)
        owners, indices = owners[new], forest.positions[new]
        tables = as_array([each.tables[0] for each in prompts])[owners]
        tables[np.arange(tables.shape[1]) > indices[:, None] // PAGE] = NULL_PAGE
        layout = GatheredAttention.lay_out(tables, indices + 1, policy.device, is_static=False)
        attention = GatheredAttention([self._upload(each) for each in layout], policy.device)
        attend = self._cache.storing(self._upload(entries), self._upload(np.searchsorted(new, nodes)), attention)
        positions = indices + np.array([each.shift for each in prompts])[owners]
        hidden = self._hidden(self._upload(forest.tokens[new]), self._upload(positions), attend)
        return hidden.index_select(0, self._upload(np.searchsorted(new, last)))

    def _take_pages(self, prompts: Sequence[_Prompt], paths: Sequence[Indices]) -> tuple[Indices, Indices]:
        """Gives the entries that are to be written, and the node for each."""
        cache, entries, nodes = self._cache, [], []
        # Or one prompt's new page could be a page that a later prompt counts on finding.
        found = [page for prompt in prompts for page in cache.find(prompt.digests)]
        cache.hold(found)
        for prompt, path in zip(prompts, paths, strict=True):
            for table in prompt.tables:
                table += cache.find(prompt.digests)
                cache.hold(table)
                indices = np.arange(PAGE * len(table), len(path))
                table += [cache.new_page() for _ in indices[::PAGE]]
                cache.publish(table, prompt.digests)
                entries.append(np.array(table)[indices // PAGE] * PAGE + indices % PAGE)
                nodes.append(path[indices])
        cache.release(found)
        cache.make_room()
        return np.concatenate(entries), np.concatenate(nodes)

    def _hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "forest_attention": attend}
        return self._policy.backbone(**inputs, use_cache=False).last_hidden_state[0]

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._policy.chunked_head.logits(hidden.to(self._policy.precision.dtype), *self._head)

    @cached_property
    def _head(self) -> tuple[Tensor, Tensor | None]:
        policy, layer = self._policy, self._policy.output_layer
        weight, dtype = layer.weight.to(policy.precision.dtype), policy.precision.dtype
        weight = policy.device.prepared_for_few_rows(weight) if policy.patches.joins_weights else weight
        return weight, None if layer.bias is None else layer.bias.to(dtype)


class GraphDecoder(FastDecoder):
    """A step's kernels are captured once and replayed, which spares the host some thousand launches a token.

    The graph reads one array of integers, and the cache. It is captured anew when a size of those changes.
    """

    _is_static = True
    _rows = 0
    _captured: tuple[int, list[tuple[int, ...]]] | None = None
    _replay: Callable[[], Tensor] | None = None

    def advance(self, tokens: Tensor) -> Tensor:
        if not self._rows / 2 < len(tokens) <= self._rows:
            self._rows = len(tokens)
        arrays = self._next_step(self._rows)
        shapes = [each.shape for each in arrays]
        integers = self._upload(np.concatenate([each.ravel() for each in arrays]))
        if self._replay and self._captured == (self._cache.capacity, shapes):
            self._integers.copy_(integers)
            self._tokens[: len(tokens)] = tokens
            return self._replay()[: len(tokens)].clone()
        self._captured = self._cache.capacity, shapes
        self._integers: Tensor = integers
        self._tokens: Tensor = torch.cat([tokens, tokens[:1].expand(self._rows - len(tokens))])
        parts = integers.split([each.size for each in arrays])
        inputs = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self._replay = None  # First, since a graph's end frees the cuBLAS workspace that the next would share.
        logits, self._replay = self._policy.device.capture(lambda: self._step(self._tokens, *inputs))
        return logits[: len(tokens)]
