"""The model as an objective sees it: token sequences in, a log-probability for each target out.

`fast/patches.py` decides which fast paths are on, and `structure.py` finds the model's parts.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tunefork._core.errors import RefusedError
from tunefork._core.forest import Forest, build_forest, count_nodes
from tunefork._core.sequences import TokenSequence
from tunefork._devices import Device, Precision, upload
from tunefork._distributed.groups import RankGroup
from tunefork._distributed.ranks import local_part
from tunefork._kernels.attention import ForestAttention
from tunefork._kernels.attention.base import BidirectionalImages
from tunefork._kernels.candidates import Operator, kernel
from tunefork._kernels.head import ChunkedHead
from tunefork._models.context_parallel import SplitForest
from tunefork._models.fast.attention import WANTED_NODES, UnsupportedAttentionError, has_window, rope_thresholds
from tunefork._models.fast.folding import Folding, batches_of_like_length
from tunefork._models.fast.patches import FastPath, Patches
from tunefork._models.routers import RouterCall, Routers
from tunefork._models.source import ModelSource
from tunefork._models.structure import decoder_layers, has_score_head, language_model_of, vision_weights
from tunefork._models.token_rows import rows_of, without_rows
from tunefork._models.vision import Vision

# In place of the log-probabilities: from one call's sequences, a function that runs them and gives
# `Policy.target_states`, and their targets, to a row for each target. Under context parallelism the
# states, the targets and the rows are this rank's share.
Readout = Callable[[Sequence[TokenSequence], Callable[[], Tensor], Tensor], Tensor]


class Policy(nn.Module):
    """The one root module. Only it is called, so that whatever wraps it sees every pass."""

    # For a model with a `Head`, which gives one output for a sequence, whatever its targets.
    reads_whole_sequences = False
    shares_prefixes = True

    def __init__(self, model: Any, device: Device, precision: Precision, value_head: nn.Linear | None = None) -> None:
        """`model` is a causal language model, or a classifier with one label, which gives `OutputKind.SCORE`."""
        super().__init__()
        self.model = model
        self.value_head = value_head
        self.device = device
        self.precision = precision
        self.patches = Patches(model, device, precision.dtype)
        self.vision: Vision | None = None
        self.routers = Routers(model)
        self.attention_span = device.attention_span
        self._head = ChunkedHead.of(model.config, device, precision.dtype)
        self._rope_thresholds = rope_thresholds(model.config)
        # Under FSDP: from this rank's number of calls to the backbone in a micro-batch, the most that any rank has.
        self.max_calls_over_ranks: Callable[[int], int] = lambda own: own
        # The ranks that are given the same sequences. Each forms the outputs for a share of the targets.
        self.context = RankGroup()

    @property
    def fast_paths(self) -> frozenset[FastPath]:
        return self.patches.fast_paths

    @property
    def language_model(self) -> Any:
        return language_model_of(self.model)

    @property
    def backbone(self) -> Any:
        return self.patches.backbone

    @property
    def is_reward_model(self) -> bool:
        return has_score_head(self.language_model)

    @property
    def output_layer(self) -> Any:
        """Without the rows of any tokens that train beside an adapter, which `chunked_head` puts in."""
        model = self.language_model
        return model.score if self.is_reward_model else without_rows(model.get_output_embeddings())

    @property
    def chunked_head(self) -> ChunkedHead:
        return replace(self._head, token_rows=rows_of(self.language_model.get_output_embeddings()))

    @property
    def layers(self) -> list[nn.Module]:
        return decoder_layers(self.model)

    def take_images(self, source: ModelSource) -> None:
        if source.processor and source.needs_tower:
            self.vision = Vision(self.model, source.processor, self.device)
        elif (trained := set(self.trainable().values())) and trained <= set(vision_weights(self.model)):
            raise RefusedError("Only the tower or the projector would train, and the data has no images.")

    def vision_for(self, ids: np.ndarray) -> Vision | None:
        """None for text alone."""
        return self.vision if self.vision and (ids < 0).any() else None

    def trainable(self) -> dict[str, nn.Parameter]:
        named = ((name.removeprefix("model."), weight) for name, weight in self.named_parameters())
        return {name: weight for name, weight in named if weight.requires_grad}

    def with_soft_prompt(self, ids: NDArray[np.int32]) -> NDArray[np.int32]:
        """The ids behind the virtual tokens of an adapter that has any."""
        return ids

    def training_targets(self, sequences: Sequence[TokenSequence]) -> tuple[Sequence[TokenSequence], int]:
        """The sequences as SFT trains on them, and the number of their targets, to which CPT adds."""
        return sequences, sum(sequence.target_count for sequence in sequences)

    def rope_regime(self, length: int) -> Hashable:
        """Long RoPE changes its angles with the length, so only sequences for which this is equal share a forward."""
        return tuple(length > threshold for threshold in self._rope_thresholds)

    def computed_tokens(self, sequences: Sequence[TokenSequence]) -> int:
        if not self.shares_prefixes:
            return sum(map(len, sequences))
        return sum(count_nodes([sequences[index] for index in call]) for call in self._calls(sequences))

    @property
    def holds_every_token(self) -> bool:
        return self.patches.folds or not self.shares_prefixes

    def held_tokens(self, sequences: Sequence[TokenSequence]) -> int:
        """What counts against the token budget. Folded, the mixers keep activations for every copy of a node."""
        return sum(map(len, sequences)) if self.holds_every_token else count_nodes(sequences)

    def forward(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, read: Readout | None = None
    ) -> Tensor:
        """One `OutputKind` for every target, sequence after sequence: (targets,), or (targets, 2) with values."""
        if self.patches.is_flat and not self._rope_thresholds:
            return self._forward_once(sequences, temperature, read)
        calls = self._calls(sequences)
        idle = self.max_calls_over_ranks(len(calls)) - len(calls)
        outputs = [
            self._forward_once([sequences[index] for index in call], temperature, read)
            for call in calls + calls[:1] * idle
        ]
        if idle and self.routers.calls:
            del self.routers.calls[-idle:]
        by_sequence: dict[int, Tensor] = {}
        for call, output in zip(calls, outputs, strict=False):
            by_sequence.update(
                zip(call, output.split(self._target_counts([sequences[index] for index in call])), strict=True)
            )
        # An idle call must have a backward pass too, and so an empty place in the result.
        return torch.cat(
            [by_sequence[index] for index in range(len(sequences))] + [each[:0] for each in outputs[len(calls) :]]
        )

    def _calls(self, sequences: Sequence[TokenSequence]) -> list[list[int]]:
        """The indices of the sequences that go through the backbone together."""
        if FastPath.FOREST not in self.fast_paths or len({self.rope_regime(len(each)) for each in sequences}) > 1:
            return [[index] for index in range(len(sequences))]
        if self.patches.folds:
            return batches_of_like_length(sequences, self.attention_span // 2)
        return [list(range(len(sequences)))]

    def _target_counts(self, sequences: Sequence[TokenSequence]) -> list[int]:
        return [sequence.target_count for sequence in sequences]

    def run_as_root(self, work: Callable[[], None]) -> None:
        """For the sampler. FSDP gathers the root's weights around this, as around `forward`."""
        work()

    def _forward_once(self, sequences: Sequence[TokenSequence], temperature: float, read: Readout | None) -> Tensor:
        """One call to the backbone. Without the forest, it takes one sequence."""
        targets = np.concatenate([sequence.ids[sequence.trained] for sequence in sequences])
        own = self._own_outputs(sequences, self._upload(self.context.own_share(targets)), temperature, read)
        return self.context.join(own, len(targets))

    def _own_outputs(
        self, sequences: Sequence[TokenSequence], targets: Tensor, temperature: float, read: Readout | None
    ) -> Tensor:
        with self.precision.autocast(self.device):
            if read:
                return read(sequences, partial(self.target_states, sequences), targets)
            if self.is_reward_model:
                return _scalars(self.output_layer, self._hidden(sequences))
            if FastPath.HEAD in self.fast_paths:
                hidden = self._hidden(sequences)
                logprobs = self.chunked_head.at_temperature(temperature)(self.output_layer, hidden, targets)
            else:
                logits, hidden = self._own_forward(sequences[0])
                logprobs = (logits / temperature).log_softmax(dim=1).gather(1, targets[:, None])[:, 0]
        return logprobs if self.value_head is None else torch.stack([logprobs, _scalars(self.value_head, hidden)], 1)

    def target_states(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """For each target, what the chunked head would read, or without that path the model's own logits."""
        return self._hidden(sequences) if FastPath.HEAD in self.fast_paths else self._own_forward(sequences[0])[0]

    def _own_forward(self, sequence: TokenSequence) -> tuple[Tensor, Any]:
        """The model's own logits for the targets, in fp32. Also gives the hidden states, if a value head needs them."""
        wants_hidden, places = self.value_head is not None, self._own_places(self._output_positions(sequence))
        ids, options = sequence.ids[None], {"use_cache": False, "output_hidden_states": wants_hidden}
        if vision := self.vision_for(ids):
            output = vision(self.language_model, ids, **options)
        else:
            output = self.model(input_ids=self._upload(ids), **options)
        self._note_routing(np.ones(len(sequence), int))
        hidden = output.hidden_states[-1][0].index_select(0, places) if wants_hidden else None
        return output.logits[0].index_select(0, places).float(), hidden

    def _hidden(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """The last hidden states that the targets are read from: (targets, hidden size)."""
        if FastPath.FOREST not in self.fast_paths:
            hidden = self._run_backbone(sequences[0].ids[None])[0]
            self._note_routing(np.ones(len(sequences[0]), int))
            return hidden.index_select(0, self._own_places(self._output_positions(sequences[0])))
        forest = build_forest(sequences)
        nodes = [path[self._output_positions(sequence)] for path, sequence in zip(forest.paths, sequences, strict=True)]
        folding = split = None
        if self.patches.folds:
            attention, folding = self.attention_over(forest), Folding(forest, self.device.torch)
            attend = (
                {"forest_attention": partial(folding.attend, attention)} if self.patches.uses_forest_attention else {}
            )
            # A single path has nothing to fold.
            with self.patches.folded_by(folding if len(folding.tokens) > 1 else None):
                hidden = folding.fold(self._run_backbone(folding.tokens, **attend))[0]
            hidden = hidden.index_select(0, self._own_places(np.concatenate(nodes)))
        elif self.context.size > 1:
            split = SplitForest(forest, self.context, self.device)
            forest, attention = split.whole, self.attention_over(split.whole)
            states_at = partial(self.hidden_at, forest=split.own, attend=partial(split.attend, attention))
            hidden = split.own_share(np.concatenate(nodes), states_at)
        else:
            forest = forest.padded_to(self.device.rounded_rows(len(forest)))
            attention = self.attention_over(forest)
            hidden = self.hidden_at(np.concatenate(nodes), forest, attention)
        if self.routers.calls is not None:
            weights = np.bincount(np.concatenate(forest.paths), minlength=len(forest))
            self._note_routing(split.own_nodes(weights) if split else weights, folding)
        if self.patches.uses_forest_attention and has_window(self.backbone.config) and not attention.has_seen_window:
            raise UnsupportedAttentionError("it does not tell its attention of its sliding window")
        return hidden

    def attention_over(self, forest: Forest) -> ForestAttention:
        causal = kernel(Operator.ATTENTION, self.device)(forest, self.device, self.attention_span)
        vision = self.vision_for(forest.tokens)
        is_causal = not vision or not vision.processor.family.is_bidirectional
        return causal if is_causal else BidirectionalImages(causal, forest, self.device)

    def hidden_at(self, nodes: np.ndarray, forest: Forest, attend: Callable[..., Tensor]) -> Tensor:
        """The flat forest through the backbone. Gives the last hidden states of `nodes`: (nodes, hidden size)."""
        vision = self.vision_for(forest.tokens)
        positions = vision.positions_in(forest) if vision else forest.positions[None]
        arguments = {"position_ids": self._upload(positions), "forest_attention": attend}
        if self.patches.narrows_last_layer and self.routers.calls is None:  # The router loss reads every node.
            wanted, nodes = np.unique(nodes, return_inverse=True)
            arguments[WANTED_NODES] = self._upload(wanted)
        return self._run_backbone(forest.tokens[None], **arguments)[0].index_select(0, self._upload(nodes))

    def _note_routing(self, weights: np.ndarray, folding: Folding | None = None) -> None:
        """Ends a call to the backbone. `weights` say how many sequences have each node."""
        if self.routers.calls is not None:
            logits = self.routers.take_logits()
            if folding:  # A router outside a folded block has seen the padded batch.
                shape = folding.tokens.shape
                logits = [x if len(x) == len(weights) else folding.fold(x.unflatten(0, shape))[0] for x in logits]
            self.routers.calls.append(RouterCall(logits, self._upload(weights).float()))

    def _output_positions(self, sequence: TokenSequence) -> np.ndarray:
        """A token is predicted at the position before it, and scored at its own."""
        return np.flatnonzero(sequence.trained) - (0 if self.is_reward_model else 1)

    def _run_backbone(self, ids: np.ndarray, **arguments: Any) -> Tensor:
        """From (batch, tokens) to (batch, tokens, hidden size)."""
        if vision := self.vision_for(ids):
            return vision(vision.body, ids, use_cache=False, **arguments).last_hidden_state
        return self.backbone(input_ids=self._upload(ids), use_cache=False, **arguments).last_hidden_state

    def _own_places(self, by_target: np.ndarray) -> Tensor:
        return self._upload(self.context.own_share(by_target))

    def _upload(self, integers: np.ndarray) -> Tensor:
        return upload(integers, self.device.torch)


def _scalars(layer: Any, hidden: Tensor) -> Tensor:
    """A layer with one output, in fp32: as a matrix product, autocast would round it."""
    scalars = (hidden.float() * layer.weight.float()).sum(dim=1)
    return scalars if layer.bias is None else scalars + layer.bias.float()


def ruled_out(policy: Policy, path: FastPath) -> str | None:
    """Why the path is not worth trying, as far as that is known without a pass."""
    if path is not FastPath.LAYERS and not policy.is_reward_model and type(policy.output_layer) is not nn.Linear:
        return "the model's head is not a plain linear layer"
    return None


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
