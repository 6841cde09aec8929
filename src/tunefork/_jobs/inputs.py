"""Reading a job's model description and data, all before any weights load."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tunefork._config import DataSettings
from tunefork._data import Dataset, Records, load_dataset, read_records
from tunefork._errors import RefusedError
from tunefork._terminal import say, warn

if TYPE_CHECKING:
    from tunefork._models.source import ModelSource


@dataclass(frozen=True)
class Inputs:
    source: "ModelSource"
    dataset: Dataset
    eval_dataset: Dataset | None


def read_inputs(settings: DataSettings, eval_data: Path | None = None) -> Inputs:
    records = read_records(settings.data, settings.columns)
    eval_records = read_records(eval_data, settings.columns) if eval_data else None
    # Imported late, so that a bad file is refused without the seconds that torch takes to load.
    from tunefork._models.source import open_source

    source = open_source(settings)
    dataset = _tokenise("data", records, source, settings)
    eval_dataset = None if eval_records is None else _tokenise("held-out data", eval_records, source, settings)
    return Inputs(source, dataset, eval_dataset)


def _tokenise(label: str, records: Records, source: "ModelSource", settings: DataSettings) -> Dataset:
    context = source.context_length
    dataset = load_dataset(records, source.tokenizer, settings.max_length or context, source.stop_ids)
    if context and dataset.longest > context:
        raise RefusedError(
            f"The {label} has a record of {dataset.longest:,} tokens, and the model takes {context:,}. "
            "Lower --max-length, or leave it out."
        )
    highest = max(int(sequence.ids.max()) for example in dataset for sequence in example.sequences)
    if highest >= source.vocabulary_size:
        raise RefusedError(
            f"The {label} has the token {source.tokenizer.convert_ids_to_tokens(highest)!r}, which the tokenizer knows "
            "and the model has no embedding for. Use the tokenizer that belongs to the model."
        )
    say(f"{label}: {dataset.summary()}")
    for warning in dataset.warnings():
        warn(warning)
    return dataset
