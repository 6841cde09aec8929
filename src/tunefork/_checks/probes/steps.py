"""Probes of a whole training step, and finding the module at which a device first departs from the CPU."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from tunefork._checks.cache import CheckCache
from tunefork._checks.configs import step_config
from tunefork._checks.fast_paths import FastPathCheck
from tunefork._checks.probes.trial import DisagreementError, SkipError, Trial, on_host
from tunefork._checks.supervisor import Subject
from tunefork._config import TrainSettings
from tunefork._core.errors import RefusedError, first_line
from tunefork._core.private_api import set_attention_implementation
from tunefork._core.sequences import TokenSequence
from tunefork._devices import Capability, Cpu, Device, Precision
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import ALONE
from tunefork._kernels.trials import relative_gap
from tunefork._models.adapters.lora import lora_config, with_lora
from tunefork._models.fast.attention import ForestLayout
from tunefork._models.fast.patches import FastPath
from tunefork._models.loading import own_attention
from tunefork._models.moving import move_to
from tunefork._models.policy import Policy
from tunefork._training.optimizer import Optimizer

_OUTSIDE = "the head and the loss"


class Point(NamedTuple):
    """A tensor that crosses a module's border."""

    # The module whose code computed it. An input, or an output's gradient, is the work of the caller.
    maker: str
    what: str
    is_gradient: bool
    visit: int


