"""A paged KV cache, which takes memory only for tokens that exist, and holds a shared prefix once.

A sequence is a table of pages. A full page is known by a digest of all the tokens up to its end, so whoever begins with
those tokens finds it: a prompt's other samples, another prompt under the same system message, or an episode's next
turn. A page that nobody holds keeps its content until the room is needed.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import count, takewhile

import numpy as np
from torch import Tensor

from tunefork._kernels.attention.paged import NULL_PAGE, PAGE, PagedAttention

# The cache grows by this share at a time, or these pages, since each growth copies it, and ends a captured graph.
SHARE_TO_GROW, _LEAST_GROWTH = 0.25, 8
# What a model's attention layers call: see `ForestAttention.__call__`.
Attend = Callable[[Tensor, Tensor, Tensor, float | None, int | None], Tensor]


def page_digests(ids: np.ndarray, rope_regime: Hashable) -> list[bytes]:
    """One for each full page. Past a long-RoPE threshold the same tokens have other keys."""
    state, digests = hashlib.blake2b(repr(rope_regime).encode(), digest_size=16), []
    for page in ids[: len(ids) // PAGE * PAGE].astype(np.int64).reshape(-1, PAGE):
        state.update(page.tobytes())
        digests.append(state.digest())
    return digests


class KvCache:
    """Its content is right for as long as the weights stay the same."""

    def __init__(self, kernel: type[PagedAttention]) -> None:
        self.kernel = kernel
        # For each layer: keys and values, each (key heads, capacity, PAGE, size).
        self._layers: list[list[Tensor]] = []
        self.capacity = 0
        # For each page, the tables that list it.
        self._holders = [1]
        # The pages that nobody holds. The first is the next to be used again.
        self._free: OrderedDict[int, None] = OrderedDict()
        self._pages: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def tokens_held(self) -> int:
        return PAGE * (len(self._holders) - len(self._free))

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The leading pages that are here."""
        return [self._pages[digest] for digest in takewhile(self._pages.__contains__, digests)]

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._free.pop(page, None)

    def release(self, table: Sequence[int]) -> None:
        # From the end, so that a prefix outlasts what follows it.
        for page in reversed(table):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._digests)

    def new_page(self) -> int:
        """The caller holds it."""
        if not self._free:
            self._holders.append(1)
            return len(self._holders) - 1
        page = self._free.popitem(last=False)[0]
        if page in self._digests:
            del self._pages[self._digests.pop(page)]
        self._holders[page] = 1
        return page

    def publish(self, table: Sequence[int], digests: Sequence[bytes]) -> None:
        """Lets others find a table's full pages."""
        for page, digest in zip(table, digests, strict=False):
            if digest not in self._pages:
                self._pages[digest], self._digests[page] = page, digest

    def make_room(self) -> None:
        """For the new pages, before a forward pass writes them. The layers are copied one at a time."""
        if len(self._holders) > self.capacity:
            self.capacity = len(self._holders) + max(_LEAST_GROWTH, int(SHARE_TO_GROW * len(self._holders)))
            for layer in self._layers:
                for part, held in enumerate(layer):
                    layer[part] = self._allocate(held, held)
                    layer[part][:, : held.shape[1]] = held

    def storing(self, entries: Tensor, nodes: Tensor | None, attention: PagedAttention | Attend) -> Attend:
        """The attention of one forward pass. It first writes the keys and values of `nodes`, or of all, to `entries`.

        Entry `page * PAGE + n` is a page's token `n`.
        """
        layers = count()

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
            if (layer := next(layers)) == len(self._layers):
                self._layers.append([self._allocate(part[0], value) for part in (key, value)])
            keys, values = self._layers[layer]
            for held, part in ((keys, key[0]), (values, value[0])):
                written = part if nodes is None else part.index_select(1, nodes)
                held.flatten(1, 2).index_copy_(1, entries, written.to(held.dtype))
            if not isinstance(attention, PagedAttention):
                return attention(query, key, value, scale, window)
            scale = query.shape[3] ** -0.5 if scale is None else scale
            return attention(query[0].transpose(0, 1).to(keys.dtype), keys, values, scale, window)[None]

        return attend

    def _allocate(self, heads_and_size: Tensor, like: Tensor) -> Tensor:
        # A mask does not hide a NaN, so what is not yet written must be zeros.
        return like.new_zeros(len(heads_and_size), self.capacity, PAGE, heads_and_size.shape[-1])


def as_array(tables: Sequence[Sequence[int]]) -> np.ndarray:
    array = np.full((len(tables), max(map(len, tables))), NULL_PAGE)
    for row, table in zip(array, tables, strict=True):
        row[: len(table)] = table
    return array
