"""Running a model on fake tensors, and counting the bytes that its operators would hold."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from tunefork._core.errors import first_line
from tunefork._core.private_api import FakeTensorMode
from tunefork._core.sequences import TokenSequence
from tunefork._devices import Capability, Device, Precision
from tunefork._distributed.mesh import Mesh
from tunefork._models.fast.attention import ForestLayout, UnsupportedAttentionError, why_not_layout
from tunefork._models.fast.patches import FastPath
from tunefork._models.fast.savings import Savings
from tunefork._models.memory.fake_mesh import sharded_over
from tunefork._models.memory.footprint import MicroBatchBytes, ModelSize, Traffic
from tunefork._models.memory.live_bytes import LiveBytes
from tunefork._models.moving import replace_buffers, replace_weights
from tunefork._models.policy import Policy, ruled_out
from tunefork._models.structure import backbone_of


class UntraceableError(Exception):
    """The model's pass cannot be followed without values."""


class FakeModel:
    """Takes over a model on the meta device. Of layers that are alike, up to three stand for all."""

    def __init__(self, model: Any, device: Device, plain: bool, policy_of: Callable[..., Policy] = Policy) -> None:
        self._policy_of = policy_of
        self.model = model
        self._device = _on_host(device)
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._left_out = _shorten(_decoder_stack(model))
        # Sharding cannot be undone, so each mesh gets a copy. NF4's layers must still share the device.
        self._copy = partial(_copy_of, _copy_of(model, device), device)
        self._latest = policy = policy_of(model, self._device, Precision("fp32"))
        self.size = self.size_of(policy)
        self.fast_paths = set() if plain else _likely_fast_paths(policy)
        for layout in ForestLayout:
            self._layout = layout
            if not why_not_layout(policy.backbone, layout, self._device) and self._takes_layout():
                break

    def size_of(self, policy: Policy) -> ModelSize:
        """With the layers that are left out."""
        stack = _decoder_stack(policy.language_model)
        return ModelSize.of(policy, [stack[index] for index in self._left_out.elements()])

    def layer_bytes(self, policy: Policy) -> int:
        """Of all layers, as FSDP gathers them."""
        stack, size = _decoder_stack(policy.language_model), policy.precision.dtype.itemsize
        layers = *stack, *(stack[index] for index in self._left_out.elements())
        weights = (weight for layer in layers for weight in layer.parameters())
        return sum(each.numel() * (size if each.is_floating_point() else each.itemsize) for each in weights)

    def outline(self) -> Policy:
        """On the meta device, to look at or to change."""
        return self._policy_of(self._copy(), self._device, Precision("fp32"))

    @contextmanager
    def on_mesh(self, mesh: Mesh, precision: Precision, reduce_dtype: torch.dtype) -> Iterator[Policy]:
        if not mesh.is_sharded:
            yield self._whole_policy(precision)
            return
        model = self._copy()
        with self._mode:
            _make_fake(model, precision.dtype)
        policy = self._policy_of(model, self._device, precision)
        with sharded_over(mesh, policy, reduce_dtype):
            policy.patches.use(self.fast_paths, self._layout)
            yield policy

    @property
    def is_flat(self) -> bool:
        return FastPath.FOREST in self.fast_paths and self._layout is ForestLayout.FLAT

    def _whole_policy(self, precision: Precision) -> Policy:
        with self._mode:
            _make_fake(self.model, precision.dtype)
        # One model serves every policy.
        self._latest.patches.save_memory(Savings())
        self._latest.patches.use([])
        self._latest = policy = self._policy_of(self.model, self._device, precision)
        policy.patches.use(self.fast_paths, self._layout)
        return policy

    def trace_memory(self, policy: Policy, sequences: Sequence[TokenSequence], savings: Savings) -> MicroBatchBytes:
        policy.patches.save_memory(savings)
        live, stack = LiveBytes(), _decoder_stack(policy.language_model)
        # As each layer's forward pass ends, and as its backward pass begins.
        sent_forward: list[Counter[Traffic]] = []
        sent_backward: dict[int, Counter[Traffic]] = {}
        peaks: list[int] = []

        def enter_backward(index: int, _: Tensor) -> None:
            peaks.append(live.take_peak())
            sent_backward[index] = live.sent.copy()

        def leave(layer: nn.Module, arguments: Any, output: Any) -> None:
            hidden = output if isinstance(output, Tensor) else output[0]
            if hidden.requires_grad:
                hidden.register_hook(partial(enter_backward, len(sent_forward)))
            sent_forward.append(live.sent.copy())

        hooks = [layer.register_forward_hook(leave) for layer in stack]
        hooks += [weight.register_post_accumulate_grad_hook(_drop_gradient) for weight in policy.trainable().values()]
        try:
            with _without_values(), self._mode, live.counting(), _noting_held(stack, live) as held:
                loss = policy(sequences).sum()
                kept = live.lasting
                loss.backward()
        finally:
            for hook in hooks:
                hook.remove()
        peaks.append(live.take_peak())
        others, sent = self._kept_by_left_out(held, stack), live.sent.copy()
        for index in self._stand_ins(len(held), stack):
            forward, backward = sent_forward[index] - sent_forward[index - 1], Counter[Traffic]()
            if index in sent_backward:
                backward = sent_backward.get(index - 1, live.sent) - sent_backward[index]
                # What is gathered in a layer's backward pass is another layer.
                backward[Traffic.WEIGHTS] = forward[Traffic.WEIGHTS]
            sent += forward + backward
        in_layers = max(peaks[1:-1] or peaks[-1:])
        # Under FSDP the second layer holds more than the first, which has none to gather ahead.
        in_first_layers = max(peaks[-2:]) if live.sent[Traffic.WEIGHTS] and len(peaks) > 2 else peaks[-1]
        return MicroBatchBytes(kept + others, peaks[0] + others, in_layers + others, in_first_layers, sent)

    def trace_kept(self, policy: Policy, sequence: TokenSequence, savings: Savings) -> int:
        """`MicroBatchBytes.kept` alone, which takes no backward pass."""
        policy.patches.save_memory(savings)
        live, stack = LiveBytes(), _decoder_stack(policy.language_model)
        with _without_values(), self._mode, live.counting(), _noting_held(stack, live) as held:
            _holds_the_graph = policy([sequence])
        return live.lasting + self._kept_by_left_out(held, stack)

    def _stand_ins(self, calls: int, stack: nn.ModuleList) -> list[int]:
        """Among the calls to layers, one for each that is left out. Without the forest, the stack runs repeatedly."""
        return [index for sample in self._left_out.elements() for index in range(sample, calls, len(stack))]

    def _kept_by_left_out(self, held: Sequence[int], stack: nn.ModuleList) -> int:
        return sum(held[index + 1] - held[index] for index in self._stand_ins(len(held), stack))

    def trace_peak(self, policy: Policy, work: Callable[[], object], savings: Savings) -> int:
        """The most that `work` holds at once. It must keep nothing from one layer to the next, as most are left out."""
        policy.patches.save_memory(Savings(tile_mlps=savings.tile_mlps))
        live = LiveBytes()
        with _without_values(), self._mode, live.counting(), torch.no_grad():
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
        policy = self._whole_policy(Precision("bf16"))
        try:
            with _without_values(), self._mode, LiveBytes(), torch.no_grad():
                policy([TokenSequence(np.arange(2, dtype=np.int32), np.arange(2) > 0)])
        except UnsupportedAttentionError:
            return False
        except UntraceableError:
            pass  # That says nothing against the layout, and a trace reports it.
        return True


