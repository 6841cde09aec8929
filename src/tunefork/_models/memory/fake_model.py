"""Running a model on fake tensors, and counting the bytes that its operators would hold."""

import copy
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from tunefork._core.errors import first_line
from tunefork._core.private_api import GROUPED_MM, READ_SCALAR, FakeTensorMode, TorchDispatchMode, tree_leaves
from tunefork._core.sequences import TokenSequence
from tunefork._devices import Capability, Device, Precision
from tunefork._models.fast.attention import ForestLayout, UnsupportedAttentionError, why_not_layout
from tunefork._models.fast.patches import FastPath
from tunefork._models.fast.savings import TO_HOST, Savings
from tunefork._models.memory.footprint import MicroBatchBytes, ModelSize
from tunefork._models.moving import replace_buffers, replace_weights
from tunefork._models.policy import Policy, ruled_out
from tunefork._models.structure import backbone_of

# A few layers take a few thousand. Far more come from a Python loop over tokens, which would take minutes.
_MAX_OPERATORS = 30_000


class LiveBytes(TorchDispatchMode):
    """Follows each storage that an operator makes, until it is freed. Those that were there before do not count."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self._peak = 0
        self._operators = 0

    def take_peak(self) -> int:
        """The most that was held since the last call."""
        peak, self._peak = self._peak, self.now
        return peak

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.prim.device.default:
            return operator(*args)
        self._operators += 1
        if self._operators > _MAX_OPERATORS:
            raise RuntimeError(f"a few of its layers take over {_MAX_OPERATORS:,} operators")
        result = _apply(operator, args, kwargs or {})
        given = _storages((args, kwargs))
        for identity, storage in _storages(result).items():
            if identity not in given and operator is not TO_HOST:
                self.now += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self._peak = max(self._peak, self.now)
        return result

    def _release(self, size: int) -> None:
        self.now -= size


def _apply(operator: Any, args: Any, kwargs: Any) -> Any:
    if operator is READ_SCALAR:
        # Fake tensors have no values. Models read one to pick between equal sizes, such as two rotary tables.
        return False if args[0].dtype == torch.bool else 0
    if operator is GROUPED_MM:
        # The experts' product runs in any dtype, but torch's rule for its shape takes only bf16.
        left, right, *others = args
        return operator(left.bfloat16(), right.bfloat16(), *others, **kwargs).to(left.dtype)
    return operator(*args, **kwargs)


def _storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    return {id(storage): storage for storage in storages}


class UntraceableError(Exception):
    """The model's pass cannot be followed without values."""


