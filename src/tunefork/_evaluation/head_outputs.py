"""Reading records through a model with a head, for `eval` and `predict`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.heads import Head
from tunefork._core.phases import phase
from tunefork._core.sequences import Example, TokenSequence
from tunefork._data import Options
from tunefork._data.account import counted
from tunefork._data.problems import BadRow, refusal_of
from tunefork._data.schema.images import without_bytes
from tunefork._data.schema.texts import Texts
from tunefork._data.sources import DataSource
from tunefork._data.text_examples import entries_of
from tunefork._evaluation.head_metrics import prediction_of, unit
from tunefork._evaluation.prompt_rows import Answer, Row, answer_of
from tunefork._objectives.base import BatchItem, StepContext

_ROWS_AT_ONCE = 512
# A document that is within this share of the positive's cosine, or above it, may well be another positive.
_MARGIN = 0.05


@torch.no_grad()
def outputs_of(examples: Sequence[Example], context: StepContext) -> list[np.ndarray]:
    """For each example, a row for each of its sequences. All ranks make the same call."""
    items = [BatchItem([each]) for example in examples for each in example.sequences]
    outputs = torch.cat(context.forward_no_grad(items)).numpy()
    if not np.isfinite(outputs).all():
        raise RunFailedError("The model's outputs are not finite. Try --precision fp32.")
    return np.split(outputs, np.cumsum([len(each.sequences) for each in examples])[:-1])


class TextRows:
    """The records of `predict`. One for every record, also for those that cannot be answered."""

    def __init__(
        self, sources: Sequence[DataSource], tokenizer: Any, options: Options, takes_pairs: bool | None
    ) -> None:
        """`takes_pairs` is None where the model does not say."""
        self._sources, self._tokenizer, self._options, self._takes_pairs = sources, tokenizer, options, takes_pairs
        self._cut: dict[str, None] = {}

    def __iter__(self) -> Iterator[Row]:
        records = chain.from_iterable(source.texts() for source in self._sources)
        while some := list(islice(records, _ROWS_AT_ONCE)):
            texts = [each for each in some if isinstance(each, Texts)]
            entries = iter(entries_of(texts, list(map(_place, texts)), self._tokenizer, self._options))
            for record in some:
                if isinstance(record, BadRow):
                    if not self._options.skip_bad_rows:
                        raise refusal_of(record)
                    columns = without_bytes(record.values) if isinstance(record.values, dict) else {}
                    yield Row(columns, _place(record), (), f"{record.place}: {record.cause}")
                    continue
                if self._takes_pairs not in (None, record.pair is not None):
                    wanted = (
                        "pairs of texts. Name the second with --columns text_pair=NAME"
                        if self._takes_pairs
                        else "single texts"
                    )
                    raise RefusedError(f"{_place(record)}: the model was trained on {wanted}.")
                entry = next(entries)
                self._cut |= {_place(record): None} if entry.is_cut else {}
                yield Row(without_bytes(record.row), _place(record), [entry.example])

    def warnings(self) -> list[str]:
        first = next(iter(self._cut), "")
        cut = f"{counted(len(self._cut))} cut at {self._options.max_length} tokens. The first is {first}."
        return [*(each for source in self._sources for each in source.warnings), *[cut] * bool(self._cut)]


def _place(record: Texts | BadRow) -> str:
    return f"{record.place.path.name}, {record.place}"


def answers_by_head(head: Head, context: StepContext, rows: Iterator[Row]) -> Iterator[list[Answer]]:
    """A reranker's `prediction` is for the record's positive, and it scores any negatives too."""

    def answer(row: Row, outputs: np.ndarray) -> Answer:
        first, *others = (prediction_of(head, each) for each in outputs)
        return Answer(row, first | {"negative_scores": [each["prediction"] for each in others]})

    while part := list(islice(rows, _ROWS_AT_ONCE)):
        examples = [each for row in part for each in row.examples]
        outputs = iter(outputs_of(examples, context) if examples else ())
        yield [answer(row, next(outputs)) if row.examples else answer_of(row, []) for row in part]


def hard_negatives(
    count: int, every_row: Iterable[Row], context: StepContext, rows: Iterator[Row]
) -> Iterator[list[Answer]]:
    """Of all records' positives, those nearest to each query that are clearly further than its own."""
    documents: dict[int, tuple[str, TokenSequence]] = {}
    taken: defaultdict[int, set[int]] = defaultdict(set)
    for example in (each for row in every_row for each in row.examples):
        assert example.question
        query, positive, *_ = example.question.columns["keys"]
        documents[positive] = example.question.answer or "", example.sequences[1]
        taken[query] |= {query, positive}
    number_of, (texts, sequences) = {key: n for n, key in enumerate(documents)}, zip(*documents.values(), strict=True)
    with phase("embedding the documents"):
        corpus = unit(outputs_of([Example(0, sequences)], context)[0])

    def answer(row: Row, scores: np.ndarray) -> Answer:
        assert row.examples[0].question
        query, positive, *_ = row.examples[0].question.columns["keys"]
        own = scores[number_of[positive]]
        scores[scores > own - _MARGIN * abs(own)] = -np.inf
        scores[[number_of[key] for key in taken[query] if key in number_of]] = -np.inf
        nearest = np.argpartition(-scores, min(count, len(scores)) - 1)[:count]
        nearest = nearest[np.argsort(-scores[nearest])]
        return Answer(row, {"prediction": [texts[index] for index in nearest if scores[index] > -np.inf]})

    while part := list(islice(rows, _ROWS_AT_ONCE)):
        queries = [Example(0, each.sequences[:1]) for row in part for each in row.examples]
        scores = iter(unit(np.concatenate(outputs_of(queries, context))) @ corpus.T if queries else ())
        yield [answer(row, next(scores)) if row.examples else answer_of(row, []) for row in part]
