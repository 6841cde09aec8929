"""Sharing requests out among the ranks, and decoding each rank's share one decode batch at a time."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.forest import Indices
from tunefork._core.phases import phase
from tunefork._core.sequences import Completion
from tunefork._devices import upload
from tunefork._distributed.parallel import Parallel
from tunefork._generation.sampling.batching import (
    Drawn,
    NotFiniteError,
    Rows,
    SampleGroup,
    SampleName,
    SamplingRequest,
    own_share,
    still_waiting,
    take_decode_batch,
)
from tunefork._generation.sampling.decoders import (
    Decoder,
    PaddedDecoder,
    ReferenceDecoder,
    without_forest,
)
from tunefork._generation.sampling.gumbel import draw
from tunefork._generation.sampling.kv_budget import KvBudget
from tunefork._generation.sampling.kv_cache import KvCache
from tunefork._generation.sampling.paged_decoders import FastDecoder
from tunefork._kernels.attention.paged import PAGE, GatheredAttention, PagedAttention
from tunefork._models.policy import Policy

# For shorter completions, merging the adapter into a copy of the weights takes longer than it saves.
MIN_TOKENS_TO_JOIN = 8
# A prefill holds up the rows that are decoding, so it waits until it brings this share of them.
_SHARE_TO_REFILL = 1 / 8
_OnToken = Callable[[int], None] | None


@dataclass(frozen=True)
class DecodingPlan:
    """How a sampler decodes. `_checks/decoding.py` chooses it."""

    decoder: type[Decoder]
    is_shared: Choice[bool]
    # Whether the adapter is merged into a copy of the weights for sampling.
    joins_weights: Choice[bool]
    # With tools: whether a later turn of an episode starts from the keys and values of the earlier turns.
    keeps_turns: Choice[bool] | None = None
    kernel: type[PagedAttention] = GatheredAttention
    # Under FSDP: whether the layers are gathered once for all tokens.
    gathers_once: Choice[bool] | None = None

    @classmethod
    def reference(cls, reason: str) -> Self:
        return cls(ReferenceDecoder, Choice(False, reason), Choice(False, "shared decoding is off"))


class Sampler:
    """Temperature 0 is greedy."""

    def __init__(
        self,
        policy: Policy,
        parallel: Parallel,
        stop_ids: Collection[int],
        max_new_tokens: int,
        temperature: float,
        plan: DecodingPlan,
        top_p: float = 1,
    ) -> None:
        self._policy = policy
        self._parallel = parallel
        self.stop_ids = list(stop_ids)
        self._max_new_tokens = max_new_tokens
        self._temperature, self._top_p = temperature, top_p
        self._kv_budget = KvBudget(policy, parallel.ranks, max_new_tokens)
        self._decoder = plan.decoder
        self.joins = plan.joins_weights.value and max_new_tokens >= MIN_TOKENS_TO_JOIN
        self._cache = KvCache(plan.kernel)
        self._gathered = parallel.layers_gathered if plan.gathers_once and plan.gathers_once.value else nullcontext
        self._has_one_policy = False
        # The pages that an earlier turn left for the present call.
        self._earlier: list[list[int]] = []
        # For the next turn: the pages that this rank holds, and the rank that holds each sample's.
        self._kept: dict[SampleName, list[int]] = {}
        self._holders: dict[SampleName, int] = {}

    @contextmanager
    def with_one_policy(self) -> Iterator[None]:
        """Surrounds calls between which the weights stay the same, and so may share the KV cache."""
        self._has_one_policy = True
        try:
            yield
        finally:
            self._empty_cache()
            self._holders, self._has_one_policy = {}, False

    def __call__(self, requests: Sequence[SamplingRequest]) -> list[list[Completion]]:
        """Every rank passes the same requests, and gets all the completions."""
        _refuse_empty([request.prompt for request in requests])
        ranks = self._parallel.ranks
        shares = ranks.all_gather_object((self._sample(own_share(requests, ranks, self._holders)), list(self._kept)))
        self._holders = {name: rank for rank, (_, names) in enumerate(shares) for name in names}
        drawn = {place: completion for share, _ in shares for place, completion in share.items()}
        return [[drawn[index, sample] for sample in range(request.count)] for index, request in enumerate(requests)]

    def stream(self, request: SamplingRequest, on_token: Callable[[int], None]) -> Completion:
        """One completion. `on_token` gets each token as it is drawn, the stop token too."""
        _refuse_empty([request.prompt])
        group = SampleGroup(request.prompt, request.key, 0, range(1), request.most_tokens)
        return self._sample([group], on_token)[0, 0]

    @property
    def most_rows(self) -> int:
        """Of a decode batch, where memory allows."""
        return self._kv_budget.most_rows

    @property
    def _is_paged(self) -> bool:
        return issubclass(self._decoder, FastDecoder)

    def _empty_cache(self) -> None:
        self._cache, self._earlier, self._kept = KvCache(self._cache.kernel), [], {}

    def _sample(self, groups: list[SampleGroup], on_token: _OnToken = None) -> Drawn:
        drawn: Drawn = {}
        self._earlier, self._kept = list(self._kept.values()), {}

        def work() -> str | None:
            failure = None
            try:
                self._decode_within_memory(groups, drawn, on_token)
            except RunFailedError as error:
                # The others would wait for this rank, so all fail together.
                failure = str(error)
            except NotFiniteError:
                failure = self._explain_not_finite()
            while self._any_rank_runs_forward(False):
                self._idle_forward()
            return failure

        autocast = self._policy.precision.autocast(self._policy.device)
        # A streamed reply shows its own progress.
        waiting = nullcontext() if on_token else phase("generating", sum(map(len, groups)), lambda: len(drawn))
        budget = self._kv_budget.made_for(groups, self._is_paged, self.joins)
        with waiting, torch.no_grad(), self._gathered(), budget, autocast:
            try:
                failure = self._parallel.with_root_gathered(work)
            finally:
                while self._earlier:
                    self._cache.release(self._earlier.pop())
                if not self._has_one_policy or not self._kept:
                    self._empty_cache()
        if failure := self._parallel.ranks.any_reason(failure):
            raise RunFailedError(failure)
        return drawn

    def _decode_within_memory(self, groups: list[SampleGroup], drawn: Drawn, on_token: _OnToken) -> None:
        while waiting := still_waiting(groups, drawn, self._is_paged):
            joins = self.joins and not on_token  # A reader would wait for the copy.
            try:
                with self._policy.patches.cached_weights(joins):
                    while waiting:
                        is_paged = issubclass(self._decoder_for(waiting[0]), FastDecoder)
                        fits = partial(self._kv_budget.fits, is_paged=is_paged)
                        batch = take_decode_batch(waiting, self._kind, fits)
                        self._decode(batch, waiting, drawn, on_token)
                continue  # Rows that gave way to others start again.
            except (RuntimeError, MemoryError) as error:
                # Under FSDP the others are already gathering the layers that this pass never reached.
                if not self._policy.device.is_out_of_memory(error) or self._parallel.in_lockstep:
                    raise
            # Out here, the traceback no longer holds the decode batch's tensors.
            self._empty_cache()
            if joins:
                self.joins = False
            elif sum(map(len, batch)) > 1:
                self._kv_budget.halve(batch)
            else:
                raise RunFailedError(
                    f"{self._policy.device} has too little memory to sample {self._max_new_tokens} tokens after a "
                    f"prompt of {len(batch[0].prompt)}. Lower --max-new-tokens or --max-length."
                )

    def _decoder_for(self, group: SampleGroup) -> type[Decoder]:
        """Only the reference decoder can start again where a sequence crosses a long-RoPE threshold."""
        length, rope_regime = len(group.prompt), self._policy.rope_regime
        # Padding would also shift a sequence that is past a threshold.
        first = 0 if issubclass(self._decoder, PaddedDecoder) else length
        return (
            self._decoder if rope_regime(first) == rope_regime(length + self._max_new_tokens - 1) else ReferenceDecoder
        )

    def _kind(self, group: SampleGroup) -> Hashable:
        """Groups can share a decode batch where this is the same."""
        length = len(group.prompt)
        if self._decoder_for(group) is ReferenceDecoder:
            return length
        return self._policy.rope_regime(length)

    def _decode(self, batch: list[SampleGroup], waiting: deque[SampleGroup], drawn: Drawn, on_token: _OnToken) -> None:
        """Finishes the batch. Over the paged cache, `waiting` groups join as rows finish."""
        kind = self._decoder_for(batch[0])
        decoder = kind(self._policy, batch, self._cache, partial(self._any_rank_runs_forward, True))
        rows = Rows(drawn, self.stop_ids, self._max_new_tokens)
        rows.add(batch)
        with decoder.in_use():
            logits = [decoder.start()]
            while rows:
                before = rows.samples
                tokens, going = self._draw_until_wait(decoder, rows, _joined(logits), on_token)
                if isinstance(decoder, FastDecoder):
                    self._hold_for_next_turn(decoder, before, going, drawn)
                    going = self._within_memory(rows, going)
                # The model's own cache cannot be cut to no rows.
                if has_left := len(going) < len(before) and (bool(rows) or isinstance(decoder, FastDecoder)):
                    decoder.keep(going)
                    tokens = tokens.index_select(0, upload(going, tokens.device))
                logits = [decoder.advance(tokens)] if rows else []
                if has_left and isinstance(decoder, FastDecoder) and (more := self._followers(batch[0], rows, waiting)):
                    rows.add(more)
                    logits.append(decoder.refill(more))

    def _within_memory(self, rows: Rows, going: Indices) -> Indices:
        """Where the replies outgrow the memory, the youngest give way. Drawn again, they come out the same."""
        if len(rows) < 2 or not self._kv_budget.is_overfull(len(rows), self._cache):
            return going
        self._kv_budget.expect_more_than(rows.longest)
        rows.keep(np.arange(len(rows) * 3 // 4))
        return going[: len(rows)]

    def _followers(self, first: SampleGroup, rows: Rows, waiting: deque[SampleGroup]) -> list[SampleGroup]:
        """Removes the groups that should now join the decode batch that `first` began."""
        groups: list[SampleGroup] = []
        for group in waiting:
            if self._kind(group) != self._kind(first):
                break
            if not self._kv_budget.can_add([*groups, group], len(rows), self._cache):
                groups = groups if sum(map(len, groups)) >= _SHARE_TO_REFILL * len(rows) else []
                break
            groups.append(group)
        return [waiting.popleft() for _ in groups]

    def _hold_for_next_turn(
        self, decoder: FastDecoder, samples: Sequence[tuple[SampleGroup, int]], going: Indices, drawn: Drawn
    ) -> None:
        for row in np.setdiff1d(np.arange(len(samples)), going).tolist():
            group, sample = samples[row]
            completion = drawn[group.request, sample]
            if group.may_be_followed and completion.has_stopped:
                tokens = PAGE * sum(map(len, self._kept.values())) + len(group.prompt) + len(completion.ids)
                if self._kv_budget.can_keep(tokens):
                    self._kept[group.key, sample] = decoder.hold(row, group.prompt, completion.ids)

    def _draw_until_wait(
        self, decoder: Decoder, rows: Rows, logits: Tensor, on_token: _OnToken
    ) -> tuple[Tensor, np.ndarray]:
        """A few tokens for each row, in one read from the device. Gives the last of them, and the rows that go on."""
        steps = min(rows.tokens_left, 1 if on_token else self._policy.device.tokens_between_waits)
        seeds, lengths = rows.seeds_and_lengths(logits.device)
        found = []
        for step in range(steps):
            tokens, logprobs = draw(logits, self._temperature, seeds, lengths + step, self._top_p)
            found += [tokens.float(), logprobs]
            if step + 1 < steps:
                logits = decoder.advance(tokens)
        values = torch.stack(found).cpu().numpy().reshape(steps, 2, -1).T
        going = rows.extend(values)
        if on_token:
            on_token(int(values[0, 0, 0]))
        return tokens, going

    def _explain_not_finite(self) -> str:
        precision = self._policy.precision
        way_out = "Lower --lr" + ("." if precision.name == "fp32" else ", or pass --precision fp32.")
        return (
            f"The model's logits are not finite in {precision}, so nothing can be sampled. "
            f"Training may have diverged. {way_out}"
        )

    def _any_rank_runs_forward(self, does_this_one: bool) -> bool:
        """Under FSDP a pass gathers each layer from all ranks, so each is announced, and idle ranks join in."""
        return self._parallel.in_lockstep and self._parallel.ranks.all_reduce_max([int(does_this_one)]) == [1]

    def _idle_forward(self) -> None:
        token = torch.zeros(1, 1, dtype=torch.int64, device=self._policy.device.torch)
        with without_forest(self._policy):
            self._policy.backbone(input_ids=token, use_cache=False)


def _joined(logits: list[Tensor]) -> Tensor:
    return logits[0] if len(logits) == 1 else torch.cat(logits)


def _refuse_empty(prompts: Sequence[NDArray[np.int32]]) -> None:
    if not all(map(len, prompts)):
        raise RefusedError("A prompt has no tokens, so there is nothing to continue. Give every record a prompt.")
