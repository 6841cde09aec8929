"""Context-aware prompt tuning (CPT): choosing the context, building peft's adapter, and the policy that reads it."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, islice, zip_longest
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from peft import CPTConfig, get_peft_model
from torch import Tensor

from tunefork._config import TrainSettings
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import TokenSequence
from tunefork._data import Dataset
from tunefork._data.templates.rendering import ANSWER, QUESTION, Renderer
from tunefork._devices import Device, Precision
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.policy import Policy, Readout
from tunefork._models.source import ModelSource

# Enough to meet every common answer, and to tell the words that all prompts have from those that some have.
_MAX_CANDIDATES = 4096


@dataclass(frozen=True)
class Context:
    # The examples' rows in the data, from 0.
    rows: list[int]
    token_ids: list[int]
    token_types: list[int]


def choose_context(data: Dataset, tokenizer: Any, shots: int, seed: int) -> Context:
    """Each example is a whole record, with any BOS and system prompt, so what follows is one more of the same.

    The examples remain training records, since a small data set has none to spare.
    """
    random = np.random.RandomState(seed)
    candidates = _candidates(data, random)
    if len(candidates) < shots:
        way_out = "Lower --shots" if candidates else "Use another adapter"
        raise RefusedError(
            f"--adapter cpt needs {shots:,} different, uncut records with a prompt and a reply for its context, and "
            f"the data has {len(candidates):,}. {way_out}, or add some."
        )
    prompts = [each.ids[: each.trained.argmax()].tolist() for each in candidates.values()]
    opening, closing = _shared_start(prompts), _shared_start([prompt[::-1] for prompt in prompts])[::-1]
    # Shuffled again, or the answers' order would give the next one away.
    rows = random.permutation(_balanced(candidates, shots)).tolist()
    ids, types = [], []
    for number, example in enumerate(candidates[row] for row in rows):
        own = _token_types(example, opening, closing) + number * LABEL
        if example.ids[0] == tokenizer.bos_token_id and example.ids[0] not in example.ids[1:]:
            own[0] = 0
        gap = _after_stop(tokenizer, int(example.ids[-1]))
        ids += example.ids.tolist() + gap
        types += own.tolist() + [0] * len(gap)
    return Context(rows, ids, types)


def _candidates(data: Dataset, random: np.random.RandomState) -> dict[int, TokenSequence]:
    """By row, in random order."""
    _, distinct = np.unique(data.column("digest"), return_index=True)
    whole = np.intersect1d(distinct, np.flatnonzero(data.column("is_cut") == 0))
    examples = (data[index] for index in random.permutation(whole).tolist())
    # Of plain text, every token but the first is a target.
    prompted = ((each.row, each.sequences[-1]) for each in examples if not each.sequences[-1].trained[1:].all())
    return dict(islice(prompted, _MAX_CANDIDATES))


def _balanced(candidates: dict[int, TokenSequence], shots: int) -> list[int]:
    """The answers take turns. Where they all differ, that is the first `shots` rows."""
    by_answer: dict[bytes, list[int]] = {}
    for row, example in candidates.items():
        by_answer.setdefault(example.ids[example.trained].tobytes(), []).append(row)
    in_turns = chain.from_iterable(zip_longest(*by_answer.values()))
    return list(islice((row for row in in_turns if row is not None), shots))


def _shared_start(lists: Sequence[list[int]]) -> list[int]:
    return list(commonprefix(lists))  # noqa: RUF071 (these are not paths)


def _token_types(example: TokenSequence, opening: list[int], closing: list[int]) -> np.ndarray:
    """The templates are what every prompt begins and ends with: the chat template's words, and the user's own."""
    types = np.full(len(example), INPUT)
    types[: len(opening)] = INPUT_TEMPLATE
    for reply in np.flatnonzero(example.trained[1:] & ~example.trained[:-1]) + 1:
        length = len(_shared_start([example.ids[:reply][::-1].tolist(), closing[::-1]]))
        types[reply - length : reply] = OUTPUT_TEMPLATE
    types[example.trained] = LABEL
    return types


def _after_stop(tokenizer: Any, stop_id: int) -> list[int]:
    """What a chat template writes after a reply's stop token, such as a line break."""
    if not tokenizer.chat_template:
        return []
    ending = Renderer(tokenizer).attempt([QUESTION, ANSWER]).rpartition(ANSWER["content"])[2]
    ids = tokenizer.encode(ending, add_special_tokens=False)
    return ids[ids.index(stop_id) + 1 :] if stop_id in ids else []


# How far a token may move, as a share of an embedding's length. That length differs a hundredfold between models.
RADIUS_SHARE = 0.2
# peft's epsilon is the radius for a model of this width, and grows with the root of the width.
_WIDTH_OF_EPSILON = 2048


def with_cpt(model: Any, spec: ModelSpec) -> Any:
    settings, notes = spec.settings, spec.notes
    if "context" not in notes:
        notes["context"] = asdict(choose_context(spec.data, spec.source.tokenizer, settings.shots, settings.seed))
    context = Context(**notes["context"])
    epsilon = 1.0 if spec.empty else notes.setdefault("epsilon", _epsilon(model, context))
    config = CPTConfig(
        task_type="CAUSAL_LM",
        cpt_token_ids=context.token_ids,
        cpt_tokens_type_mask=context.token_types,
        opt_projection_epsilon=epsilon,
        opt_projection_format_epsilon=epsilon,
    )
    return get_peft_model(model, config)


