"""Choosing fast paths: each is used only where it agrees with the plain forward on this device and model."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from tunefork._checks.cache import FAILS_HERE, CheckCache
from tunefork._checks.configs import widths_of
from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError, first_line
from tunefork._core.private_api import tree_map
from tunefork._core.sequences import TokenSequence
from tunefork._devices import Device
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import strided_sample
from tunefork._kernels.candidates import Candidate, Operator, Widths, candidate_named, reference_of
from tunefork._kernels.trials import LIMITS, KernelTrial, relative_gap
from tunefork._models.fast.attention import WANTED_NODES, ForestLayout, UnsupportedAttentionError, why_not_layout
from tunefork._models.fast.patches import FastPath
from tunefork._models.fast.savings import Savings
from tunefork._models.memory.footprint import whole_expert_bytes
from tunefork._models.nf4 import dequantising_to_fp32
from tunefork._models.policy import Policy, nonzero_lora_b, ruled_out

# The largest relative gaps, in log-probabilities and in gradients, that rounding explains in a deep model.
TOLERANCES = {"fp32": (1e-4, 2e-3), "fp16": (5e-3, 5e-2), "bf16": (3e-2, 3e-1)}
_SHARED_PREFIX = 6
_GRADIENT_SAMPLE = 4096
# A multiple of no vector's length.
_CHECKED_VOCABULARY = 4099
# In fp16 the gradients of early layers would underflow, as they would in training without its loss scale.
_FP16_LOSS_SCALE = 256


@dataclass(frozen=True)
class _Outcome:
    logprobs: Tensor
    gradients: Tensor


@dataclass(frozen=True)
class ForwardPlan:
    """How a policy's forward pass runs."""

    paths: Mapping[FastPath, Choice[bool]]
    layout: ForestLayout
    fused_layer_count: Choice[int]
    # By name. An operator that is absent uses its reference kernel.
    kernels: Mapping[Operator, Choice[str]] = field(default_factory=dict)

    @property
    def why_not_flat(self) -> str | None:
        forest = self.paths[FastPath.FOREST]
        return None if forest.value and self.layout is ForestLayout.FLAT else forest.reason.rpartition("flat: ")[2]

    def kernel_targets(self, device: Device) -> dict[str, str]:
        """As `Device.kernels` has them."""
        chosen = ((operator, candidate_named(operator, choice.value)) for operator, choice in self.kernels.items())
        return {operator: each.target for operator, each in chosen if each != reference_of(operator, device)}

    def apply(self, policy: Policy) -> None:
        policy.patches.use([path for path, choice in self.paths.items() if choice.value], self.layout)
        if self.kernels:
            policy.device.kernels = self.kernel_targets(policy.device)

    @contextmanager
    def applied(self, policy: Policy) -> Iterator[None]:
        """For a check that builds on this plan."""
        with _restoring(policy):
            self.apply(policy)
            yield


