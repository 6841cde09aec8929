"""The memory of one rank at the fullest moment of a step, of loading and of sampling."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from torch import Tensor

from tunefork._config import TrainSettings
from tunefork._devices import Capability, Device, Precision
from tunefork._models.fast.patches import FastPath
from tunefork._models.nf4 import nf4_weights
from tunefork._models.policy import Policy
from tunefork._models.structure import is_experts, outermost_experts

_FP32 = 4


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
    def of(cls, weights: Sequence[Tensor]) -> "Weights":
        weights = [weight for weight in weights if weight.is_floating_point()]  # FSDP holds NF4 codes as weights.
        trainable = sum(weight.numel() for weight in weights if weight.requires_grad)
        return cls(sum(weight.numel() for weight in weights) - trainable, trainable)

    @property
    def count(self) -> int:
        return self.frozen + self.trainable


@dataclass(frozen=True)
class ModelSize:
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
    def of(cls, policy: Policy) -> "ModelSize":
        in_layers = {id(weight) for layer in policy.layers for weight in layer.parameters()}
        layers = [Weights.of(list(layer.parameters())) for layer in policy.layers]
        return cls(
            weights=Weights.of(list(policy.parameters())),
            root=Weights.of([weight for weight in policy.parameters() if id(weight) not in in_layers]),
            embedding=Weights.of(list(policy.language_model.get_input_embeddings().parameters())),
            largest_layer=max(layers, key=lambda layer: layer.count, default=Weights(0, 0)),
            packed_bytes=sum(layer.packed_bytes for layer in nf4_weights(policy)),
            packed_layer_bytes=max(
                (sum(each.packed_bytes for each in nf4_weights(layer)) for layer in policy.layers), default=0
            ),
            packed_layer_weights=max(
                (sum(math.prod(each.shape) for each in nf4_weights(layer)) for layer in policy.layers), default=0
            ),
        )


@dataclass(frozen=True)
class MicroBatchBytes:
    """What a micro-batch holds beside the weights and their finished gradients."""

    # For the backward pass, when the forward pass has ended.
    kept: int
    # The peaks: until the backward pass reaches the last layer, within that layer, and in the first and below it.
    in_head: int
    in_last_layer: int
    in_first_layer: int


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
        shards = (self.settings.shard_size or self.ranks) if self.is_sharded else 1
        trainable = _FP32 * weights.trainable // shards
        copies = 2 if self.holds_reference else 1
        frozen = (weights.frozen * self.precision.dtype.itemsize + self.model.packed_bytes) // shards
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
        gathered = self._gathered_bytes if self.is_sharded else 0
        return replace(self.at_rest(), gradients=buckets, temporaries=held + gathered)

    def peak(self, held: MicroBatchBytes, accumulates: bool) -> Footprint:
        """Of a step. With `accumulates`, the gradients of an earlier micro-batch are there from the start."""
        backward = self.backward_peak(held, accumulates)
        if self.settings.offload:
            return backward
        update = replace(self.state(), temporaries=self._update_bytes())
        return max(backward, update, key=lambda moment: moment.total)

    def backward_peak(self, held: MicroBatchBytes, accumulates: bool) -> Footprint:
        moments_of, at_rest = self._sharded_moments if self.is_sharded else self._whole_moments, self.at_rest()
        moments = moments_of(held, accumulates)
        if self.settings.offload:
            moments = [replace(moment, gradients=0) for moment in moments]
        fullest = max(moments, key=lambda moment: moment.total)
        return replace(fullest, weights=at_rest.weights, optimizer=at_rest.optimizer)

    def _whole_moments(self, held: MicroBatchBytes, accumulates: bool) -> list[Footprint]:
        model, whole = self.model, self.state().gradients
        # The embedding's gradient is the last to be made, and until then counts among what the micro-batch holds.
        late = _FP32 * model.embedding.trainable
        early = _FP32 * (model.root.trainable + model.largest_layer.trainable) - late
        gradients = [whole] * 3 if accumulates else [0, early, whole - late]
        copies = 0
        if self.ranks > 1:
            # DDP's buckets are always there, and only a step's last micro-batch writes straight into them.
            gradients = [2 * whole if accumulates else whole] * 3
            copies = 0 if self._reduced_size == _FP32 else model.weights.trainable * self._reduced_size
        return [
            _moment(gradients[0], held.kept, held.in_head),
            _moment(gradients[1], held.kept, held.in_last_layer),
            _moment(gradients[2], 0, held.in_first_layer + copies),
        ]

    def _sharded_moments(self, held: MicroBatchBytes, accumulates: bool) -> list[Footprint]:
        """The root is whole for the length of a micro-batch."""
        size, root, layer = self.precision.dtype.itemsize, self.model.root, self.model.largest_layer
        all_gradients = self.state().gradients
        first_gradients = all_gradients if accumulates else 0
        # A whole gradient, and its copy in the buffer that is reduced.
        per_gradient = size + self._reduced_size
        unreduced = per_gradient * layer.trainable + size * (root.trainable - self.model.embedding.trainable)
        return [
            # Gathering fills one buffer, and copies each weight out of it.
            _moment(first_gradients, held.kept, held.kept + 2 * size * root.count),
            _moment(first_gradients, held.kept, held.in_head + size * (root.count + layer.count)),
            _moment(first_gradients, held.kept, held.in_last_layer + self._gathered_bytes + unreduced),
            _moment(all_gradients, 0, held.in_first_layer + size * root.count + unreduced),
            _moment(all_gradients, 0, per_gradient * root.trainable),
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
