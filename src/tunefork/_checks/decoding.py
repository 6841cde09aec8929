"""Choosing a decoder: a fast one is used only where it agrees with the reference decoder."""

from collections.abc import Callable, Container
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunefork._checks.cache import FAILS_HERE, CheckCache
from tunefork._checks.configs import widths_of
from tunefork._checks.fast_paths import TOLERANCES
from tunefork._config import TrainSettings
from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError, first_line
from tunefork._core.terminal import warn
from tunefork._devices import Capability, Cpu, Device, upload
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import local_part
from tunefork._generation.sampling.batching import SampleGroup
from tunefork._generation.sampling.decoders import BranchingDecoder, Decoder, PaddedDecoder, ReferenceDecoder
from tunefork._generation.sampling.kv_budget import KvBudget
from tunefork._generation.sampling.kv_cache import KvCache
from tunefork._generation.sampling.paged_decoders import FastDecoder, GraphDecoder
from tunefork._generation.sampling.sampler import MIN_TOKENS_TO_JOIN, DecodingPlan
from tunefork._kernels.attention.paged import PAGE, GatheredAttention, PagedAttention
from tunefork._kernels.candidates import Candidate, paged_candidate
from tunefork._kernels.trials import LIMITS, relative_gap
from tunefork._models.fast.attention import UnsupportedAttentionError
from tunefork._models.memory.plan import free_for_each_rank
from tunefork._models.policy import Policy, nonzero_lora_b

# Of the free memory. The rest is for the KV cache.
_SHARE_FOR_LAYERS = 0.75
_EVERY_TOKEN = "Sampling would gather the whole model for every token"
# The rows left at each step: all, fewer, so that a graph is replayed, and so few that it is captured anew.
_ROWS_LEFT = ([0, 1, 2, 3], [0, 1, 3], [1, 3])
# Of the rows on which a decoding kernel is checked: one token, a full page, and enough for several splits.
_CHECKED_LENGTHS, _CHECKED_PAGES = (1, PAGE, 75, 300), 19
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
    is_reference: bool = False,
) -> DecodingPlan:
    """For a policy that is on its fast paths. All ranks call it. A resumed run says whether it had `joined`.

    If it `is_reference`, only the reference kernel attends to the paged cache.
    """
    ranks = parallel.ranks

    def remembered(question: list[Any], check: Callable[[], str | None]) -> str | None:
        forward = [sorted(policy.fast_paths), policy.patches.layout, policy.device.kernels]
        return cache.verdict([*question, *forward], lambda: ranks.any_reason(check()))

    kernel: type[PagedAttention] = GatheredAttention

    def why_not(decoder: type[Decoder], joins: bool) -> str | None:
        question = [decoder.__name__, kernel.__name__, joins]
        return remembered(question, lambda: disagreement(decoder, kernel, policy, parallel, text, joins))

    def keeps_turns(decoder: type[Decoder]) -> Choice[bool] | None:
        is_paged = issubclass(decoder, FastDecoder)
        reason = "they stay in the paged KV cache" if is_paged else "only the fast decoder of the flat forest can"
        return Choice(is_paged, reason) if runs_tools else None

    notes = ["it agrees with the plain decoder"]
    best = ranks.broadcast_object(paged_candidate(policy.device, policy.precision.name))
    if best and policy.patches.is_flat and not is_reference:
        # Never remembered: another rank's host may lack the instructions, and the cache may have lost a build.
        reason = ranks.any_reason(best.why_not(policy.device, policy.precision.name) or best.why_not_built())
        reason = reason or remembered([best.target], lambda: kernel_disagreement(best, policy))
        kernel = kernel if reason else resolve_name(best.target)
        notes.append(f"The {best.name} decoding kernel is " + (f"out: {reason}" if reason else "in use"))

    decoder: type[Decoder] = FastDecoder if policy.patches.is_flat else PaddedDecoder
    if reason := why_not(decoder, joins=False):
        return replace(DecodingPlan.reference(reason), keeps_turns=keeps_turns(ReferenceDecoder))
    if decoder is PaddedDecoder:
        notes[0] += ", with the prompts padded into one batch over the model's own cache"
        reason = why_not(_AlwaysBranching, joins=False)
        decoder = decoder if reason else BranchingDecoder
        notes.append(f"It shares no prefix: {reason}" if reason else "A long common prefix is computed once")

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
    return DecodingPlan(decoder, Choice(True, ". ".join(notes)), joins, keeps_turns(decoder), kernel)


def choose_gathering(policy: Policy, parallel: Parallel, settings: TrainSettings) -> Choice[bool]:
    """Whether sampling under FSDP holds all layers at once. Otherwise it gathers the whole model for every token."""
    frees = parallel.ranks.all_gather_object(free_for_each_rank(policy.device, parallel.ranks.local_size))
    if None in frees:
        return Choice(False, "the device does not report its free memory")
    moments = 0 if settings.offload else 2 * sum(local_part(each).nbytes for each in policy.trainable().values())
    needed, room = parallel.gathered_bytes, min(free or 0 for free in frees) - moments
    choice = gathering_within(room, needed, settings)
    if not choice.value:
        warn(f"{_EVERY_TOKEN}, since {choice.reason}. That is slow.")
    return choice