class FastPathCheck:
    """Sends a few short sequences forward and backward through a policy, with and without its fast paths.

    All ranks make the same calls. The policy is afterwards as it was.
    """

    def __init__(self, policy: Policy, parallel: Parallel, text: np.ndarray, cache: CheckCache) -> None:
        """`text` is tokens of real data, from which the sequences are made."""
        self._policy, self._parallel, self._cache = policy, parallel, cache
        self._probe = make_probe(text, policy)

    def choose_paths(self, plain_only: bool) -> ForwardPlan:
        """Refuses a model whose own forward is unsound."""
        policy, ranks = self._policy, self._parallel.ranks
        self._cache.verdict("the plain forward", lambda: _refuse_if_unsound(policy, self._plain, self._probe))
        why_off = {
            path: "--plain was asked for" if plain_only else ranks.any_reason(ruled_out(policy, path))
            for path in FastPath
        }
        why_not = {
            layout: ranks.any_reason(why_not_layout(policy.backbone, layout, policy.device)) for layout in ForestLayout
        }
        layouts = [layout for layout in ForestLayout if not why_not[layout]]
        candidates, layout = [path for path in FastPath if not why_off[path]], layouts[0]
        # Usually all pass together. Otherwise they are added one at a time, to find the one at fault.
        if candidates and self._disagreement(candidates, layout):
            passed: list[FastPath] = []
            for path in candidates:
                if path is not FastPath.FOREST:
                    why_off[path] = self._disagreement([*passed, path], layout)
                elif FastPath.HEAD not in passed:
                    why_off[path] = "it needs the chunked head"
                else:
                    for layout in layouts:
                        why_off[path] = why_not[layout] = self._disagreement([*passed, path], layout)
                        if not why_off[path]:
                            break
                if not why_off[path]:
                    passed.append(path)

        agrees, fused = dict.fromkeys(FastPath, "it agrees with the plain forward"), Choice(0, "fused layers are off")
        with _restoring(policy):
            policy.patches.use([path for path in FastPath if not why_off[path]], layout)
            if policy.patches.folds:
                agrees[FastPath.FOREST] += f", folded. It cannot be flat: {why_not[ForestLayout.FLAT]}"
            if FastPath.LAYERS in policy.fast_paths:
                fused = Choice(len(policy.patches.whole_layers), _describe_fusion(policy))
                agrees[FastPath.LAYERS] += f". {fused.reason}"
        return ForwardPlan({path: Choice(not why, why or agrees[path]) for path, why in why_off.items()}, layout, fused)

    def why_not_kernel(self, operator: Operator, candidate: Candidate) -> str | None:
        """Checks a kernel against its formula at the model's widths. That runs in this process, and times nothing."""
        policy, ranks = self._policy, self._parallel.ranks

        def check() -> str | None:
            widths = widths_of(policy.language_model.config)
            widths = replace(widths, vocabulary=min(widths.vocabulary, _CHECKED_VOCABULARY))
            device = policy.device.with_kernels({operator: candidate.target})
            try:
                gaps = list(KernelTrial(operator, device, policy.precision, widths).gaps())
            except (RuntimeError, ValueError) as error:
                return f"{FAILS_HERE}: {first_line(error)}"
            return _first_excess((what, gap, LIMITS[policy.precision.name]) for what, gap in gaps)

        # Never remembered: another rank's host may lack the instructions, and the cache may have lost a build.
        lacking = ranks.any_reason(candidate.why_not(policy.device, policy.precision.name) or candidate.why_not_built())
        return lacking or self._cache.verdict(candidate.target, lambda: ranks.any_reason(check()))

    def failing_kernels(self, plan: ForwardPlan, targets: Mapping[str, str]) -> dict[str, str]:
        """By operator, why the model does not pass on the `plan`'s paths with that kernel."""
        paths = [path for path, choice in plan.paths.items() if choice.value]
        if not targets or not self._disagreement(paths, plan.layout, targets):
            return {}
        alone = {name: self._disagreement(paths, plan.layout, {name: target}) for name, target in targets.items()}
        return {name: reason for name, reason in alone.items() if reason}

    @cached_property
    def _plain(self) -> _Outcome:
        policy = self._policy
        with _restoring(policy), nonzero_lora_b(policy):
            policy.patches.use([])
            with _sparing_memory(policy):
                return _run(policy, self._probe)

    def _disagreement(
        self, paths: Sequence[FastPath], layout: ForestLayout, kernels: Mapping[str, str] | None = None
    ) -> str | None:
        policy, parallel = self._policy, self._parallel
        kernels = dict(policy.device.kernels if kernels is None else kernels)

        def check() -> str | None:
            plain = self._plain
            with _restoring(policy), nonzero_lora_b(policy):
                policy.patches.use(paths, layout)
                policy.device.kernels = kernels
                with _sparing_memory(policy):
                    return parallel.ranks.any_reason(_disagreement(policy, self._probe, plain, parallel.recover))

        return self._cache.verdict([paths, layout, kernels], check)


