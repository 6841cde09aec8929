"""Choosing a decoder: a fast one is used only where it agrees with the reference decoder."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunefork._checks.cache import FAILS_HERE, CheckCache
from tunefork._checks.fast_paths import TOLERANCES
from tunefork._core.choices import Choice
from tunefork._core.errors import first_line
from tunefork._devices import Capability
from tunefork._distributed.parallel import Parallel
from tunefork._generation.sampling.batching import SampleGroup
from tunefork._generation.sampling.decoders import Decoder, FastDecoder, GraphDecoder, PaddedDecoder, ReferenceDecoder
from tunefork._generation.sampling.kv_budget import KvBudget
from tunefork._generation.sampling.sampler import MIN_TOKENS_TO_JOIN, DecodingPlan
from tunefork._kernels.trials import relative_gap
from tunefork._models.fast.attention import UnsupportedAttentionError
from tunefork._models.policy import Policy, nonzero_lora_b

# The rows left at each step: with empty slots, with more of them, so that a graph is replayed, and packed.
_ROWS_LEFT = ([0, 1, 2, 3], [0, 1, 3], [1, 3])
# Log-probabilities of the whole vocabulary, by step and row.
_Logprobs = dict[tuple[int, int], Tensor]


def choose_decoding(
    policy: Policy,
    parallel: Parallel,
    text: np.ndarray,
    cache: CheckCache,
    max_new_tokens: int,
    runs_tools: bool = False,
    joined: bool | None = None,
) -> DecodingPlan:
    """For a policy that is on its fast paths. All ranks call it. A resumed run says whether it had `joined`."""
    ranks = parallel.ranks

    def remembered(question: list[Any], check: Callable[[], str | None]) -> str | None:
        forward = [sorted(policy.fast_paths), policy.patches.layout, policy.device.kernels]
        return cache.verdict([*question, *forward], lambda: ranks.any_reason(check()))

    def why_not(decoder: type[Decoder], joins: bool) -> str | None:
        return remembered([decoder.__name__, joins], lambda: disagreement(decoder, policy, parallel, text, joins))

    def keeps_turns(decoder: type[Decoder]) -> Choice[bool] | None:
        if not runs_tools:
            return None
        reason: str | None = "only the fast decoder of the flat forest can"
        if issubclass(decoder, FastDecoder):
            reason = remembered(["kept turns"], lambda: disagreement_on_kept_states(policy, parallel, text))
        return Choice(not reason, reason or "it agrees with computing them again")

    decoder: type[Decoder] = FastDecoder if policy.patches.is_flat else PaddedDecoder
    if reason := why_not(decoder, joins=False):
        return replace(DecodingPlan.reference(reason), keeps_turns=keeps_turns(ReferenceDecoder))
    notes = ["it agrees with the plain decoder"]
    if decoder is PaddedDecoder:
        notes[0] += ", with the prompts padded into one batch over the model's own cache"

    sharded = "FSDP gathers each layer as it runs" if parallel.in_lockstep else None
    short = "the completions are short" if max_new_tokens < MIN_TOKENS_TO_JOIN else None
    if joined is None:
        no_copy = KvBudget(policy, ranks, max_new_tokens).why_no_copy()
    else:  # Merged weights round differently, so the free memory of the moment must not decide again.
        no_copy = None if joined else "as before the run was resumed"
    why_no_join = ranks.any_reason(sharded or short or no_copy) or why_not(decoder, joins=True)
    joins = Choice(not why_no_join, why_no_join or "the adapter is merged into a copy of the weights for sampling")

    if decoder is FastDecoder and not ranks.any_reason(policy.device.lacks(Capability.GRAPHS)):
        reason = sharded or why_not(GraphDecoder, joins.value)
        decoder = decoder if reason else GraphDecoder
        notes.append(f"It replays no graph: {reason}" if reason else "It replays a graph for each token")
    return DecodingPlan(decoder, Choice(True, ". ".join(notes)), joins, keeps_turns(decoder))


def disagreement(
    candidate: type[Decoder], policy: Policy, parallel: Parallel, text: np.ndarray, joins: bool
) -> str | None:
    """All ranks call it. `text` is tokens of real data, from which the probe is made."""
    ids = np.resize(text, 24).astype(np.int32)
    first = np.concatenate([ids[:5], policy.vision.processor.probe[1], ids[5:9]]) if policy.vision else ids[:9]
    batch = [SampleGroup(first, (), 0, range(3)), SampleGroup(np.concatenate([ids[:3], ids[9:12]]), (), 1, range(1))]
    tokens = ids[12:].reshape(len(_ROWS_LEFT), -1)

    def run(kind: type[Decoder], groups: list[SampleGroup], rows: list[int]) -> _Logprobs:
        decoder = kind(policy, groups, len(_ROWS_LEFT), lambda: None)
        cached = policy.patches.cached_weights(joins and kind is not ReferenceDecoder)
        with torch.no_grad(), policy.precision.autocast(policy.device), cached, decoder.in_use():
            return parallel.with_root_gathered(lambda: _run_decoder(decoder, rows, tokens))

    with nonzero_lora_b(policy):
        try:
            fast = run(candidate, batch, [0, 1, 2, 3])
        except (UnsupportedAttentionError, RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
            if policy.device.is_out_of_memory(error) and not joins:
                raise
            parallel.recover()
            return f"{FAILS_HERE}: {first_line(error)}"
        plain = run(ReferenceDecoder, batch[:1], [0, 1, 2]) | run(ReferenceDecoder, batch[1:], [3])
        repadded = run(_OtherPadding, batch, [0, 1, 2, 3]) if candidate is PaddedDecoder else fast
    gap, tolerance = _gap(fast, plain, range(4)), TOLERANCES[policy.precision.name][0]
    if not gap <= tolerance:
        return f"its log-probabilities differ from the plain decoder's by {gap:.1e}, over the limit of {tolerance:.0e}"
    # Half precision's tolerance would let a model pass that reads its padding. The rows without any show the rounding.
    if _gap(repadded, fast, [3]) > max(TOLERANCES["fp32"][0], 2 * _gap(fast, plain, range(3))):
        return "the model does not ignore padding"
    return None


def disagreement_on_kept_states(policy: Policy, parallel: Parallel, text: np.ndarray) -> str | None:
    """All ranks call it. A prompt that goes on from a sample's states must give what it gives alone."""
    ids = np.resize(text, 20).astype(np.int32)

    def two_steps(decoder: Decoder, rows: int, token: int) -> Tensor:
        first = decoder.start()
        return torch.cat([first, decoder.advance(torch.full((rows,), token, device=first.device))]).log_softmax(1).cpu()

    def gap() -> float:
        earlier = FastDecoder(policy, [SampleGroup(ids[:9], (), 0, range(2))], 1, lambda: None)
        two_steps(earlier, 2, int(ids[9]))
        kept = earlier.states_of(1, ids[:9], ids[9:11])
        later = [SampleGroup(prompt, (), 0, range(1)) for prompt in (ids, np.concatenate([ids[:5], ids[12:15]]))]
        ways = [replace(each, earlier=kept) for each in later], later
        found, expected = (two_steps(FastDecoder(policy, each, 1, lambda: None), 2, int(ids[0])) for each in ways)
        return relative_gap(found, expected)

    with torch.no_grad(), policy.precision.autocast(policy.device), policy.patches.cached_weights():
        found = parallel.with_root_gathered(gap)
    is_near = found <= TOLERANCES[policy.precision.name][0]
    return None if is_near else f"its log-probabilities differ from those of a whole prefill by {found:.1e}"


class _OtherPadding(PaddedDecoder):
    filler = -1


def _gap(found: _Logprobs, expected: _Logprobs, rows: Container[int]) -> float:
    places = [place for place in expected if place[1] in rows]
    ours, theirs = (torch.stack([each[place] for place in places]) for each in (found, expected))
    return relative_gap(ours, theirs)


def _run_decoder(decoder: Decoder, rows: list[int], tokens: np.ndarray) -> _Logprobs:
    """Feeds the decoder, which holds these of the probe's rows, the `tokens` of each step."""
    steps = [(rows, decoder.start())]
    for left, given in zip(_ROWS_LEFT, tokens, strict=True):
        decoder.keep(np.flatnonzero(np.isin(rows, left)))
        rows = [row for row in rows if row in left]
        steps.append((rows, decoder.advance(torch.tensor(given[rows].tolist(), device=steps[0][1].device))))
    return {
        (step, row): logprobs
        for step, (rows, logits) in enumerate(steps)
        for row, logprobs in zip(rows, logits.log_softmax(dim=1).cpu(), strict=True)
    }