def gathering_within(room: int, needed: int, settings: TrainSettings) -> Choice[bool]:
    """A run's own rollouts are refused where the layers do not fit."""
    sizes = f"the layers take {needed / 1e9:.3g} GB, and {max(room, 0) / 1e9:.3g} GB is free"
    fits = needed <= _SHARE_FOR_LAYERS * room
    if not fits and settings.new_tokens and getattr(settings, "sampler", True) is None:
        raise RefusedError(f"{_EVERY_TOKEN}, since {sizes}. Draw the samples on a vLLM server, with --sampler.")
    return Choice(fits, sizes)


def disagreement(
    candidate: type[Decoder],
    kernel: type[PagedAttention],
    policy: Policy,
    parallel: Parallel,
    text: np.ndarray,
    joins: bool,
) -> str | None:
    """All ranks call it. `text` is tokens of real data, from which the probe is made."""
    ids = np.resize(text, 24 + PAGE).astype(np.int32)
    is_paged, has_image = issubclass(candidate, FastDecoder), policy.vision and candidate is not _AlwaysBranching
    # Over the paged cache the prompts share a page.
    prefix = np.concatenate([ids[:3], ids[24:]]) if is_paged else ids[:3]
    image = policy.vision.processor.probe[1] if policy.vision and has_image else ids[:0]
    first = np.concatenate([prefix, ids[3:5], image, ids[5:9]])
    # Only its last step begins a page, so that a graph is replayed at the one before.
    first = np.concatenate([first, ids[: (1 - len(_ROWS_LEFT) - len(first)) % PAGE]]) if is_paged else first
    batch = [SampleGroup(first, (), 0, range(3)), SampleGroup(np.concatenate([prefix, ids[9:12]]), (), 1, range(1))]
    tokens = ids[12:24].reshape(len(_ROWS_LEFT), -1)

    def run(kind: type[Decoder], groups: list[SampleGroup], rows: list[int]) -> _Logprobs:
        # The later prompt reads its prefix from the paged cache.
        now, later = (groups[:1], groups[1:]) if is_paged and kind is candidate else (groups, [])
        decoder = kind(policy, now, KvCache(kernel), lambda: None)
        cached = policy.patches.cached_weights(joins and kind is not ReferenceDecoder)
        with torch.no_grad(), policy.precision.autocast(policy.device), cached, decoder.in_use():
            return parallel.with_root_gathered(lambda: _run_decoder(decoder, later, rows, tokens))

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


def kernel_disagreement(candidate: Candidate, policy: Policy) -> str | None:
    """Half precision's rounding in a whole model would hide a kernel's fault, so the kernel meets its formula alone."""
    widths, device, dtype = widths_of(policy.language_model.config), policy.device, policy.precision.dtype
    generator = torch.Generator().manual_seed(0)
    pages = torch.randperm(len(_CHECKED_LENGTHS) * _CHECKED_PAGES, generator=generator) + 1
    tables, lengths = pages.numpy().reshape(len(_CHECKED_LENGTHS), -1), np.array(_CHECKED_LENGTHS)
    pool = widths.key_heads, len(pages) + 1, PAGE
    value_size = widths.head_size // 2 if widths.has_narrow_values else widths.head_size
    shapes = (len(lengths), widths.heads, widths.head_size), (*pool, widths.head_size), (*pool, value_size)
    states = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]

    def attend(kernel: type[PagedAttention], place: Device, states: list[Tensor]) -> Tensor:
        attention = kernel([upload(each, place.torch) for each in kernel.lay_out(tables, lengths, place, False)], place)
        query, keys, values = (each.to(place.torch) for each in states)
        outputs = [attention(query, keys, values, widths.head_size**-0.5, window) for window in (None, 70)]
        return torch.stack(outputs).float().cpu()

    try:
        found = attend(resolve_name(candidate.target), device, states)
        gap = relative_gap(found, attend(GatheredAttention, Cpu(), [each.float() for each in states]))
    except Exception as error:  # noqa: BLE001 (a kernel compiler's errors have no narrower base)
        return f"{FAILS_HERE}: {first_line(error)}"
    limit = LIMITS[policy.precision.name]
    return None if gap <= limit else f"it differs from its formula by {gap:.1e}, over the limit of {limit:.0e}"


class _AlwaysBranching(BranchingDecoder):
    _least_prefix = 1


class _OtherPadding(PaddedDecoder):
    filler = -1


def _gap(found: _Logprobs, expected: _Logprobs, rows: Container[int]) -> float:
    places = [place for place in expected if place[1] in rows]
    ours, theirs = (torch.stack([each[place] for place in places]) for each in (found, expected))
    return relative_gap(ours, theirs)


def _run_decoder(decoder: Decoder, later: list[SampleGroup], rows: list[int], tokens: np.ndarray) -> _Logprobs:
    """Feeds the decoder, which holds these of the probe's rows, the `tokens` of each step."""
    logits = decoder.start()
    steps = [(rows, torch.cat([logits, decoder.refill(later)]) if isinstance(decoder, FastDecoder) else logits)]
    for left, given in zip(_ROWS_LEFT, tokens, strict=True):
        decoder.keep(np.flatnonzero(np.isin(rows, left)))
        rows = [row for row in rows if row in left]
        steps.append((rows, decoder.advance(torch.tensor(given[rows].tolist(), device=steps[0][1].device))))
    return {
        (step, row): logprobs
        for step, (rows, logits) in enumerate(steps)
        for row, logprobs in zip(rows, logits.log_softmax(dim=1).cpu(), strict=True)
    }
