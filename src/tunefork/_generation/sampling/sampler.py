"""Sharing requests out among the ranks, and decoding each rank's share one decode batch at a time."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError, RunFailedError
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
    take_decode_batch,
)
from tunefork._generation.sampling.decoders import (
    Decoder,
    FastDecoder,
    PaddedDecoder,
    ReferenceDecoder,
    without_forest,
)
from tunefork._generation.sampling.gumbel import draw
from tunefork._generation.sampling.kv_budget import KvBudget
from tunefork._generation.sampling.kv_cache import MAX_GROUP_SLOTS, KeptStates
from tunefork._models.policy import Policy

# For shorter completions, merging the adapter into a copy of the weights takes longer than it saves.
MIN_TOKENS_TO_JOIN = 8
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
    ) -> None:
        self._policy = policy
        self._parallel = parallel
        self.stop_ids = list(stop_ids)
        self._max_new_tokens = max_new_tokens
        self._temperature = temperature
        self._kv_budget = KvBudget(policy, parallel.ranks, max_new_tokens)
        self._decoder = plan.decoder
        self.joins = plan.joins_weights.value and max_new_tokens >= MIN_TOKENS_TO_JOIN
        self._keeps_states = bool(plan.keeps_turns and plan.keeps_turns.value)
        # From the latest call, for the next turn: this rank's states, and the rank that holds each sample's.
        self._kept: dict[SampleName, KeptStates] = {}
        self._holders: dict[SampleName, int] = {}

    @contextmanager
    def with_one_policy(self) -> Iterator[None]:
        """Surrounds calls between which the weights stay the same."""
        try:
            yield
        finally:
            self._kept, self._holders = {}, {}

    def __call__(self, requests: Sequence[SamplingRequest]) -> list[list[Completion]]:
        """Every rank passes the same requests, and gets all the completions."""
        _refuse_empty([request.prompt for request in requests])
        ranks = self._parallel.ranks
        groups, self._kept = own_share(requests, ranks, self._kept, self._holders), {}
        shares = ranks.all_gather_object(
            (self._sample(list(map(self._without_stale_states, groups))), list(self._kept))
        )
        self._holders = {name: rank for rank, (_, names) in enumerate(shares) for name in names}
        drawn = {place: completion for share, _ in shares for place, completion in share.items()}
        return [[drawn[index, sample] for sample in range(request.count)] for index, request in enumerate(requests)]

    def stream(self, request: SamplingRequest, on_token: Callable[[int], None]) -> Completion:
        """One completion. `on_token` gets each token as it is drawn, the stop token too."""
        _refuse_empty([request.prompt])
        return self._sample([SampleGroup(request.prompt, request.key, 0, range(1), request.most_tokens)], on_token)[
            0, 0
        ]

    @property
    def most_rows(self) -> int:
        """Of a decode batch, where memory allows."""
        return self._kv_budget.most_rows

    @property
    def _shares_prompts(self) -> bool:
        return issubclass(self._decoder, FastDecoder)

    def _without_stale_states(self, group: SampleGroup) -> SampleGroup:
        """Past a long-RoPE threshold, the earlier keys would be rotated by other angles."""
        is_stale = group.earlier and group.earlier.rope_regime != self._policy.rope_regime(len(group.prompt))
        return replace(group, earlier=None) if is_stale else group

    def _sample(self, groups: list[SampleGroup], on_token: _OnToken = None) -> Drawn:
        drawn: Drawn = {}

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
        with waiting, self._kv_budget.made_for(groups, self._shares_prompts, self.joins), torch.no_grad(), autocast:
            failure = self._parallel.with_root_gathered(work)
        if failure := self._parallel.ranks.any_reason(failure):
            raise RunFailedError(failure)
        return drawn

    def _decode_within_memory(self, groups: list[SampleGroup], drawn: Drawn, on_token: _OnToken) -> None:
        while waiting := _still_waiting(groups, drawn):
            joins = self.joins and not on_token  # A reader would wait for the copy.
            try:
                with self._policy.patches.cached_weights(joins):
                    while waiting:
                        shares_prompts = issubclass(self._decoder_for(waiting[0]), FastDecoder)
                        fits = partial(self._kv_budget.fits, shares_prompts=shares_prompts)
                        batch = take_decode_batch(waiting, self._kind, fits)
                        self._decode(batch, waiting, drawn, on_token)
                return
            except (RuntimeError, MemoryError) as error:
                # Under FSDP the others are already gathering the layers that this pass never reached.
                if not self._policy.device.is_out_of_memory(error) or self._parallel.in_lockstep:
                    raise
            # Out here, the traceback no longer holds the decode batch's tensors.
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
        first = 0 if self._decoder is PaddedDecoder else length
        return (
            self._decoder if rope_regime(first) == rope_regime(length + self._max_new_tokens - 1) else ReferenceDecoder
        )

    def _kind(self, group: SampleGroup) -> Hashable:
        """Groups can share a decode batch where this is the same."""
        length = len(group.prompt)
        if self._decoder_for(group) is ReferenceDecoder:
            return length
        return self._policy.rope_regime(length), group.earlier is None

    def _decode(self, batch: list[SampleGroup], waiting: deque[SampleGroup], drawn: Drawn, on_token: _OnToken) -> None:
        """Finishes the batch, and those of the `waiting` groups that can take a finished one's place."""
        kind = self._decoder_for(batch[0])
        decoder = kind(self._policy, batch, self._max_new_tokens - 1, partial(self._any_rank_runs_forward, True))

        def has_follower() -> bool:
            return bool(waiting) and self._kind(waiting[0]) == self._kind(batch[0]) and decoder.takes_later(waiting[0])

        rows = Rows(drawn, self.stop_ids, self._max_new_tokens)
        rows.add(batch)
        with decoder.in_use():
            logits = [decoder.start()]
            while rows:
                before = rows.samples
                tokens, going = self._draw_until_wait(decoder, rows, _joined(logits), on_token)
                for row in np.setdiff1d(np.arange(len(before)), going).tolist() if self._keeps_states else ():
                    group, sample = before[row]
                    self._keep_states(decoder, row, group, sample, drawn)
                if len(going) < len(before) and (rows or has_follower()):
                    decoder.keep(going, has_follower())
                    tokens = tokens.index_select(0, upload(going, tokens.device))
                logits = [decoder.advance(tokens)] if rows else []
                if followers := [waiting.popleft() for _ in range(decoder.room()) if has_follower()]:
                    rows.add(followers)
                    logits.append(decoder.refill(followers))

    def _keep_states(self, decoder: Decoder, row: int, group: SampleGroup, sample: int, drawn: Drawn) -> None:
        completion = drawn[group.request, sample]
        tokens = sum(len(each.ids) for each in self._kept.values()) + len(group.prompt) + len(completion.ids)
        is_wanted = group.may_be_followed and completion.has_stopped and self._kv_budget.can_keep(tokens)
        if is_wanted and (states := decoder.states_of(row, group.prompt, completion.ids)):
            self._kept[group.key, sample] = states

    def _draw_until_wait(
        self, decoder: Decoder, rows: Rows, logits: Tensor, on_token: _OnToken
    ) -> tuple[Tensor, np.ndarray]:
        """A few tokens for each row, in one read from the device. Gives the last of them, and the rows that go on."""
        steps = min(rows.tokens_left, 1 if on_token else self._policy.device.tokens_between_waits)
        seeds, lengths = rows.seeds_and_lengths(logits.device)
        found = []
        for step in range(steps):
            tokens, logprobs = draw(logits, self._temperature, seeds, lengths + step)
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


def _still_waiting(groups: Sequence[SampleGroup], drawn: Drawn) -> deque[SampleGroup]:
    """The longest prompts first: those of like length waste the least padding, and a later one fits in their place."""
    left = (replace(group, samples=[n for n in group.samples if (group.request, n) not in drawn]) for group in groups)
    parts = [part for group in left for part in group.cut(MAX_GROUP_SLOTS)]
    return deque(sorted(parts, key=lambda group: (group.earlier is None, -len(group.prompt))))


def _joined(logits: list[Tensor]) -> Tensor:
    return logits[0] if len(logits) == 1 else torch.cat(logits)


def _refuse_empty(prompts: Sequence[NDArray[np.int32]]) -> None:
    if not all(map(len, prompts)):
        raise RefusedError("A prompt has no tokens, so there is nothing to continue. Give every record a prompt.")