class Recording:
    """Host copies of what enters and leaves each module, in the order of computation: forward, then backward."""

    def __init__(self) -> None:
        self.tensors: dict[Point, Tensor] = {}
        self._callers = [_OUTSIDE]
        self._called: set[str] = set()
        self._visits: Counter[str] = Counter()

    @contextmanager
    def of(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if name:
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            for name, weight in model.named_parameters():
                if weight.requires_grad:
                    hooks.enter_context(weight.register_hook(partial(self._keep_weights_gradient, name)))
            yield

    def first_departure(self, expected: "Recording", limit: float, gradient_limit: float) -> Point | None:
        for point, found in self.tensors.items():
            theirs = expected.tensors.get(point)
            # A gradient that should be zero is only rounding, and has no relative gap.
            if theirs is None or theirs.shape != found.shape or not theirs.abs().max() > 1e-7:
                continue
            if not relative_gap(found, theirs) <= (gradient_limit if point.is_gradient else limit):
                return point
        return None

    def _keep_weights_gradient(self, name: str, gradient: Tensor) -> None:
        # A fused layer reads its parts' weights without calling them.
        maker = max((each for each in self._called if name.startswith(f"{each}.")), key=len, default=_OUTSIDE)
        self._keeper(maker, f"the gradient of {name}", is_gradient=True)(gradient)

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch = partial(self._watch, what=f"the input of {name}", maker=self._callers[-1], gradient_maker=name)
        self._callers.append(name)
        self._called.add(name)
        if args:
            return (watch(args[0]), *args[1:]), kwargs
        return args, {key: watch(value) if key == "hidden_states" else value for key, value in kwargs.items()}

    def _leave(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        self._callers.pop()
        watch = partial(self._watch, what=f"the output of {name}", maker=name, gradient_maker=self._callers[-1])
        return (watch(output[0]), *output[1:]) if type(output) is tuple else watch(output)

    def _watch(self, value: Any, what: str, maker: str, gradient_maker: str) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        self._keeper(maker, what, is_gradient=False)(value)
        if value.requires_grad:
            # A view has a gradient of its own: the share that crosses this border, at the moment when it does.
            value = value.view_as(value)
            value.register_hook(self._keeper(gradient_maker, f"the gradient at {what}", is_gradient=True))
        return value

    def _keeper(self, maker: str, what: str, is_gradient: bool) -> Callable[[Tensor], None]:
        self._visits[what] += 1
        point = Point(maker, what, is_gradient, self._visits[what])

        def keep(tensor: Tensor | None) -> None:
            if tensor is not None:
                self.tensors[point] = on_host(tensor).clone()

        return keep


class _Limits(NamedTuple):
    forward: float
    gradient: float


_LIMITS = {"fp32": _Limits(1e-4, 5e-4), "fp16": _Limits(5e-3, 2e-2), "bf16": _Limits(4e-2, 1e-1)}
_UPDATE_LIMIT = 1e-3
_LR = 1e-2
_FP32 = Precision("fp32")
# Copies of the fp32 weights that the host holds at most, when it is also the device.
_COPIES_WITH_LORA, _COPIES_IN_FULL = 4, 10


@dataclass(frozen=True)
class _Reference:
    """The model on the host, and its plain step in fp32."""

    model: Any
    sequences: list[TokenSequence]
    # Those that the architecture can take.
    fast_paths: list[FastPath]
    layout: ForestLayout
    logprobs: Tensor
    gradients: dict[str, Tensor]


def check_step(trial: Trial, lora: bool, fast: bool) -> None:
    widths = trial.widths
    trial.need_speed_for(64 * widths.hidden * (widths.vocabulary + 3 * widths.intermediate))
    reference = _reference(trial.subject, lora)
    paths = reference.fast_paths if fast else []
    if trial.device.lacks(Capability.SDPA):
        paths = [path for path in paths if path is not FastPath.FOREST]
    policy = _policy(reference.model, trial.device, trial.precision, paths, reference.layout)
    optimizer = Optimizer(policy.trainable(), _settings(plain=not fast), trial.device, trial.precision)
    for scale in optimizer.loss_scales():
        logprobs = _backpropagate(policy, reference.sequences, scale)
        if math.isfinite(norm := math.sqrt(optimizer.squared_gradient_norm()) / scale):
            break
    try:
        _check_pass(trial, reference, policy, logprobs, scale)
    except DisagreementError as error:
        raise _locate(error, reference, policy, scale) from None
    _check_update(trial, reference, policy, optimizer, norm, scale)


def _check_pass(trial: Trial, reference: _Reference, policy: Policy, logprobs: Tensor, scale: float) -> None:
    limits = _LIMITS[trial.precision.name]
    trial.judge("the loss of each token", relative_gap(logprobs, reference.logprobs), limits.forward)
    # Some gradients are zero but for rounding, as that of a key's bias. They are measured against a typical one.
    least_norm = float(np.median([float(gradient.norm()) for gradient in reference.gradients.values()])) / 10
    weights = policy.trainable()
    for name, expected in reversed(reference.gradients.items()):
        gradient = weights[name].grad
        found = torch.zeros_like(expected) if gradient is None else on_host(gradient) / scale
        trial.judge(f"the gradient of {name}", relative_gap(found, expected, least_norm), limits.gradient)


def _check_update(
    trial: Trial, reference: _Reference, policy: Policy, optimizer: Optimizer, norm: float, scale: float
) -> None:
    """The CPU's AdamW gets the device's gradients: with its own, Adam would turn their rounding into a full step."""
    weights = policy.trainable()
    gradients = {name: on_host(weight.grad).clone() for name, weight in weights.items() if weight.grad is not None}
    _update(optimizer, norm, scale)
    for name, gradient in gradients.items():
        first = reference.model.get_parameter(name).detach()
        on_cpu = nn.Parameter(first.clone())
        on_cpu.grad = gradient
        _update(Optimizer({name: on_cpu}, _settings(plain=True), Cpu(), _FP32), norm, scale)
        gap = relative_gap(on_host(weights[name]) - first, on_cpu.detach() - first, least_norm=_LR)
        trial.judge(f"AdamW's update of {name}", gap, _UPDATE_LIMIT)


def _update(optimizer: Optimizer, norm: float, scale: float) -> None:
    optimizer.unscale_and_clip(norm, scale)
    optimizer.step(_LR, scale)


def _locate(error: DisagreementError, reference: _Reference, policy: Policy, scale: float) -> DisagreementError:
    """Run the pass again, here and on the CPU by the same paths, and watch every module."""
    found, expected = Recording(), Recording()
    for recording, each in (
        (found, policy),
        (expected, _policy(reference.model, Cpu(), _FP32, policy.fast_paths, reference.layout)),
    ):
        with recording.of(each.language_model):
            _backpropagate(each, reference.sequences, scale)
    point = found.first_departure(expected, *_LIMITS[policy.precision.name])
    if point is None:
        return error
    direction = "backward" if point.is_gradient else "forward"
    return DisagreementError(f"the {direction} pass departs in {point.maker}, at {point.what}; {error}", point.maker)


def _policy(
    model: Any, device: Device, precision: Precision, paths: Any, layout: ForestLayout = ForestLayout.FLAT
) -> Policy:
    """A copy of the host's model, made ready as a run would."""
    model = deepcopy(model)
    for weight in model.parameters():
        if not weight.requires_grad:
            weight.data = weight.data.to(precision.dtype)
    if attention := own_attention(model.config, device):
        set_attention_implementation(model, attention)
    move_to(model, device)
    policy = Policy(model, device, precision)
    policy.patches.use(paths, layout)
    # Each run of the forest gets an attention call of its own, so that both the flag and a mask are used.
    policy.attention_span = 0
    return policy


def _backpropagate(policy: Policy, sequences: list[TokenSequence], scale: float) -> Tensor:
    policy.zero_grad()
    logprobs = policy(sequences)
    (logprobs.mean() * -scale).backward()
    return on_host(logprobs)


@lru_cache(maxsize=1)
def _reference(subject: Subject, lora: bool) -> _Reference:
    _reference.cache_clear()  # Frees the last one before the next is built.
    ids = np.random.default_rng(0).integers(subject.widths.vocabulary, size=56, dtype=np.int32)
    ids[5] = subject.widths.vocabulary - 1
    # A sequence, a short branch of it, and one apart.
    texts = (ids[:30], np.concatenate([ids[:18], ids[30:40]]), ids[40:])
    sequences = [TokenSequence(text, np.arange(len(text)) > 0) for text in texts]
    try:
        model = _random_model(subject, lora)
        policy = _policy(model, Cpu(), _FP32, [])
        paths, layout = list(FastPath), policy.patches.layout
        if subject.model:
            plan = FastPathCheck(policy, Parallel(policy, ALONE), ids, CheckCache(None)).choose_paths(plain_only=False)
            paths, layout = [path for path, choice in plan.paths.items() if choice.value], plan.layout
        set_attention_implementation(policy.model, "eager")
        logprobs = _backpropagate(policy, sequences, 1.0)
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, ImportError, RefusedError) as error:
        if subject.model is None or Cpu().is_out_of_memory(error):
            raise
        raise SkipError(f"cut down, this model does not run even on the CPU: {first_line(error)}") from None
    gradients = {name: weight.grad for name, weight in policy.trainable().items() if weight.grad is not None}
    return _Reference(model, sequences, paths, layout, logprobs, gradients)


def _random_model(subject: Subject, lora: bool) -> Any:
    def build() -> Any:
        trust = subject.trust_remote_code
        return AutoModelForCausalLM.from_config(step_config(subject), dtype=torch.float32, trust_remote_code=trust)

    # The host would not raise an error, but swap or end a process.
    with torch.device("meta"):
        needed = 4 * build().num_parameters() * (_COPIES_WITH_LORA if lora else _COPIES_IN_FULL)
    if needed > Cpu().free_memory():
        raise SkipError(f"at these widths the step needs about {needed / 2**30:.0f} GiB of host memory")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = build()
        if lora:
            model = with_lora(model, lora_config(model, _settings(plain=True)), Cpu(), seed=0)
        for name, weight in model.named_parameters():
            # Norms of one, and biases or a LoRA B of zero, would hide a fault in their use.
            if weight.ndim == 1 or ".lora_B." in name:
                weight += torch.randn_like(weight) * 0.1
            # Every precision can hold these weights, so that one reference serves all.
            weight.copy_(weight.bfloat16())
    return model.eval()


def _settings(plain: bool) -> TrainSettings:
    """A run's defaults, but for what these steps need. They read no model and no data."""
    return TrainSettings.model_construct(plain=plain, weight_decay=0.1)
