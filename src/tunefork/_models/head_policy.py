"""The policies of models with a `Head`. They give one row for each sequence: logits, one score, or an embedding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutputWithPooling

from tunefork._core.forest import Forest, side_by_side
from tunefork._core.sequences import TokenSequence
from tunefork._devices import Device, Precision
from tunefork._kernels.attention.sdpa import BidirectionalAttention
from tunefork._models.fast.attention import UnsupportedAttentionError, has_window
from tunefork._models.fast.patches import FastPath
from tunefork._models.policy import Policy, Readout
from tunefork._models.source import first_position
from tunefork._models.structure import Reader

# Their layers have `attention.output`, and their classifiers read the first token.
_BERT_LAYERS = ("bert", "roberta", "xlm-roberta")


class HeadPolicy(Policy):
    """A decoder, which shares its prefixes as any other does."""

    reads_whole_sequences = True

    def __init__(self, model: Any, device: Device, precision: Precision, reader: Reader) -> None:
        super().__init__(model, device, precision)
        self._reader, self._is_vector = reader, reader.head.kind == "vector"

    @property
    def output_layer(self) -> Any:
        """For estimates of memory and operations, in which a head that runs once for a sequence counts for nothing."""
        return SimpleNamespace(weight=torch.empty(1, 1, device="meta"))

    def _target_counts(self, sequences: Sequence[TokenSequence]) -> list[int]:
        return [1] * len(sequences)

    def _output_positions(self, sequence: TokenSequence) -> np.ndarray:
        pooling, positions = self._reader.head.pooling if self._is_vector else "lasttoken", np.arange(len(sequence))
        return {"cls": positions[:1], "mean": positions, "lasttoken": positions[-1:]}[pooling]

    def _forward_once(self, sequences: Sequence[TokenSequence], temperature: float, read: Readout | None) -> Tensor:
        outputs = self._outputs(sequences)
        if self._is_vector:
            return functional.normalize(outputs, dim=1) if self._reader.head.normalises else outputs
        return outputs if self._reader.head.labels else outputs[:, 0]

    def _outputs(self, sequences: Sequence[TokenSequence]) -> Tensor:
        with self.precision.autocast(self.device):
            hidden = self._hidden(sequences).float()
        if (counts := [len(self._output_positions(each)) for each in sequences]) != [1] * len(sequences):
            places, is_token = _padded(np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1]))
            weights = self._upload(is_token).float()
            padded = hidden.index_select(0, self._upload(places.ravel())).unflatten(0, places.shape)
            hidden = (padded * weights[:, :, None]).sum(1) / weights.sum(1, keepdim=True)
        if self._is_vector:
            return hidden
        score = self.language_model.score  # FSDP may have cast its weights.
        return functional.linear(hidden, score.weight.float(), None if score.bias is None else score.bias.float())


class EncoderPolicy(HeadPolicy):
    """With the forest on, its sequences lie in one row without padding, or else are padded by length."""

    shares_prefixes = False

    def _hidden(self, sequences: Sequence[TokenSequence]) -> Tensor:
        states, places = self._states(sequences)
        wanted = [own[self._output_positions(each)] for own, each in zip(places, sequences, strict=True)]
        return states.index_select(0, self._upload(np.concatenate(wanted)))

    def _outputs(self, sequences: Sequence[TokenSequence]) -> Tensor:
        if self._is_vector:
            return super()._outputs(sequences)
        with self.precision.autocast(self.device):
            if FastPath.FOREST not in self.fast_paths:
                return self.language_model(**self._padded_inputs(sequences)).logits.float()
            states, paths = self._states(sequences)
        # Each family pools in its own way, so the model's own forward goes on from the states, as a padded batch.
        places, _ = _padded(paths)
        dtype = next(self.language_model.classifier.parameters()).dtype
        padded = states.index_select(0, self._upload(places.ravel())).unflatten(0, places.shape).to(dtype)
        with self._backbone_giving(padded):
            return self.language_model(**self._padded_inputs(sequences)).logits.float()

    def _states(self, sequences: Sequence[TokenSequence]) -> tuple[Tensor, list[np.ndarray]]:
        """The last hidden states, as (tokens, hidden size), and where each sequence's are among them."""
        if not self.patches.is_flat:
            states = self.backbone(**self._padded_inputs(sequences)).last_hidden_state
            paths = [number * states.shape[1] + np.arange(len(each)) for number, each in enumerate(sequences)]
            return states.flatten(0, 1), paths
        forest = side_by_side(sequences)
        forest = forest.padded_to(self.device.rounded_rows(len(forest)))
        attention, positions = BidirectionalAttention(forest, self.device, self.attention_span), forest.positions
        if first := first_position(self.backbone.config):  # These families give a padding token no position.
            counted = [(np.cumsum(each.ids != first - 1) * (each.ids != first - 1) + first - 1) for each in sequences]
            positions = np.pad(np.concatenate(counted), (0, len(forest) - sum(map(len, sequences))))
        inputs = {"input_ids": forest.tokens, "position_ids": positions}
        if hasattr(self.backbone.config, "type_vocab_size"):
            types = np.concatenate(list(map(self._types, sequences)))
            inputs["token_type_ids"] = np.pad(types, (0, len(forest) - len(types)))
        uploaded = {name: self._upload(each[None]) for name, each in inputs.items()}
        with self._only_first_tokens(forest) as paths:
            states = self.backbone(**uploaded, forest_attention=attention).last_hidden_state
        if has_window(self.backbone.config) and not attention.has_seen_window:
            raise UnsupportedAttentionError("it does not tell its attention of its sliding window")
        return states[0], paths

    @contextmanager
    def _only_first_tokens(self, forest: Forest) -> Iterator[list[np.ndarray]]:
        """Where the head reads only each text's first token, the last layer drops the others after its attention."""
        reads_first = self._reader.head.pooling == "cls" if self._is_vector else True
        is_known = self.backbone.config.model_type in _BERT_LAYERS and len(self.layers) > 1
        # A layer that is recomputed would run again without the hook.
        if not (reads_first and is_known and FastPath.LAYERS in self.fast_paths) or self.patches.savings.recompute:
            yield forest.paths
            return
        firsts = self._upload(np.array([path[0] for path in forest.paths]))
        with (
            self.layers[-1]
            .get_submodule("attention.output")
            .register_forward_pre_hook(lambda _, inputs: tuple(each.index_select(1, firsts) for each in inputs))
        ):
            yield list(np.arange(len(firsts))[:, None])

    def _padded_inputs(self, sequences: Sequence[TokenSequence]) -> dict[str, Tensor]:
        ids, is_token = _padded([each.ids for each in sequences], self.backbone.config.pad_token_id or 0)
        inputs = {"input_ids": ids, "attention_mask": is_token}
        if self._reader.separator is not None:
            inputs["token_type_ids"] = _padded(list(map(self._types, sequences)))[0]
        return {name: self._upload(each) for name, each in inputs.items()}

    def _types(self, sequence: TokenSequence) -> np.ndarray:
        """1 for the tokens of a pair's second text."""
        is_separator = sequence.ids == self._reader.separator
        return (np.cumsum(is_separator) - is_separator > 0).astype(np.int64)

    @contextmanager
    def _backbone_giving(self, states: Tensor) -> Iterator[None]:
        pooler = getattr(self.backbone, "pooler", None)
        output = BaseModelOutputWithPooling(states, None if pooler is None else pooler(states))
        self.backbone.forward = lambda *_, **__: output
        try:
            yield
        finally:
            del self.backbone.forward


def _padded(rows: Sequence[np.ndarray], filler: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """As (rows, longest), and 1 wherever that holds a row's own value."""
    lengths = np.array(list(map(len, rows)))
    is_own = np.arange(lengths.max()) < lengths[:, None]
    padded = np.full(is_own.shape, filler, np.int64)
    padded[is_own] = np.concatenate(rows)
    return padded, is_own.astype(np.int64)
