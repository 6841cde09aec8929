"""New and untrained tokens: which rows of the embedding and the head train beside an adapter."""

from typing import Any

import torch
from torch import Tensor

from tunefork._core.terminal import say, warn
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.source import ModelSource, rows_in_adapter, token_names

# Rows that no text reached get the same updates, and end up alike. Of a row's length, SmolLM2-135M's chat markers are
# at most 2% from another row, those of its instruct model 12% or more, and words over 30%.
_TWIN_DISTANCE = 0.05
# Of the typical row's length. Where they get no update at all, weight decay takes them to nothing.
_VANISHED_LENGTH = 0.01
_ROWS_AT_ONCE = 4096


def make_room_for_tokens(model: Any, source: ModelSource) -> None:
    """Add the rows that the data or a saved adapter needs. Each begins as the mean, whose logit is never the top."""
    old = _rows_in_files(source)
    new = max(source.vocabulary_size, max(rows_in_adapter(source), default=0) + 1)
    if new <= old:
        return
    model.resize_token_embeddings(new, mean_resizing=False)
    with torch.no_grad():
        for weight in {weight for layer in _ends(model) for weight in layer.parameters()}:
            weight[old:] = sum(part.float().sum(dim=0) for part in weight[:old].split(_ROWS_AT_ONCE)) / old


def trainable_tokens(model: Any, spec: ModelSpec) -> dict[str, list[int]] | None:
    """As peft's `trainable_token_indices`. Every rank must call it."""
    if "tokens" not in spec.notes:
        spec.notes["tokens"] = spec.ranks.broadcast_object(_choose(model, spec) if spec.ranks.is_first else None)
    if not (ids := spec.notes["tokens"]):
        return None
    if spec.ranks.is_first and not spec.empty:
        say(f"tokens that train beside the adapter: {token_names(spec.source, ids)}")
    ends = _ends(model)
    return {name: list(ids) for name, module in model.named_modules() if module in ends}


def _choose(model: Any, spec: ModelSpec) -> list[int]:
    source, named = spec.source, spec.settings.train_tokens
    # Even those that the data lacks: peft draws at random any new row that the adapter does not hold.
    new = set(range(_rows_in_files(source), source.vocabulary_size))
    if named and named != ["none"]:
        return sorted(new.union(source.tokenizer.convert_tokens_to_ids(named)))
    unlearned = sorted(new | _markers_of_unknown_format(spec) | _with_blank_rows(model, spec))
    if named is None:
        return unlearned
    if unlearned and not spec.empty:
        warn(
            f"The model never learned {token_names(source, unlearned)}, and their rows stay frozen, so the result "
            "may not end its replies. Leave out --train-tokens none to train them."
        )
    return []


def _markers_of_unknown_format(spec: ModelSpec) -> set[int]:
    """A model that does not stop where replies end was not trained on this template."""
    source, tokenizer = spec.source, spec.source.tokenizer
    stops = source.stop_ids or {tokenizer.eos_token_id}
    if not (unknown := set(spec.data.stop_ids) - stops):
        return set()
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    return unknown | (special & spec.data.added_ids) - {tokenizer.bos_token_id, tokenizer.unk_token_id, *stops}


def _with_blank_rows(model: Any, spec: ModelSpec) -> set[int]:
    """A dry run has no weights to look at, and a few rows more do not change its plan."""
    ids = sorted({*spec.data.added_ids, *spec.data.stop_ids})
    if spec.empty or not ids:
        return set()
    blank = torch.stack([_are_blank(layer.weight.detach(), ids) for layer in _ends(model)]).any(dim=0)
    return {token for token, is_blank in zip(ids, blank.tolist(), strict=True) if is_blank}


def _are_blank(matrix: Tensor, ids: list[int]) -> Tensor:
    rows = matrix[ids].float()
    lengths, twins, every_length = rows.norm(dim=1), torch.zeros(len(ids), dtype=torch.int64), []
    for part in map(Tensor.float, matrix.split(_ROWS_AT_ONCE)):
        twins += (torch.cdist(rows, part) < _TWIN_DISTANCE * lengths[:, None]).sum(dim=1)
        every_length.append(part.norm(dim=1))
    # Each row finds itself.
    return (twins > 1) | (lengths < _VANISHED_LENGTH * torch.cat(every_length).median())


def _ends(model: Any) -> list[Any]:
    """The embedding, and the head if it has a matrix of its own. peft itself makes a tied head follow."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return [embedding] if head is None or head.weight is embedding.weight else [embedding, head]


def _rows_in_files(source: ModelSource) -> int:
    return source.config.get_text_config().vocab_size