def refuse_unfit_context(source: ModelSource, settings: TrainSettings, data: Dataset, held_out: Dataset | None) -> None:
    """Needs no weights."""
    length = len(choose_context(data, source.tokenizer, settings.shots, settings.seed).token_ids)
    longest, limit = max(data.longest, held_out.longest if held_out else 0), source.context_length
    if limit and length + longest > limit:
        raise RefusedError(
            f"The context of {length:,} tokens and the longest record, of {longest:,}, are over the {limit:,} that "
            "the model takes. Lower --shots or --max-length."
        )


@torch.no_grad()
def _epsilon(model: Any, context: Context) -> float:
    embeddings = model.get_input_embeddings()(torch.tensor(context.token_ids)).float()
    radius = RADIUS_SHARE * float(embeddings.norm(dim=1).median())
    return radius * math.sqrt(_WIDTH_OF_EPSILON / embeddings.shape[1])


# The types of the first example's tokens. Each further example adds `LABEL` to them, and 0 is for the rest.
INPUT_TEMPLATE, INPUT, OUTPUT_TEMPLATE, LABEL = 1, 2, 3, 4
# Rounding can leave a projected vector this far out. Were it projected again, the number of passes would matter.
_SLACK = 1 + 1e-6


class _WithContextLabels(TokenSequence):
    """A sequence whose targets begin with the labels in the context."""


class CptPolicy(Policy):
    """Reads every sequence after the tuned context.

    Negative ids stand for the context's positions, and the embedding layer is patched to look those up. To the forest
    and the sampler, the context is then an ordinary shared prefix, which is computed once.
    """

    def __init__(self, model: Any, device: Device, precision: Precision) -> None:
        super().__init__(model, device, precision)
        config = model.active_peft_config
        types = np.array(config.cpt_tokens_type_mask)
        self.context_ids = -1 - np.arange(len(types), dtype=np.int32)
        is_label = (types > 0) & (types % LABEL == 0)
        # Labels never move, so their own ids can stand for them, as a target's must.
        labelled = np.where(is_label, config.cpt_token_ids, self.context_ids).astype(np.int32)
        self.labelled_context = TokenSequence(labelled, is_label)
        self._moves = torch.from_numpy(types % LABEL > 0).float()[:, None].to(device.torch)
        self._radii = self._encoder.get_epsilon()[:, None].to(device.torch)
        self.language_model.get_input_embeddings().forward = self._embed

    @property
    def _encoder(self) -> Any:
        return self.model.prompt_encoder[self.model.active_adapter]

    def rope_regime(self, length: int) -> Hashable:
        return super().rope_regime(len(self.context_ids) + length)

    def computed_tokens(self, sequences: Sequence[TokenSequence]) -> int:
        return len(self._calls(sequences)) * len(self.context_ids) + super().computed_tokens(sequences)

    def with_soft_prompt(self, ids: NDArray[np.int32]) -> NDArray[np.int32]:
        limit = getattr(self.language_model.config.get_text_config(), "max_position_embeddings", None)
        if limit and len(self.context_ids) + len(ids) > limit:
            raise RefusedError(
                f"The tuned context of {len(self.context_ids):,} tokens and a text of {len(ids):,} are over the "
                f"{limit:,} that the model takes. Use a shorter text, or an adapter with fewer --shots."
            )
        return np.concatenate([self.context_ids, ids])

    def training_targets(self, sequences: Sequence[TokenSequence]) -> tuple[Sequence[TokenSequence], int]:
        """CPT's loss, as peft has it: each record's targets and, once for each record, the labels in the context."""
        count = sum(each.target_count + self.labelled_context.target_count for each in sequences)
        return [_WithContextLabels(each.ids, each.trained) for each in sequences], count

    def _target_counts(self, sequences: Sequence[TokenSequence]) -> list[int]:
        return [self._joined(each).target_count for each in sequences]

    def take_images(self, source: ModelSource) -> None:
        if source.needs_tower:
            raise RefusedError("A model with a CPT adapter does not work with images.")

    def _forward_once(self, sequences: Sequence[TokenSequence], temperature: float, read: Readout | None) -> Tensor:
        return super()._forward_once([self._joined(each) for each in sequences], temperature, read)

    def _joined(self, sequence: TokenSequence) -> TokenSequence:
        ids, length = self.with_soft_prompt(sequence.ids), len(self.context_ids)
        trained = np.pad(sequence.trained, (length, 0))
        if isinstance(sequence, _WithContextLabels):
            ids[:length], trained[:length] = self.labelled_context.ids, self.labelled_context.trained
        return TokenSequence(ids, trained)

    def _own_forward(self, sequence: TokenSequence) -> tuple[Tensor, Any]:
        """Past peft's wrapper, which would put the context in front a second time."""
        logits = self.language_model(input_ids=self._upload(sequence.ids)[None], use_cache=False).logits[0]
        return logits.index_select(0, self._upload(self._output_positions(sequence))).float(), None

    def _embed(self, ids: Tensor) -> Tensor:
        layer = self.language_model.get_input_embeddings()
        words = type(layer).forward(layer, ids.clamp(min=0))
        context = self._projected_context().index_select(0, (-1 - ids).clamp(min=0).flatten())
        return torch.where((ids < 0)[..., None], context.to(words.dtype).view_as(words), words)

    def _projected_context(self) -> Tensor:
        """What peft's encoder gives, which waits for the device, and whose gradient mask is lost when weights move."""
        change = self._encoder.delta_embedding.weight
        with torch.no_grad():
            lengths = change.norm(dim=1, keepdim=True)
            change.mul_(torch.where(lengths > self._radii * _SLACK, self._radii / lengths, 1.0))
        return self._encoder.embedding.weight + change * self._moves
