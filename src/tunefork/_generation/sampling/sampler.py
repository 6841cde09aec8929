"""Sharing requests out among the ranks, and decoding each rank's share one decode batch at a time."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.sequences import Completion
from tunefork._devices import upload
from tunefork._distributed.parallel import Parallel
from tunefork._generation.sampling.batching import SampleGroup, SamplingRequest, next_decode_batch, own_share
from tunefork._generation.sampling.check import disagreement
from tunefork._generation.sampling.decoders import Decoder, FastDecoder, PaddedDecoder, ReferenceDecoder, without_forest
from tunefork._generation.sampling.gumbel import draw, seed_of
from tunefork._generation.sampling.kv_budget import KvBudget
from tunefork._generation.sampling.kv_cache import MAX_GROUP_SLOTS
from tunefork._models.fast.patches import FastPath
from tunefork._models.policy import Policy

# Completions by the request's index and the sample's number.
_Drawn = dict[tuple[int, int], Completion]


class Sampler:
    """Until `choose_path` has passed the fast decoder, the reference one runs. Temperature 0 is greedy."""

    def __init__(
        self, policy: Policy, parallel: Parallel, stop_ids: Collection[int], max_new_tokens: int, temperature: float
    ) -> None:
        self._policy = policy
        self._parallel = parallel
        self._stop_ids = list(stop_ids)
        self._max_new_tokens = max_new_tokens
        self._temperature = temperature
        self._kv_budget = KvBudget(policy, parallel.ranks, max_new_tokens)
        self._decoder: type[Decoder] = ReferenceDecoder

    def choose_path(self, text_ids: np.ndarray, plain_only: bool = False) -> Choice[bool]:
        """All ranks call it, once the policy's own fast paths are chosen."""
        self._decoder = ReferenceDecoder
        if plain_only:
            return Choice(False, "--plain was asked for")
        is_flat = FastPath.FOREST in self._policy.fast_paths and not self._policy.patches.folds
        kind = FastDecoder if is_flat else PaddedDecoder
        if reason := self._parallel.ranks.any_reason(disagreement(kind, self._policy, self._parallel, text_ids)):
            return Choice(False, reason)
        self._decoder = kind
        how = "" if is_flat else ", with the prompts padded into one batch over the model's own cache"
        return Choice(True, f"it agrees with the plain decoder{how}")

    def __call__(self, requests: Sequence[SamplingRequest]) -> list[list[Completion]]:
        """Every rank passes the same requests, and gets all the completions."""
        _refuse_empty([request.prompt for request in requests])
        ranks = self._parallel.ranks
        shares = ranks.all_gather_object(self._sample(own_share(requests, ranks)))
        drawn = {place: completion for share in shares for place, completion in share.items()}
        return [[drawn[index, sample] for sample in range(request.count)] for index, request in enumerate(requests)]

    def stream(self, prompt: NDArray[np.int32], key: tuple[int, ...], on_token: Callable[[int], None]) -> Completion:
        """One completion, of which `on_token` is told each token as it is drawn, the stop token too."""
        _refuse_empty([prompt])
        return self._sample([SampleGroup(prompt, key, 0, range(1))], on_token)[0, 0]

    def _sample(self, groups: list[SampleGroup], on_token: Callable[[int], None] | None = None) -> _Drawn:
        drawn: _Drawn = {}

        def work() -> str | None:
            failure = None
            try:
                drawn.update(self._decode_in_batches(groups, on_token))
            except RunFailedError as error:
                # The others would wait for this rank, so all fail together.
                failure = str(error)
            while self._any_rank_runs_forward(False):
                self._idle_forward()
            return failure

        autocast = self._policy.precision.autocast(self._policy.device)
        with self._kv_budget.made_for(groups, self._decoder is FastDecoder), torch.no_grad(), autocast:
            failure = self._parallel.with_root_gathered(work)
        if failure := self._parallel.ranks.any_reason(failure):
            raise RunFailedError(failure)
        return drawn

    def _decode_in_batches(self, groups: list[SampleGroup], on_token: Callable[[int], None] | None) -> _Drawn:
        waiting = [part for group in groups for part in group.cut(MAX_GROUP_SLOTS)]
        # Prompts of like length waste the least padding.
        waiting.sort(key=lambda group: len(group.prompt))
        drawn: _Drawn = {}
        while waiting:
            fits = partial(self._kv_budget.fits, shares_prompts=self._decoder_for(waiting[0]) is FastDecoder)
            batch, rest = next_decode_batch(waiting, self._kind, fits)
            try:
                drawn |= self._decode(batch, on_token)
                waiting = rest
                continue
            except (RuntimeError, MemoryError) as error:
                # Under FSDP the others are already gathering the layers that this pass never reached.
                if not self._policy.device.is_out_of_memory(error) or self._parallel.in_lockstep:
                    raise
            # Out here, the traceback no longer holds the decode batch's tensors.
            if sum(map(len, batch)) == 1:
                raise RunFailedError(
                    f"{self._policy.device} has too little memory to sample {self._max_new_tokens} tokens after a "
                    f"prompt of {len(batch[0].prompt)}. Lower --max-new-tokens or --max-length."
                )
            self._kv_budget.halve(batch)
        return drawn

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
        return length if self._decoder_for(group) is ReferenceDecoder else self._policy.rope_regime(length)

    def _decode(self, batch: list[SampleGroup], on_token: Callable[[int], None] | None) -> _Drawn:
        kind = self._decoder_for(batch[0])
        decoder = kind(self._policy, batch, self._max_new_tokens - 1, partial(self._any_rank_runs_forward, True))
        with decoder.in_use():
            return self._run_decoder(decoder, batch, on_token)

    def _run_decoder(
        self, decoder: Decoder, batch: list[SampleGroup], on_token: Callable[[int], None] | None
    ) -> _Drawn:
        samples = [(group, sample) for group in batch for sample in group.samples]
        seeds = torch.tensor([seed_of(group.key, sample) for group, sample in samples]).to(self._policy.device.torch)
        ids = np.zeros((len(samples), self._max_new_tokens), dtype=np.int32)
        logprobs = np.zeros_like(ids, dtype=np.float32)
        lengths = np.zeros(len(samples), dtype=np.int64)
        rows = np.arange(len(samples))  # The samples that have not stopped, which are the rows of `logits`.
        logits = decoder.start()
        for position in range(self._max_new_tokens):
            tokens, token_logprobs = draw(logits, self._temperature, seeds, position)
            # The one wait for the device. fp32 holds every token id exactly.
            ids[rows, position], logprobs[rows, position] = torch.stack([tokens.float(), token_logprobs]).cpu().numpy()
            self._fail_unless_finite(logprobs[rows, position])
            lengths[rows] += 1
            if on_token:
                on_token(int(ids[0, position]))
            going = np.flatnonzero(~np.isin(ids[rows, position], self._stop_ids))
            if not len(going) or position + 1 == self._max_new_tokens:
                break
            if len(going) < len(rows):
                decoder.keep(going)
                kept = upload(going, tokens.device)
                rows, tokens, seeds = rows[going], tokens.index_select(0, kept), seeds.index_select(0, kept)
            logits = decoder.advance(tokens)
        return {
            (group.request, sample): Completion(
                ids[row, :end], logprobs[row, :end], ids[row, end - 1] in self._stop_ids
            )
            for row, ((group, sample), end) in enumerate(zip(samples, lengths, strict=True))
        }

    def _fail_unless_finite(self, logprobs: NDArray[np.float32]) -> None:
        if not np.isfinite(logprobs).all():
            precision = self._policy.precision
            way_out = "Lower --lr" + ("." if precision.name == "fp32" else ", or pass --precision fp32.")
            raise RunFailedError(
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


def _refuse_empty(prompts: Sequence[NDArray[np.int32]]) -> None:
    if not all(map(len, prompts)):
        raise RefusedError("A prompt has no tokens, so there is nothing to continue. Give every record a prompt.")