@contextmanager
def _restoring(policy: Policy) -> Iterator[None]:
    paths, layout, kernels = policy.fast_paths, policy.patches.layout, policy.device.kernels
    try:
        yield
    finally:
        policy.patches.use(paths, layout)
        policy.device.kernels = kernels


def _sparing_memory(policy: Policy) -> AbstractContextManager[None]:
    """Recomputes where the backward pass would otherwise keep a whole copy of every expert."""
    return policy.patches.saving_memory(Savings(recompute=True)) if whole_expert_bytes(policy) else nullcontext()


def _describe_fusion(policy: Policy) -> str:
    whole, total = len(policy.patches.whole_layers), len(policy.layers)
    others = "" if whole == total else f"; in the others, {policy.patches.fused.parts_in_words}"
    return f"{whole} of {total} layers are fused whole{others}"


def make_probe(text: np.ndarray, policy: Policy) -> list[TokenSequence]:
    """Two sequences that share a prefix, and one apart. Where there are images, the last two have one."""
    ids = np.resize(text, 40).astype(np.int32)
    image = policy.vision.processor.probe[1] if policy.vision else ids[:0]
    branch = np.concatenate([ids[:_SHARED_PREFIX], image, ids[20:32]])
    apart = np.concatenate([ids[27:29], image, ids[29:]])
    sequences = ids[:18], branch, apart
    if policy.reads_whole_sequences:
        return [TokenSequence(each, np.arange(len(each)) == len(each) - 1) for each in sequences]
    return [TokenSequence(each, (np.arange(len(each)) > 0) & (each >= 0)) for each in sequences]


def _run(policy: Policy, probe: list[TokenSequence]) -> _Outcome:
    scale = (_FP16_LOSS_SCALE if policy.precision.name == "fp16" else 1) / sum(each.target_count for each in probe)
    try:
        # As in training: under FSDP, several passes in one graph would keep every layer's whole gradient alive.
        logprobs = []
        for together in [probe] if FastPath.FOREST in policy.fast_paths else [[sequence] for sequence in probe]:
            logprobs.append(policy(together))
            if logprobs[-1].requires_grad:
                (_weighted(logprobs[-1], policy).sum() * scale).backward()
        gradients = [_sample_of_gradient(weight) for weight in policy.trainable().values()]
        return _Outcome(torch.cat(logprobs).detach().cpu(), torch.cat(gradients or [torch.zeros(1)]).cpu())
    finally:
        policy.zero_grad()


def _weighted(outputs: Tensor, policy: Policy) -> Tensor:
    """After a layer norm, the plain sum of an embedding may be constant, and have no gradient to compare."""
    if not policy.reads_whole_sequences or outputs.ndim == 1:
        return outputs
    return outputs * torch.arange(outputs.shape[1], device=outputs.device).float().cos()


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
        return f"{FAILS_HERE}: {first_line(error)}"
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
    if policy.reads_whole_sequences:
        return
    first, second, _ = plain.logprobs.split([sequence.target_count for sequence in probe])
    if relative_gap(first[: _SHARED_PREFIX - 1], second[: _SHARED_PREFIX - 1]) > TOLERANCES[policy.precision.name][0]:
        raise RefusedError(
            "This model's predictions change with later tokens, so it would learn to copy its targets. "
            "Use a causal language model."
        )


_LAYER_LIMIT = 5e-3
_ROWS = 48


def exact_disagreement(policy: Policy, probe: Sequence[TokenSequence]) -> str | None:
    """The finer check in half precision, where a deep model's rounding would hide a wrong gradient.

    The kernels of the paths that are on are checked alone, in the run's dtype, and the fused layers one at a time, in
    fp32.
    """
    gaps = [(what, gap, LIMITS[policy.precision.name]) for what, gap in _kernel_gaps(policy)]
    if FastPath.LAYERS in policy.fast_paths:
        gaps += [(what, gap, _LAYER_LIMIT) for what, gap in layer_gaps(policy, probe)]
    return _first_excess(gaps)


