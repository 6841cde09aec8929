"""The data in a few lines: what `preview` prints after the records."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefork._commands.common.inputs import Inputs
from tunefork._config import DataSettings, TrainSettings
from tunefork._core.forest import count_nodes
from tunefork._data import Dataset
from tunefork._data.account import counted
from tunefork._training.schedule import Schedule

_PERCENTILES = {"shortest": 0, "median": 50, "90%": 90, "99%": 99, "longest": 100}
_EXAMPLES_SAMPLED = 4096
_ROWS_SHOWN = 5


def sum_up(inputs: Inputs, settings: DataSettings) -> str:
    dataset, counts = inputs.dataset, inputs.dataset.counts
    lengths = np.percentile(dataset.column("longest"), list(_PERCENTILES.values()), method="inverted_cdf")
    trained = f"{counts.trained_tokens / counts.tokens:.1%} of {counted(counts.tokens, 'token')}"
    topics = {
        "records": [f"{counts.rows:,} read, {counts.kept:,} kept; {counted(counts.examples, 'example')} an epoch"],
        "of which": list(_fates(dataset)),
        "sources": list(_sources(dataset)) if len(dataset.parts) > 1 or settings.weights else [],
        "lengths": [", ".join(f"{name} {length:,}" for name, length in zip(_PERCENTILES, lengths, strict=True))],
        "images": [_images(dataset.images["tokens"])] if len(dataset.images) else [],
        "trained": [trained] if dataset.form == "replies" else [],
        "duplicates": [_duplicates(dataset)],
        "overlap": [] if inputs.eval_dataset is None else [_overlap(dataset, inputs.eval_dataset)],
        "sharing": [_sharing(dataset, settings)],
    }
    return "\n".join(
        f"{'' if number else topic:<12}{line}" for topic, lines in topics.items() for number, line in enumerate(lines)
    )


def _images(tokens: NDArray[Any]) -> str:
    return f"{len(tokens):,} distinct, of {tokens.min():,} to {tokens.max():,} tokens (--image-size)"


def _fates(dataset: Dataset) -> Iterator[str]:
    fates: Counter[str] = Counter()
    for part in dataset.parts:
        fates.update({cause: found.count for cause, found in part.store.account.causes()})
    fates["skipped as bad (--skip-bad-rows)"] = dataset.counts.skipped
    fates["held out (--eval-share)"] = dataset.counts.held_out
    fates["left out by a weight (--weights)"] = dataset.counts.left_out
    return (f"{count:,} {fate}" for fate, count in fates.items() if count)


def _sources(dataset: Dataset) -> Iterator[str]:
    for part in dataset.parts:
        counts = part.counts
        if dataset.form == "replies":
            share = f"{counts.trained_tokens / dataset.counts.trained_tokens:.1%} of the trained tokens"
        else:
            share = f"{counts.examples / len(dataset):.1%} of the examples"
        yield f"{part.name}, weight {part.weight:g}: {counts.kept:,} of {counted(counts.rows)}, {share}"


def _duplicates(dataset: Dataset) -> str:
    rows, digests = _without_repeats(dataset, "digest")
    is_duplicate = np.ones(len(rows), dtype=bool)
    is_duplicate[np.unique(digests, return_index=True)[1]] = False
    if not is_duplicate.any():
        return "none"
    return f"{counted(int(is_duplicate.sum()), 'example')} the same as an earlier one{_first_few(rows[is_duplicate])}"


def _overlap(dataset: Dataset, held_out: Dataset) -> str:
    rows, digests = _without_repeats(held_out, "digest")
    is_same = np.isin(digests, dataset.column("digest"))
    has_same_prompt = np.isin(_without_repeats(held_out, "prompt_digest")[1], dataset.column("prompt_digest"))
    has_same_prompt &= ~is_same
    return (
        f"{is_same.sum():,} of {counted(len(rows), 'held-out example')} also trained{_first_few(rows[is_same])}; "
        f"{has_same_prompt.sum():,} more with a prompt that is trained{_first_few(rows[has_same_prompt])}"
    )


def _sharing(dataset: Dataset, settings: DataSettings) -> str:
    schedule = Schedule(TrainSettings.model_construct(**dict(settings)), len(dataset))
    steps = schedule.steps_per_epoch
    sampled = min(steps, max(1, _EXAMPLES_SAMPLED // settings.batch_size))
    tokens = nodes = 0
    for number in range(sampled):
        indices = schedule.rows(1 + number * steps // sampled)
        sequences = [sequence for index in indices for sequence in dataset[index].sequences]
        tokens += sum(map(len, sequences))
        nodes += count_nodes(sequences)
    sample = f", in a sample of {sampled:,} of the {steps:,} steps" if sampled < steps else ""
    return (
        f"{tokens - nodes:,} of {counted(tokens, 'token')} saved ({tokens / nodes:.2f}x) "
        f"at {counted(settings.batch_size)} a step{sample}"
    )


def _without_repeats(dataset: Dataset, column: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """The rows and a column of the examples, each once, however often a weight repeats it."""
    taken = [(part, part.store.examples[np.unique(part.taken)]) for part in dataset.parts]
    rows = np.concatenate([part.first_row + examples["row"] for part, examples in taken])
    return rows, np.concatenate([examples[column] for _, examples in taken])


def _first_few(rows: NDArray[Any]) -> str:
    distinct = np.unique(rows)
    shown = ", ".join(map(str, distinct[:_ROWS_SHOWN])) + (", ..." if len(distinct) > _ROWS_SHOWN else "")
    return f" (row{'s' if len(distinct) > 1 else ''} {shown})" if shown else ""
