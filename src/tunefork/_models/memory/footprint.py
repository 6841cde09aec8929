"""The memory of one rank at the fullest moment of a step, of loading and of sampling."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field, replace
from enum import StrEnum
from typing import Any

from torch import Tensor, nn

from tunefork._config import TrainSettings
from tunefork._devices import Capability, Device, Precision
from tunefork._models.fast.patches import FastPath
from tunefork._models.nf4 import nf4_weights
from tunefork._models.policy import Policy
from tunefork._models.structure import is_experts, outermost_experts

_FP32 = 4


class Traffic(StrEnum):
    """What a rank sends."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    # Between the replicas, once in a step.
    SUMS = "sums"
    # Under context and expert parallelism.
    ACTIVATIONS = "activations"
    # To no rank: these wait in host memory for the backward pass.
    OFFLOADED = "offloaded"


def whole_expert_bytes(policy: Policy) -> int:
    """Of the experts' weights that a forward pass forms and keeps, on the fast paths that are on.

    Without fused layers, peft adds `BA` to each adapted stack, and a quantised stack is unpacked whole.
    """
    if FastPath.LAYERS in policy.fast_paths:
        return 0
    count = 0
    for outer, experts in (pair for layer in policy.layers for pair in outermost_experts(layer)):
        count += sum(math.prod(packed.shape) for packed in nf4_weights(experts))
        if not is_experts(outer):
            count += sum(weight.numel() for weight in experts.parameters(recurse=False))
    return count * policy.precision.dtype.itemsize


@dataclass(frozen=True)
class Weights:
    """Counts of numbers, not of bytes."""

    frozen: int
    trainable: int

    @classmethod
    def of(cls, weights: Sequence[Tensor], count: Callable[[Tensor], int] = Tensor.numel) -> "Weights":
        weights = [weight for weight in weights if weight.is_floating_point()]  # FSDP holds NF4 codes as weights.
        trainable = sum(count(weight) for weight in weights if weight.requires_grad)
        return cls(sum(map(count, weights)) - trainable, trainable)

    @property
    def count(self) -> int:
        return self.frozen + self.trainable


def _own_count(weight: Any) -> int:
    """The same on every rank, since FSDP pads the shorter parts."""
    if not hasattr(weight, "placements"):
        return weight.numel()
    length = weight.shape[weight.placements[-1].dim]
    return weight.numel() // length * math.ceil(length / weight.device_mesh.shape[-1])


@dataclass(frozen=True)
class ModelSize:
    # Under FSDP, this and `packed_bytes` are a rank's part, and the others are as a rank gathers them.
    weights: Weights
    # All that lies outside the layers.
    root: Weights
    embedding: Weights
    largest_layer: Weights
    # Of the quantised weights, which are in none of the counts above.
    packed_bytes: int = 0
    packed_layer_bytes: int = 0
    # The count of quantised weights in the layer that has the most.
    packed_layer_weights: int = 0

    @classmethod
    def of(cls, policy: Policy, repeated: Sequence[nn.Module] = ()) -> "ModelSize":
        """Each of the layers in `repeated` counts once more."""
        modules = policy, *repeated
        packed = [part for module in modules for each in nf4_weights(module) for part in (each.codes, each.scales)]
        in_layers = {id(weight) for layer in policy.layers for weight in layer.parameters()}
        layers = [Weights.of(list(layer.parameters())) for layer in policy.layers]
        return cls(
            weights=Weights.of([weight for module in modules for weight in module.parameters()], _own_count),
            root=Weights.of([weight for weight in policy.parameters() if id(weight) not in in_layers]),
            embedding=Weights.of(list(policy.language_model.get_input_embeddings().parameters())),
            largest_layer=max(layers, key=lambda layer: layer.count, default=Weights(0, 0)),
            packed_bytes=sum(_own_count(part) * part.itemsize for part in packed),
            packed_layer_bytes=max(
                (sum(each.packed_bytes for each in nf4_weights(layer)) for layer in policy.layers), default=0
            ),
            packed_layer_weights=max(
                (sum(math.prod(each.shape) for each in nf4_weights(layer)) for layer in policy.layers), default=0
            ),
        )


@dataclass(frozen=True)
class MicroBatchBytes:
    """What a micro-batch holds beside a rank's own weights and their finished gradients, and what it sends."""

    # For the backward pass, when the forward pass has ended.
    kept: int
    # The peaks: until the backward pass reaches the last layer, within that layer, and in the first and below it.
    in_head: int
    in_last_layer: int
    in_first_layer: int
    sent: Counter[Traffic] = field(default_factory=Counter)


