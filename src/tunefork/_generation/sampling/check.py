"""The start-up check: the fast decoder is used only where it agrees with the reference decoder."""

from collections.abc import Container
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tunefork._core.errors import first_line
from tunefork._distributed.parallel import Parallel
from tunefork._generation.sampling.batching import SampleGroup
from tunefork._generation.sampling.decoders import Decoder, FastDecoder, PaddedDecoder, ReferenceDecoder
from tunefork._kernels.trials import relative_gap
from tunefork._models.fast.attention import UnsupportedAttentionError
from tunefork._models.fast.check import TOLERANCES, nonzero_lora_b
from tunefork._models.policy import Policy

# The rows left at each step: with empty slots, with more of them, so that a graph is replayed, and packed.
_ROWS_LEFT = ([0, 1, 2, 3], [0, 1, 3], [1, 3])
# Log-probabilities of the whole vocabulary, by step and row.
_Logprobs = dict[tuple[int, int], Tensor]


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
        standing_still = policy.patches.weights_standing_still(joins and kind is not ReferenceDecoder)
        with torch.no_grad(), policy.precision.autocast(policy.device), standing_still, decoder.in_use():
            return parallel.with_root_gathered(lambda: _run_decoder(decoder, rows, tokens))

    with nonzero_lora_b(policy):
        try:
            fast = run(candidate, batch, [0, 1, 2, 3])
        except (UnsupportedAttentionError, RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
            if policy.device.is_out_of_memory(error) and not joins:
                raise
            parallel.recover()
            return f"it fails on this model and device: {first_line(error)}"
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

    with torch.no_grad(), policy.precision.autocast(policy.device), policy.patches.weights_standing_still():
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