def _first_excess(gaps: Iterable[tuple[str, float, float]]) -> str | None:
    excesses = (each for each in gaps if not each[1] <= each[2])
    return next((f"{what} is off by {gap:.1e}, over the limit of {limit:.0e}" for what, gap, limit in excesses), None)


def _kernel_gaps(policy: Policy) -> Iterator[tuple[str, float]]:
    operators = [Operator.HEAD] if FastPath.HEAD in policy.fast_paths else []
    operators += [Operator.ATTENTION] if policy.patches.uses_forest_attention else []
    operators += [Operator.NORM, Operator.ROTARY, Operator.GATE] if FastPath.LAYERS in policy.fast_paths else []
    for operator in operators:
        yield from KernelTrial(operator, policy.device, policy.precision, Widths()).gaps(_ROWS)


def layer_gaps(policy: Policy, probe: Sequence[TokenSequence]) -> list[tuple[str, float]]:
    """Of the first layer of each kind, on what a pass gives it. Inside that pass, FSDP has gathered its weights."""
    unchecked: dict[Hashable, nn.Module] = {}
    for layer in policy.layers:
        unchecked.setdefault((type(layer), *(weight.shape for weight in layer.parameters())), layer)
    layers = set(unchecked.values())
    gaps: list[tuple[str, float]] = []

    def check(layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if layer in layers:
            layers.remove(layer)
            inputs = arguments, {name: each for name, each in keywords.items() if name != WANTED_NODES}
            gaps.extend(_gaps_in_fp32(policy, layer, *tree_map(_upcast, inputs)))

    hooks = [layer.register_forward_pre_hook(check, with_kwargs=True) for layer in layers]
    try:
        with torch.no_grad():
            policy(probe[:2])
    finally:
        for hook in hooks:
            hook.remove()
    return gaps


def _gaps_in_fp32(
    policy: Policy, layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Iterator[tuple[str, float]]:
    # Given a plain tensor, peft's forward for experts would turn that weight into a buffer for good.
    weights = {name: nn.Parameter(_upcast(each), each.requires_grad) for name, each in layer.named_parameters()}
    trained = {name: each for name, each in weights.items() if each.requires_grad}
    hidden = (arguments[0] if arguments else keywords["hidden_states"]).requires_grad_()
    incoming = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden.device)

    def forward_backward() -> Sequence[Tensor]:
        output = layer.forward(*arguments, **keywords)
        # Without the residual, which would dilute a fault.
        update = (output if isinstance(output, Tensor) else output[0]) - hidden
        sources = [hidden, *trained.values()]
        return update.detach(), *torch.autograd.grad(update, sources, incoming, materialize_grads=True)

    results = []
    for is_fused in (True, False):
        no_autocast = torch.autocast(hidden.device.type, enabled=False)
        with policy.patches.in_fp32(is_fused), dequantising_to_fp32(layer), torch.enable_grad(), no_autocast:
            upcast: dict[str, Tensor] = {f"layer.{name}": each for name, each in weights.items()}
            results.append(functional_call(_Holder(layer), upcast, (forward_backward,)))
    # Some gradients are zero but for rounding, as that of a bias which softmax cancels.
    least = 1e-3 * max(float(each.norm()) for each in results[1][1:])
    names = ["the result", "the gradient of the input", *(f"the gradient of {name}" for name in trained)]
    for name, fused, plain in zip(names, *results, strict=True):
        yield f"in one layer in fp32, {name}", relative_gap(fused, plain, 1e-20 if name == names[0] else least)


class _Holder(nn.Module):
    """Lets `functional_call` swap a layer's weights without calling the layer, whose hooks are FSDP's."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def _upcast(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().float() if value.is_floating_point() else value.detach()
