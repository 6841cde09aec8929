"""Choosing fast paths: each is used only where it agrees with the plain forward on this device and model."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError, first_line
from tunefork._core.sequences import TokenSequence
from tunefork._core.terminal import say
from tunefork._distributed.ranks import ALONE, Ranks, local_part, strided_sample
from tunefork._kernels.candidates import Operator
from tunefork._kernels.trials import relative_gap
from tunefork._models.fast.attention import ForestLayout, UnsupportedAttentionError, why_not_layout
from tunefork._models.fast.exact_check import exact_disagreement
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
    probe = _make_probe(text, policy)
    with nonzero_lora_b(policy):
        policy.patches.use([])
        plain = _run(policy, probe)
        _refuse_if_unsound(policy, plain, probe)
        reasons = {
            path: "--plain was asked for" if plain_only else ranks.any_reason(ruled_out(policy, path))
            for path in FastPath
        }
        why_not = {
            layout: ranks.any_reason(why_not_layout(policy.backbone, layout, policy.device)) for layout in ForestLayout
        }
        layouts = [layout for layout in ForestLayout if not why_not[layout]]

        def disagreement(paths: Collection[FastPath], layout: ForestLayout) -> str | None:
            policy.patches.use(paths, layout)
            return ranks.any_reason(_disagreement(policy, probe, plain, recover))

        hopeful, layout = [path for path in FastPath if not reasons[path]], layouts[0]
        if hopeful and disagreement(hopeful, layout):
            passed: list[FastPath] = []
            for path in hopeful:
                if path is not FastPath.FOREST:
                    reasons[path] = disagreement([*passed, path], layout)
                elif FastPath.HEAD not in passed:
                    reasons[path] = "it needs the chunked head"
                else:
                    for layout in layouts:
                        reasons[path] = why_not[layout] = disagreement([*passed, path], layout)
                        if not reasons[path]:
                            break
                if not reasons[path]:
                    passed.append(path)
    policy.patches.use([path for path in FastPath if not reasons[path]], layout)
    agrees = dict.fromkeys(FastPath, "it agrees with the plain forward")
    if policy.patches.folds:
        agrees[FastPath.FOREST] += f", folded. It cannot be flat: {why_not[ForestLayout.FLAT]}"
    if FastPath.LAYERS in policy.fast_paths:
        agrees[FastPath.LAYERS] += f". {_describe_fusion(policy)}"
    return {path: Choice(not reason, reason or agrees[path]) for path, reason in reasons.items()}


def take_kernels(
    policy: Policy, targets: Mapping[Operator, str], text: np.ndarray, ranks: Ranks, recover: Callable[[], None]
) -> dict[Operator, str]:
    """Leaves on the device those of the kernels with which the model still passes. Gives why each other does not."""
    if not targets:
        return {}
    probe, paths, device = _make_probe(text, policy), policy.fast_paths, policy.device
    reasons: dict[Operator, str] = {}
    with nonzero_lora_b(policy):
        policy.patches.use([])
        plain = _run(policy, probe)
        policy.patches.use(paths)

        def disagreement(operators: Collection[Operator]) -> str | None:
            device.kernels = {operator: targets[operator] for operator in operators}
            return ranks.any_reason(_disagreement(policy, probe, plain, recover))

        for operator in targets if disagreement(targets) else ():
            if reason := disagreement([operator]):
                reasons[operator] = reason
    device.kernels = {operator: target for operator, target in targets.items() if operator not in reasons}
    return reasons


def count_fused_layers(policy: Policy) -> Choice[int]:
    """The decoder layers that are fused whole, for run.json."""
    if FastPath.LAYERS not in policy.fast_paths:
        return Choice(0, "fused layers are off")
    return Choice(len(policy.patches.whole_layers), _describe_fusion(policy))


def _describe_fusion(policy: Policy) -> str:
    whole, total = len(policy.patches.whole_layers), len(policy.layers)
    others = "" if whole == total else f"; in the others, {policy.patches.fused.parts_in_words}"
    return f"{whole} of {total} layers are fused whole{others}"


def say_which_are_off(paths: Iterable[tuple[str, Choice[bool]]]) -> None:
    for path, choice in paths:
        if not choice.value:
            say(f"{path.replace('_', ' ')} is off: {choice.reason}")


def ruled_out(policy: Policy, path: FastPath) -> str | None:
    """Why the path is not worth trying, as far as that is known without a pass."""
    if path is not FastPath.LAYERS and not policy.is_reward_model and type(policy.output_layer) is not nn.Linear:
        return "the model's head is not a plain linear layer"
    return None


def _make_probe(text: np.ndarray, policy: Policy) -> list[TokenSequence]:
    """Two sequences that share a prefix, and one apart. Where there are images, the last two have one."""
    ids = np.resize(text, 40).astype(np.int32)
    image = policy.vision.processor.probe[1] if policy.vision else ids[:0]
    branch = np.concatenate([ids[:_SHARED_PREFIX], image, ids[20:32]])
    apart = np.concatenate([ids[27:29], image, ids[29:]])
    return [TokenSequence(each, (np.arange(len(each)) > 0) & (each >= 0)) for each in (ids[:18], branch, apart)]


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


def _run(policy: Policy, probe: list[TokenSequence]) -> _Outcome:
    try:
        # As in training: under FSDP, several passes in one graph would keep every layer's whole gradient alive.
        logprobs = []
        for together in [probe] if FastPath.FOREST in policy.fast_paths else [[sequence] for sequence in probe]:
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
    probe: list[TokenSequence],
    plain: _Outcome,
    recover: Callable[[], None],
) -> str | None:
    try:
        outcomes = [_run(policy, probe)]
        if FastPath.FOREST in policy.fast_paths:
            # Long records each get an attention call of their own, through other kernels than short ones.
            policy.attention_span = 0
            outcomes.append(_run(policy, probe))
        reasons = [_excess(policy, fast, plain) for fast in outcomes]
        # A kernel that takes a reference's place has had such a check of its own.
        if policy.precision.name != "fp32" and not policy.device.kernels:
            reasons.append(exact_disagreement(policy, probe))
        return next(filter(None, reasons), None)
    except UnsupportedAttentionError as error:
        recover()
        return str(error)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        if policy.device.is_out_of_memory(error):
            raise
        recover()
        return f"it fails on this model and device: {first_line(error)}"
    finally:
        policy.attention_span = policy.device.attention_span


def _excess(policy: Policy, fast: _Outcome, plain: _Outcome) -> str | None:
    gaps = {
        "log-probabilities": relative_gap(fast.logprobs, plain.logprobs),
        "gradients": relative_gap(fast.gradients, plain.gradients),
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
    if relative_gap(first[: _SHARED_PREFIX - 1], second[: _SHARED_PREFIX - 1]) > TOLERANCES[policy.precision.name][0]:
        raise RefusedError(
            "This model's predictions change with later tokens, so it would learn to copy its targets. "
            "Use a causal language model."
        )
