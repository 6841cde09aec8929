"""Choosing fast paths: each is used only where it agrees with the plain forward on this device and model."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError, first_line
from tunefork._core.sequences import TokenSequence
from tunefork._core.terminal import say
from tunefork._devices import Capability
from tunefork._distributed.ranks import ALONE, Ranks, local_part, strided_sample
from tunefork._models.fast.attention import UnsupportedAttentionError, why_no_forest
from tunefork._models.fast.patches import FastPath
from tunefork._models.policy import Policy

# The largest relative gaps, in log-probabilities and in gradients, that rounding explains in a deep model.
TOLERANCES = {"fp32": (1e-4, 2e-3), "fp16": (5e-3, 5e-2), "bf16": (3e-2, 3e-1)}
_SHARED_PREFIX = 6
_GRADIENT_SAMPLE = 4096


@dataclass(frozen=True)
class _Outcome:
    logprobs: Tensor
    gradients: Tensor


def choose_fast_paths(
    policy: Policy,
    text: np.ndarray,
    plain_only: bool = False,
    ranks: Ranks = ALONE,
    recover: Callable[[], None] = lambda: None,
) -> dict[FastPath, Choice[bool]]:
    """Leaves the policy on the paths that pass. `text` is tokens of real data, from which the probe is made.

    `recover` is called after a pass that an error cut short.
    """
    probe = _make_probe(text)
    with nonzero_lora_b(policy):
        plain = _run(policy, [], probe)
        _refuse_if_unsound(policy, plain, probe)
        reasons = {
            path: "--plain was asked for" if plain_only else ranks.any_reason(ruled_out(policy, path))
            for path in FastPath
        }
        hopeful = [path for path in FastPath if not reasons[path]]
        if hopeful and ranks.any_reason(_disagreement(policy, hopeful, probe, plain, recover)):
            passed: list[FastPath] = []
            for path in hopeful:
                if path is FastPath.FOREST and FastPath.HEAD not in passed:
                    reasons[path] = "it needs the chunked head"
                else:
                    reasons[path] = ranks.any_reason(_disagreement(policy, [*passed, path], probe, plain, recover))
                if not reasons[path]:
                    passed.append(path)
    policy.patches.use([path for path in FastPath if not reasons[path]])
    return {path: Choice(not reason, reason or "it agrees with the plain forward") for path, reason in reasons.items()}


def say_which_are_off(paths: Iterable[tuple[str, Choice[bool]]]) -> None:
    for path, choice in paths:
        if not choice.value:
            say(f"{path.replace('_', ' ')} is off: {choice.reason}")


def ruled_out(policy: Policy, path: FastPath) -> str | None:
    """Why the path is not worth trying, as far as that is known without a pass."""
    model = policy.language_model
    if path is not FastPath.LAYERS and not policy.is_reward_model and type(policy.output_layer) is not nn.Linear:
        return "the model's head is not a plain linear layer"
    if path is FastPath.FOREST and (reason := policy.device.lacks(Capability.SDPA)):
        return f"it needs SDPA: {reason}"
    if path is FastPath.FOREST and (reason := why_no_forest(model)):
        return f"the model cannot take it: {reason}"
    return None


def _make_probe(text: np.ndarray) -> list[TokenSequence]:
    """Two sequences that share a prefix, and one apart."""
    ids = np.resize(text, 40).astype(np.int32)
    branch = np.concatenate([ids[:_SHARED_PREFIX], ids[20:32]])
    return [TokenSequence(each, np.arange(len(each)) > 0) for each in (ids[:18], branch, ids[27:])]


@contextmanager
def nonzero_lora_b(policy: Policy) -> Iterator[None]:
    """A new LoRA's B is zero, which would hide any fault in its half of the arithmetic."""
    lora_bs = [weight for name, weight in policy.trainable().items() if ".lora_B." in name]
    zeros = [weight for weight in lora_bs if not local_part(weight).any()]
    generator = torch.Generator().manual_seed(0)
    for part in map(local_part, zeros):
        part.copy_(torch.randn(part.shape, generator=generator) * 0.01)
    try:
        yield
    finally:
        for part in map(local_part, zeros):
            part.zero_()


def _run(policy: Policy, paths: Collection[FastPath], probe: list[TokenSequence]) -> _Outcome:
    policy.patches.use(paths)
    try:
        # As in training: under FSDP, several passes in one graph would keep every layer's whole gradient alive.
        logprobs = []
        for together in [probe] if FastPath.FOREST in paths else [[sequence] for sequence in probe]:
            logprobs.append(policy(together))
            if logprobs[-1].requires_grad:
                (logprobs[-1].sum() / sum(sequence.target_count for sequence in probe)).backward()
        gradients = [_sample_of_gradient(weight) for weight in policy.trainable().values()]
        return _Outcome(torch.cat(logprobs).detach().cpu(), torch.cat(gradients or [torch.zeros(1)]).cpu())
    finally:
        policy.zero_grad()


def _sample_of_gradient(weight: Tensor) -> Tensor:
    """Keeping every gradient of a full fine-tune twice could take more memory than training does."""
    return strided_sample(torch.zeros_like(weight) if weight.grad is None else weight.grad, _GRADIENT_SAMPLE)


def _disagreement(
    policy: Policy,
    paths: Collection[FastPath],
    probe: list[TokenSequence],
    plain: _Outcome,
    recover: Callable[[], None],
) -> str | None:
    try:
        outcomes = [_run(policy, paths, probe)]
        if FastPath.FOREST in paths:
            # Long records each get an attention call of their own, through other kernels than short ones.
            policy.attention_span = 0
            outcomes.append(_run(policy, paths, probe))
    except UnsupportedAttentionError as error:
        recover()
        return f"the model cannot take it: {error}"
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        if policy.device.is_out_of_memory(error):
            raise
        recover()
        return f"it fails on this model and device: {first_line(error)}"
    finally:
        policy.attention_span = policy.device.attention_span
    return next(filter(None, (_excess(policy, fast, plain) for fast in outcomes)), None)


def _excess(policy: Policy, fast: _Outcome, plain: _Outcome) -> str | None:
    gaps = {
        "log-probabilities": _gap(fast.logprobs, plain.logprobs),
        "gradients": _gap(fast.gradients, plain.gradients),
    }
    for (what, gap), tolerance in zip(gaps.items(), TOLERANCES[policy.precision.name], strict=True):
        if not gap <= tolerance:
            return f"its {what} differ from the plain forward's by {gap:.1e}, over the limit of {tolerance:.0e}"
    return None


def _refuse_if_unsound(policy: Policy, plain: _Outcome, probe: list[TokenSequence]) -> None:
    if not plain.logprobs.isfinite().all():
        way_out = "Its weights may be damaged." if policy.precision.name == "fp32" else "Pass --precision fp32."
        raise RefusedError(
            f"This model's own forward is not finite in {policy.precision} on {policy.device}. {way_out}"
        )
    first, second, _ = plain.logprobs.split([sequence.target_count for sequence in probe])
    if _gap(first[: _SHARED_PREFIX - 1], second[: _SHARED_PREFIX - 1]) > TOLERANCES[policy.precision.name][0]:
        raise RefusedError(
            "This model's predictions change with later tokens, so it would learn to copy its targets. "
            "Use a causal language model."
        )


def _gap(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=1e-20))