@dataclass(frozen=True)
class Footprint:
    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    temporaries: int = 0
    kv_cache: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class FootprintEstimator:
    """Where a run's settings put the tensors of a model."""

    model: ModelSize
    settings: TrainSettings
    device: Device
    precision: Precision
    ranks: int
    # On the device.
    holds_reference: bool = False

    @property
    def is_sharded(self) -> bool:
        return self.settings.uses_fsdp and (self.ranks > 1 or self.settings.offload)

    def state(self) -> Footprint:
        """A rank's part of the weights, their gradients and AdamW's two moments, wherever it is kept."""
        weights = self.model.weights
        trainable = _FP32 * weights.trainable
        copies = 2 if self.holds_reference else 1
        frozen = weights.frozen * self.precision.dtype.itemsize + self.model.packed_bytes
        return Footprint(frozen + copies * trainable, trainable, 2 * trainable)

    def keeps_reference(self, free: int | None) -> bool:
        """Whether the reference stays on the device, where `free` bytes are left beside the loaded weights."""
        if self.device.is_host or self.settings.adapter != "none":
            return True
        copy = self.state().gradients
        return not self.settings.offload and free is not None and 2 * copy <= free - self.reserved()

    def reserved(self) -> int:
        """What training needs on the device beside the loaded weights, however short the micro-batch."""
        state = self.state()
        own = 0 if self.settings.offload else state.gradients + state.optimizer
        if self.is_sharded:
            return own + self._gathered_bytes
        return own + (state.gradients if self.ranks > 1 else 0)  # DDP's buckets.

    def loading(self) -> Footprint:
        """Under FSDP each layer arrives whole before it is sharded. A CPU also holds the layer that it quantises."""
        model, size = self.model, self.precision.dtype.itemsize
        whole = size * model.packed_layer_weights if self.device.is_host else 0
        if self.is_sharded:
            parts = (size * each.frozen + _FP32 * each.trainable for each in (model.root, model.largest_layer))
            whole += max(parts) + model.packed_layer_bytes
        return Footprint(weights=self.at_rest().weights, temporaries=whole)

    def at_rest(self) -> Footprint:
        """What the device holds between steps."""
        return Footprint() if self.settings.offload else replace(self.state(), gradients=0)

    def without_gradients(self, held: int) -> Footprint:
        """A pass between steps, whose own peak is `held`."""
        buckets = self.state().gradients if self.ranks > 1 and not self.is_sharded else 0
        return replace(self.at_rest(), gradients=buckets, temporaries=held)

    def peak(self, held: MicroBatchBytes, accumulates: bool) -> Footprint:
        """Of a step. With `accumulates`, the gradients of an earlier micro-batch are there from the start."""
        backward = self.backward_peak(held, accumulates)
        if self.settings.offload:
            return backward
        update = replace(self.state(), temporaries=self._update_bytes())
        return max(backward, update, key=lambda moment: moment.total)

    def backward_peak(self, held: MicroBatchBytes, accumulates: bool) -> Footprint:
        moments, at_rest = self._moments(held, accumulates), self.at_rest()
        if self.settings.offload:
            moments = [replace(moment, gradients=0) for moment in moments]
        fullest = max(moments, key=lambda moment: moment.total)
        return replace(fullest, weights=at_rest.weights, optimizer=at_rest.optimizer)

    def sent_in_a_step(self, held: MicroBatchBytes, micro_batches: int) -> dict[str, int]:
        """By one rank in the training passes, if each micro-batch is like `held`. Collectives are taken to be rings."""
        kinds = Traffic.WEIGHTS, Traffic.GRADIENTS, Traffic.ACTIVATIONS
        sent = {kind.value: held.sent[kind] * micro_batches for kind in kinds}
        whole = 2 * self.model.weights.trainable * self._reduced_size * (self.ranks - 1) // self.ranks
        sent[Traffic.GRADIENTS] += held.sent[Traffic.SUMS] if self.is_sharded else whole
        return sent

    def checkpoint_bytes(self) -> int:
        """The weights that train, AdamW's two moments and any earlier weights, where `model` is the whole one."""
        return (3 + self.settings.lags_rollouts) * _FP32 * self.model.weights.trainable

    def _moments(self, held: MicroBatchBytes, accumulates: bool) -> list[Footprint]:
        model, whole = self.model, self.state().gradients
        # The embedding's gradient is the last to be made, and until then counts among what the micro-batch holds.
        late = _FP32 * model.embedding.trainable
        early = _FP32 * (model.root.trainable + model.largest_layer.trainable) - late
        if self.is_sharded:  # So do all the root's gradients, and a rank keeps little of one layer's.
            early = late = 0
        gradients = [whole] * 3 if accumulates else [0, early, whole - late]
        copies = 0
        if self.ranks > 1 and not self.is_sharded:
            # DDP's buckets are always there, and only a step's last micro-batch writes straight into them.
            gradients = [2 * whole if accumulates else whole] * 3
            copies = 0 if self._reduced_size == _FP32 else model.weights.trainable * self._reduced_size
        return [
            _moment(gradients[0], held.kept, held.in_head),
            _moment(gradients[1], held.kept, held.in_last_layer),
            _moment(gradients[2], 0, held.in_first_layer + copies),
        ]

    @property
    def _gathered_bytes(self) -> int:
        """The root, the layer that runs, and the next one, which is gathered meanwhile."""
        count = self.model.root.count + 2 * self.model.largest_layer.count
        return self.precision.dtype.itemsize * count + 2 * self.model.packed_layer_bytes

    @property
    def _reduced_size(self) -> int:
        return Precision(self.settings.reduce_precision).dtype.itemsize

    def _update_bytes(self) -> int:
        """Unless it is fused, AdamW on an accelerator forms the denominators of all weights at once."""
        is_fused = not self.settings.plain and not self.device.lacks(Capability.FUSED_ADAMW)
        return 0 if is_fused or self.device.is_host else self.state().gradients


def _moment(gradients: int, activations: int, beside_gradients: int) -> Footprint:
    activations = min(activations, beside_gradients)
    return Footprint(gradients=gradients, activations=activations, temporaries=beside_gradients - activations)