@contextmanager
def _noting_held(stack: nn.ModuleList, live: LiveBytes) -> Iterator[list[int]]:
    """Before each call to a layer. By then the input of the one before is gone, unless it is kept."""
    held: list[int] = []
    hooks = [layer.register_forward_pre_hook(lambda *_: held.append(live.lasting), prepend=True) for layer in stack]
    try:
        yield held
    finally:
        for hook in hooks:
            hook.remove()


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


def _shorten(stack: nn.ModuleList) -> Counter[int]:
    """Removes the layers whose kind has been seen, and counts them by the index of the layer that stands for them.

    Neither end is a sample: the first layer makes the masks, and the last works on the targets only.
    """
    kinds = [_kind(layer) for layer in stack]
    length = max((kinds.index(kind, 1) for kind in kinds[1:]), default=0) + 2
    del stack[length:]
    samples = {kind: index for index, kind in enumerate(kinds[: length - 1])}
    return Counter(samples[kind] for kind in kinds[length:])


def _copy_of(model: Any, device: Device) -> Any:
    return copy.deepcopy(model, {id(device): device})


def _make_fake(model: nn.Module, frozen: torch.dtype) -> None:
    replace_weights(
        model, lambda weight: torch.empty(weight.shape, dtype=torch.float32 if weight.requires_grad else frozen)
    )
    replace_buffers(model, lambda buffer: torch.empty(buffer.shape, dtype=buffer.dtype))


def _drop_gradient(weight: Tensor) -> None:
    weight.grad = None