class FakeModel:
    """Takes over a model on the meta device. Of layers that are alike, up to three stand for all."""

    def __init__(self, model: Any, device: Device, plain: bool, policy_of: Callable[..., Policy] = Policy) -> None:
        self._policy_of = policy_of
        self.model = model
        self._device = _on_host(device)
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._latest = policy = policy_of(model, self._device, Precision("fp32"))
        self.size = ModelSize.of(policy)
        self._stack = _decoder_stack(policy.language_model)
        self._left_out = _shorten(self._stack)
        self.fast_paths = set() if plain else _likely_fast_paths(policy)
        for layout in ForestLayout:
            self._layout = layout
            if not why_not_layout(policy.backbone, layout, self._device) and self._takes_layout():
                break

    def policy(self, precision: Precision, casts_all: bool = False) -> Policy:
        """With `casts_all`, weights that train are in the precision's dtype too, as FSDP hands them to a layer."""
        with self._mode:
            _make_fake(self.model, precision.dtype, precision.dtype if casts_all else torch.float32)
        # One model serves every policy.
        self._latest.patches.set_gradient_checkpointing(False)
        self._latest.patches.use([])
        self._latest = policy = self._policy_of(self.model, self._device, precision)
        policy.patches.use(self.fast_paths, self._layout)
        return policy

    def trace_memory(self, policy: Policy, sequences: Sequence[TokenSequence], savings: Savings) -> MicroBatchBytes:
        policy.patches.save_memory(savings)
        live = LiveBytes()
        growth: dict[Hashable, int] = {}
        peaks: list[int] = []
        before = 0

        def leave(layer: nn.Module, arguments: Any, output: Any) -> None:
            nonlocal before
            if layer is not self._stack[-1]:
                growth[_kind(layer)], before = live.now - before, live.now
            hidden = output if isinstance(output, Tensor) else output[0]
            if hidden.requires_grad:
                hidden.register_hook(lambda _: peaks.append(live.take_peak()))

        hooks = [layer.register_forward_hook(leave) for layer in self._stack]
        hooks += [weight.register_post_accumulate_grad_hook(_drop_gradient) for weight in policy.trainable().values()]
        try:
            with _without_values(), self._mode, live:
                loss = policy(sequences).sum()
                kept = live.now
                loss.backward()
        finally:
            for hook in hooks:
                hook.remove()
        peaks.append(live.take_peak())
        others = sum(count * growth[kind] for kind, count in self._left_out.items())
        return MicroBatchBytes(kept + others, peaks[0] + others, max(peaks[1:-1] or peaks[-1:]) + others, peaks[-1])

    def trace_peak(self, policy: Policy, work: Callable[[], object]) -> int:
        """The most that `work` holds at once. It must keep nothing from one layer to the next, as most are left out."""
        policy.patches.set_gradient_checkpointing(False)
        live = LiveBytes()
        with _without_values(), self._mode, live, torch.no_grad():
            work()
        return live.take_peak()

    @contextmanager
    def without_fast_paths(self, policy: Policy) -> Iterator[None]:
        policy.patches.use([])
        try:
            yield
        finally:
            policy.patches.use(self.fast_paths, self._layout)

    def _takes_layout(self) -> bool:
        """Only a micro-batch shows which arguments the model gives its attention."""
        policy = self.policy(Precision("bf16"))
        try:
            with _without_values(), self._mode, LiveBytes(), torch.no_grad():
                policy([TokenSequence(np.arange(2, dtype=np.int32), np.arange(2) > 0)])
        except UnsupportedAttentionError:
            return False
        except UntraceableError:
            pass  # That says nothing against the layout, and a trace reports it.
        return True


@contextmanager
def _without_values() -> Iterator[None]:
    # torch logs a traceback for each operator that fails on fake tensors, and then raises it as well.
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise UntraceableError(first_line(error)) from error
    finally:
        logger.disabled = was_disabled


def _on_host(device: Device) -> Device:
    """The device's habits, with the CPU's operators: `meta` has neither autocast nor fused attention."""
    for capability in (Capability.SDPA, Capability.CAUSAL_FLAG, Capability.FUSED_ATTENTION):
        device.lacks(capability)  # The answer is remembered, so the copy gives the real device's.
    stand_in = copy.copy(device)
    stand_in.type, stand_in.torch = "cpu", torch.device("cpu")
    return stand_in


def _likely_fast_paths(policy: Policy) -> set[FastPath]:
    """Those that the start-up check will try. Whether they agree with the plain forward needs the weights."""
    return {path for path in FastPath if not ruled_out(policy, path)}


def _decoder_stack(model: Any) -> nn.ModuleList:
    lists = [module for module in backbone_of(model).modules() if isinstance(module, nn.ModuleList)]
    stacks = [each for each in lists if all(isinstance(layer, GradientCheckpointingLayer) for layer in each)]
    return max(stacks, key=len, default=nn.ModuleList())


def _kind(layer: nn.Module) -> Hashable:
    # Sorted, since peft's own forward registers the experts' weights again, in another order.
    return tuple(sorted(weight.shape for weight in layer.parameters()))


def _shorten(stack: nn.ModuleList) -> Counter[Hashable]:
    """Removes the layers whose kind has been seen, and counts them.

    Neither end is a sample: the first layer makes the masks, and the last works on the targets only.
    """
    kinds = [_kind(layer) for layer in stack]
    length = max((kinds.index(kind, 1) for kind in kinds[1:]), default=0) + 2
    del stack[length:]
    return Counter(kinds[length:])


def _make_fake(model: nn.Module, frozen: torch.dtype, trainable: torch.dtype) -> None:
    replace_weights(
        model, lambda weight: torch.empty(weight.shape, dtype=trainable if weight.requires_grad else frozen)
    )
    replace_buffers(model, lambda buffer: torch.empty(buffer.shape, dtype=buffer.dtype))


def _drop_gradient(weight: Tensor) -> None:
    weight.grad = None
